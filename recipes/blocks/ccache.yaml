description: For a build stage. With it, an edit compiles only the files that it changes

steps:
  # Rocky has it only in EPEL.
  - packages: {apt: [ccache], dnf: [], apk: [ccache], zypper: []}
  - copy: {from: source/ccache.sh, to: /src/}

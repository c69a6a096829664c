description: Part of the python and conda blocks. Installs the dependencies with uv, in their build stage

params:
  prefix: {}
  exclude: {type: list, default: []}
  compiles: {type: bool, default: false}
  uv: {default: 0.13.15, description: The release of uv}

steps:
  - {packages: [git], when: wanted.needs_git}
  - use: installers
  # Install uv.
  # hadolint ignore=DL3059
  - run: /opt/imgbuild-tools/python /src/installers/tools.py uv ${{ params.uv }}
  # What pip is asked for.
  - file: {path: /src/pip.json, content: "${{ wanted.pip }}\n", pins: pip}
  # What imgbuild has read from the project.
  - file: {path: /src/manifests.json, content: "${{ wanted.manifests }}\n"}
  # Its lock, and dependencies that are its files.
  - sources: {paths: "${{ wanted.local }}", to: /src/project, exclude: "${{ params.exclude }}"}
  # Fetch what the project's build needs.
  - run: /opt/imgbuild-tools/python /src/installers/packages.py prepare /src/pip.json
    when: wanted.prepares
  - use: pip-metadata
    with: {prefix: "${{ params.prefix }}", exclude: "${{ params.exclude }}"}
    when: wanted.unread
  # Install the dependencies.
  # hadolint ignore=DL3059
  - run: /opt/imgbuild-tools/python /src/installers/packages.py dependencies /src/pip.json
    mounts: &downloads [{cache: imgbuild-uv, to: /var/cache/imgbuild-uv}]
    resumable: true
  # Add the groups that `run --group` names.
  # hadolint ignore=DL3059
  - run: /opt/imgbuild-tools/python /src/installers/packages.py groups /src/pip.json ${{ wanted.more_groups | map("quote") | join(" ") }}
    mounts: *downloads
    when: wanted.more_groups
  - use: needed-libraries
    with: {of: "${{ params.prefix }}", to: "${{ params.prefix }}/share/imgbuild/libraries.sh"}
    when: params.compiles

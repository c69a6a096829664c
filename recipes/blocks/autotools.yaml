description: Runs configure, make and make install in a stage, and brings in only what is installed

params:
  source: {default: ., description: "A directory beside the recipe; inside `git` or `url`, a subdirectory; or an absolute path in the image"}
  git: {default: "", description: A repository to take the source from}
  ref: {default: HEAD, description: "Its branch, tag or commit"}
  url: {default: "", description: An archive to take the source from}
  sha256: {default: "", description: That archive's}
  options: {type: list, default: [], description: "For configure, such as --enable-mpi"}
  prefix: {default: /usr/local}
  packages: {type: list, default: [], description: "System packages for the image, beyond the libraries that the result loads"}
  build_packages: {type: list, default: [], description: "System packages for the build alone, such as libfftw3-dev"}
  exclude: {type: list, default: [], description: "What the build does not need, beyond what git ignores"}

build_on: image
build:
  - packages:
      apt: [autoconf, automake, g++, libtool, make, pkg-config]
      dnf: [autoconf, automake, gcc-c++, libtool, make, pkgconf-pkg-config]
      apk: [autoconf, automake, g++, libtool, make, pkgconf]
      zypper: [autoconf, automake, gcc-c++, libtool, make, pkg-config]
  - use: ccache
  - packages: ${{ params.build_packages }}
install:
  - use: source
    with:
      source: ${{ params.source }}
      git: ${{ params.git }}
      ref: ${{ params.ref }}
      url: ${{ params.url }}
      sha256: ${{ params.sha256 }}
      exclude: ${{ params.exclude }}
  - copy: {from: source/autotools.sh, to: /src/}
  # Configure, make and install.
  - run: sh /src/ccache.sh "${IMGBUILD_CLEAN-}" path sh /src/autotools.sh ${{ ([params.prefix] + params.options) | map("quote") | join(" ") }}
    mounts: [{cache: imgbuild-ccache, to: /var/cache/imgbuild-ccache}]
  - use: needed-libraries
    with: {of: /staged, to: "/staged${{ params.prefix }}/share/imgbuild/libraries.sh"}
needs: /src/needed

steps:
  - packages: ${{ params.packages }}
  - env:
      PATH: {prepend: "${{ params.prefix }}/bin"}
    when: params.prefix not in ["/usr", "/usr/local"]

checks:
  - run: sh ${{ params.prefix | quote }}/share/imgbuild/libraries.sh

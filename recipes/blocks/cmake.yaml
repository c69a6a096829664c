description: Builds a CMake project in a stage, and brings in only what it installs

params:
  source: {default: ., description: "A directory beside the recipe; inside `git` or `url`, a subdirectory; or an absolute path in the image"}
  git: {default: "", description: A repository to take the source from}
  ref: {default: HEAD, description: "Its branch, tag or commit"}
  url: {default: "", description: An archive to take the source from}
  sha256: {default: "", description: That archive's}
  options: {type: list, default: [], description: "For cmake, such as -DUSE_MPI=ON"}
  prefix: {default: /usr/local}
  packages: {type: list, default: [], description: "System packages for the image, beyond the libraries that the result loads"}
  build_packages: {type: list, default: [], description: "System packages for the build alone, such as libfftw3-dev"}
  exclude: {type: list, default: [], description: "What the build does not need, beyond what git ignores"}

build_on: image
build:
  - packages:
      apt: [cmake, g++, make, pkg-config]
      dnf: [cmake, gcc-c++, make, pkgconf-pkg-config]
      apk: [cmake, g++, make, pkgconf]
      zypper: [cmake, gcc-c++, make, pkg-config]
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
  # With these run paths, the programs find their libraries with no ldconfig and no LD_LIBRARY_PATH.
  - run: |
      cmake() { sh /src/ccache.sh "${IMGBUILD_CLEAN-}" cmake cmake "$@"; }
      cmake -S . -B /src/build -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX=${{ params.prefix | quote }} \
          -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_INSTALL_RPATH=${{ params.prefix | quote }}/lib \
          -DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON ${{ params.options | map("quote") | join(" ") }}
      cmake --build /src/build --parallel "$(nproc)"
      DESTDIR=/staged cmake --install /src/build
      test -d /staged || { echo "This project installs nothing. Add install(TARGETS ...) to its CMakeLists.txt." >&2; exit 1; }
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

description: Part of the python and conda blocks. Builds the project itself, and installs it under /staged

params:
  prefix: {}
  exclude: {type: list, default: []}
  compiles: {type: bool, default: false}

steps:
  - {use: ccache, when: params.compiles}
  # Copy the project's code.
  - sources: {paths: "${{ wanted.code }}", to: /src/project, exclude: "${{ params.exclude }}"}
  - {env: {SETUPTOOLS_SCM_PRETEND_VERSION: "${{ wanted.version }}"}, when: wanted.version != ""}
  # Build the project.
  - run: /opt/imgbuild-tools/python /src/installers/packages.py code /src/pip.json
    when: not params.compiles
  # Build the project.
  - run: sh /src/ccache.sh "${IMGBUILD_CLEAN-}" path /opt/imgbuild-tools/python /src/installers/packages.py code /src/pip.json
    mounts: [{cache: imgbuild-ccache, to: /var/cache/imgbuild-ccache}]
    when: params.compiles
  - use: needed-libraries
    with: {of: "/staged${{ params.prefix }}", to: "/staged${{ params.prefix }}/share/imgbuild/libraries.sh"}
    when: params.compiles

description: Part of the python and conda blocks. Finds the dependencies of a project whose build works them out

params:
  prefix: {}
  exclude: {type: list, default: []}

# This runs after every edit. Its output stays the same, so the dependencies are not installed again.
build_on: image
build:
  # Copy the project's code.
  - sources: {paths: "${{ wanted.unread }}", to: /src/project, exclude: "${{ params.exclude }}"}
  - {env: {SETUPTOOLS_SCM_PRETEND_VERSION: "0"}, when: wanted.version != ""}
  # Find the project's dependencies.
  - run: /opt/imgbuild-tools/python /src/installers/packages.py metadata /src/pip.json
outputs: [/src/metadata]

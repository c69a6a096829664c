description: Part of the python and conda blocks. Installs the dependencies with uv, in their build stage

params:
  prefix: {}
  exclude: {type: list, default: []}
  compiles: {type: bool, default: false}
  uv: {default: 0.13.15, description: The release of uv}

steps:
  - {packages: [git], when: wanted.needs_git}
  - copy: {from: python/install.py, to: /src/python/}
  # What pip is asked for.
  - file: {path: /src/pip.json, content: "${{ wanted.pip }}\n", pins: pip}
  # The project's pyproject.toml.
  - file: {path: /src/manifests.json, content: "${{ wanted.manifests }}\n"}
  # Its uv.lock, and dependencies that are its files.
  - sources: {paths: "${{ wanted.local }}", to: /src/project, exclude: "${{ params.exclude }}"}
  # Install uv.
  - run: ${{ params.prefix | quote }}/bin/python /src/python/install.py prepare /src/pip.json ${{ params.uv }}
  - use: pip-metadata
    with: {prefix: "${{ params.prefix }}", exclude: "${{ params.exclude }}"}
    when: wanted.unread
  # Install the dependencies.
  # hadolint ignore=DL3059
  - run: ${{ params.prefix | quote }}/bin/python /src/python/install.py dependencies /src/pip.json
  - use: needed-libraries
    with: {of: "${{ params.prefix }}", to: "${{ params.prefix }}/share/imgbuild/libraries.sh"}
    when: params.compiles

description: A virtual environment of the base's Python, first on PATH, with packages, requirements files and your project

params:
  packages: {type: list, default: [], description: "Lines of a requirements file, such as numpy>=2"}
  requirements: {type: list, default: [], description: Requirements files}
  project: {default: "", description: "A directory with a pyproject.toml or setup.py, and perhaps a uv.lock"}
  extras: {type: list, default: [], description: The project's extras}
  index: {default: "", description: The URL of the package index}
  without: {type: list, default: [], description: Dependencies to leave out}
  exclude: {type: list, default: [], description: "What the project's build does not need, beyond what git ignores"}
  prefix: {default: /opt/venv}
  build_packages: {type: list, default: [], description: "System packages for the build alone, such as gcc python3-dev"}

reads: python
build_on: image
build:
  - packages: {apt: [python3-venv], dnf: [], apk: [], zypper: []}
  - packages: ${{ params.build_packages }}
  - run: python3 -m venv ${{ params.prefix | quote }}
  - use: pip-dependencies
    with: &installer
      prefix: ${{ params.prefix }}
      exclude: ${{ params.exclude }}
      compiles: ${{ params.build_packages | length > 0 }}
    when: wanted.pip
outputs: ["${{ params.prefix }}"]
install:
  - {use: pip-code, with: *installer, when: wanted.code}

steps:
  - packages: [ca-certificates, python3]
  - env:
      VIRTUAL_ENV: ${{ params.prefix }}
      PATH: {prepend: "${{ params.prefix }}/bin"}

checks:
  - {run: "${{ params.prefix | quote }}/bin/python -c 'import sys; print(sys.prefix)'", expect: "${{ params.prefix }}"}
  - run: sh ${{ params.prefix | quote }}/share/imgbuild/libraries.sh
    when: wanted.pip and params.build_packages

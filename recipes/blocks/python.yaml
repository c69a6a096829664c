description: A virtual environment, first on PATH, with packages, requirements files and your project

params:
  version: {default: "", description: "Of Python, such as 3.11. By default the base's, if the project allows that"}
  packages: {type: list, default: [], description: "Lines of a requirements file, such as numpy>=2"}
  requirements: {type: list, default: [], description: Requirements files}
  project: {default: "", description: "A directory with a pyproject.toml or setup.py, and perhaps a lock file"}
  extras: {type: list, default: [], description: The project's extras}
  groups: {type: list, default: [], description: "The project's dependency groups, such as dev"}
  lock: {default: "", description: "Which of the project's lock files to follow, or none"}
  no_isolation: {type: list, default: [], description: "Packages whose builds import the others, such as flash-attn"}
  index: {default: "", description: The URL of the package index}
  without: {type: list, default: [], description: Dependencies to leave out}
  exclude: {type: list, default: [], description: "What the project's build does not need, beyond what git ignores"}
  prefix: {default: /opt/venv}
  build_packages: {type: list, default: [], description: "System packages for the build alone, such as gcc python3-dev"}
  rattler: {default: 0.30.0, description: "The release of py-rattler, which installs a Python that the base lacks"}

reads: python
build_on: image
build:
  # Note the image's own Pythons.
  - run: mkdir -p /src && for name in python${{ wanted.minor }} python3; do command -v "$name" || :; done >/src/pythons
    when: params.version != ""
  - packages: {apt: [python3-venv], dnf: [], apk: [], zypper: []}
  - packages: ${{ params.build_packages }}
  - use: installers
  # The Python that conda-forge would give.
  - file: {path: /src/python.json, content: "${{ wanted.conda }}\n", pins: conda}
  # Make the virtual environment.
  - run: /opt/imgbuild-tools/python /src/installers/environment.py ${{ [params.prefix, wanted.python, params.rattler] | map("quote") | join(" ") }}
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
  - packages: ${{ ["ca-certificates"] + ([] if params.version != "" else ["python3"]) }}
  - env:
      VIRTUAL_ENV: ${{ params.prefix }}
      PATH: {prepend: "${{ params.prefix }}/bin"}

checks:
  - {run: "${{ params.prefix | quote }}/bin/python -c 'import sys; print(sys.prefix)'", expect: "${{ params.prefix }}"}
  - run: sh ${{ params.prefix | quote }}/share/imgbuild/libraries.sh
    when: wanted.pip and params.build_packages

description: A virtual environment of the base's Python, first on PATH

params:
  packages: {type: list, default: [], description: "What pip installs, such as numpy>=2"}
  prefix: {default: /opt/venv}
  build_packages: {type: list, default: [], description: "System packages for the build alone, such as gcc python3-dev"}

build:
  - packages: {apt: [ca-certificates, python3-venv], dnf: [python3], apk: [python3], zypper: [python3]}
  - packages: ${{ params.build_packages }}
  - file: {path: /src/requirements.txt, content: "${{ params.packages | join('\\n') }}\n"}
  - env: {VIRTUAL_ENV: "${{ params.prefix }}"}
  - run: |
      python3 -m venv "$VIRTUAL_ENV"
      "$VIRTUAL_ENV/bin/pip" install --no-cache-dir --requirement /src/requirements.txt
outputs: ["${{ params.prefix }}"]

steps:
  - packages: [ca-certificates, python3]
  - env:
      VIRTUAL_ENV: ${{ params.prefix }}
      PATH: {prepend: "${{ params.prefix }}/bin"}

checks:
  - {run: python -c 'import sys; print(sys.prefix)', expect: "${{ params.prefix }}"}

description: A conda environment that is active for every command. Name conda among its packages to have that too

params:
  packages: {type: list, default: [python, pip], description: "Such as python=3.12"}
  file: {default: "", description: "An environment.yml, a pixi.toml, or what `conda list --export` or `--explicit` has written"}
  environment: {default: default, description: "Of a pixi workspace"}
  channels: {type: list, default: [conda-forge], description: "By default, those of the file"}
  pip: {type: list, default: [], description: "What pip adds, such as tqdm>=4"}
  requirements: {type: list, default: [], description: Requirements files for pip}
  project: {default: "", description: "A directory with a pyproject.toml or setup.py, and perhaps a lock file"}
  extras: {type: list, default: [], description: The project's extras}
  groups: {type: list, default: [], description: "The project's dependency groups, such as dev"}
  lock: {default: "", description: "Which of the project's lock files to follow, or none"}
  no_isolation: {type: list, default: [], description: "Packages whose builds import the others, such as flash-attn"}
  index: {default: "", description: The URL of pip's package index}
  without: {type: list, default: [], description: Dependencies for pip to leave out}
  exclude: {type: list, default: [], description: "What the project's build does not need, beyond what git ignores"}
  build_packages: {type: list, default: [], description: "System packages for pip's builds alone, such as gcc"}
  remove: {type: list, default: [], description: "Globs of what to leave out of the environment, such as lib/*.a"}
  prefix: {default: /opt/conda}
  cuda: {default: "", description: "The CUDA release that the cluster's driver runs, for packages that ask"}
  activate: {type: bool, default: true}
  rattler: {default: 0.30.0, description: "The release of py-rattler, which installs them"}

reads: conda
# Only pip compiles against what the image has.
build_on: ${{ "image" if wanted.pip else "base" }}
build:
  - packages: {apt: [ca-certificates, python3-pip], dnf: [python3-pip], apk: [py3-pip], zypper: [python3-pip]}
  - use: installers
  # pixi's manifest.
  - {file: {path: /src/manifests.json, content: "${{ wanted.manifests }}\n"}, when: wanted.is_pixi}
  # Its lock.
  - {sources: {paths: "${{ wanted.local }}", to: /src/project, exclude: "${{ params.exclude }}"}, when: wanted.is_pixi}
  # What conda is asked for.
  - file: {path: /src/conda.json, content: "${{ wanted.conda }}\n", pins: conda}
  # Make the conda environment.
  - run: /opt/imgbuild-tools/python /src/installers/conda.py /src/conda.json ${{ params.rattler }}
    mounts: [{cache: imgbuild-conda, to: /var/cache/imgbuild-conda}]
    resumable: true
  - file: {path: "${{ params.prefix }}/etc/conda/activate.d/variables.sh", content: "${{ wanted.exports }}"}
    when: wanted.exports
  - packages: ${{ params.build_packages }}
  - use: pip-dependencies
    with: &installer
      prefix: ${{ params.prefix }}
      exclude: ${{ params.exclude }}
      compiles: ${{ params.build_packages | length > 0 }}
    when: wanted.pip
  - run: |
      cd ${{ params.prefix | quote }}
      shopt -s globstar 2>/dev/null || :
      IFS=
      for pattern in ${{ params.remove | map("quote") | join(" ") }}; do rm -rf ./$pattern; done
    when: params.remove
outputs: ["${{ params.prefix }}"]
install:
  - {use: pip-code, with: *installer, when: wanted.code}

steps:
  - env:
      CONDA_PREFIX: ${{ params.prefix }}
      PATH: {prepend: "${{ params.prefix }}/bin"}
    when: params.activate
  # Packages set further variables here. Baking reads them, like any other start-up file.
  - file:
      path: /etc/profile.d/conda-packages.sh
      content: |
        for conda_script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
            [ ! -r "$conda_script" ] || [ -z "${BASH_VERSION-}" ] || . "$conda_script"
        done
        unset conda_script
    when: params.activate

checks:
  - run: sh ${{ params.prefix | quote }}/share/imgbuild/libraries.sh
    when: wanted.pip and params.build_packages

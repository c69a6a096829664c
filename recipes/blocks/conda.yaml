description: A conda environment that is active for every command. Name conda among its packages to have that too

params:
  packages: {type: list, default: [python, pip], description: "Such as python=3.12"}
  channels: {type: list, default: [conda-forge]}
  prefix: {default: /opt/conda}
  cuda: {default: "", description: "The CUDA release that the cluster's driver runs, for packages that ask"}
  activate: {type: bool, default: true}
  rattler: {default: 0.30.0, description: "The release of py-rattler, which installs them"}

build:
  - use: python
    with: {packages: ["py-rattler==${{ params.rattler }}"], prefix: /opt/rattler}
  - copy: {from: conda/install.py, to: /src/}
  - file:
      path: /src/wanted.json
      content: ${{ params | items | list | tojson }}
  - run: python /src/install.py /src/wanted.json
outputs: ["${{ params.prefix }}"]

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

description: Intel's own build of IMB-MPI1 for amd64, from its impi-rt wheel, with its licence. It runs on any MPICH

params:
  version: {default: 2021.16.1}
  sha256: {default: 0f70499bc42eab6923c0ae8fa6dd409c047d93626d686ac21d04e295b120bb95}

build:
  - use: wheel
    with: {requirement: "impi-rt==${{ params.version }}", sha256: "${{ params.sha256 }}"}
  - run: |
      python3 -m zipfile --extract /opt/wheels/impi_rt-*.whl /src
      install -D -t /opt/mpi/mpich/benchmarks /src/*.data/data/bin/IMB-MPI1
      install -m 644 /src/*.dist-info/LICENSE.txt /opt/mpi/mpich/benchmarks/IMB-licence
outputs: [/opt/mpi/mpich/benchmarks]

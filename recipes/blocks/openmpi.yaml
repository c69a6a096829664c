description: Debian's Open MPI with PMIx, UCX and libfabric, for srun --mpi=pmix

params:
  compilers: {type: bool, default: false, description: Keep mpicc and a C compiler in the image}
  osu: {type: bool, default: false, description: "Add the OSU micro-benchmarks, built from source"}

build:
  - packages: {apt: [gcc, libc6-dev, libopenmpi-dev, openmpi-bin]}
  - copy: {from: mpi/mpi-selftest.c, to: /src/}
  - workdir: /opt/mpi/openmpi/bin
  - run: |
      mpicc.openmpi -O2 -Wall -s -o mpi-selftest /src/mpi-selftest.c
      ln -s /usr/bin/mpiexec.openmpi mpiexec
      ln -s /usr/bin/mpirun.openmpi mpirun
  - use: osu
    with: {mpi: openmpi, cc: mpicc.openmpi, cxx: mpicxx.openmpi}
    when: params.osu
outputs: [/opt/mpi/openmpi]

steps:
  - packages: {apt: [openmpi-bin]}
  - packages: {apt: [gcc, libc6-dev, libopenmpi-dev]}
    when: params.compilers
  - use: mpi
  # Debian turns UCX and libfabric off, which would leave a fabric idle. Without one, they step aside by themselves.
  - run: |
      ln -sf /opt/mpi/openmpi/bin/mpi-selftest /usr/local/bin/
      sed -i -E '/^(pml|osc|mtl) *= *\^(ucx|ofi)/d' /etc/openmpi/openmpi-mca-params.conf
  - copy: {from: mpi/modulefile, to: /opt/mpi/modulefiles/mpi/openmpi}
  - use: mpirun
  - labels: {imgbuild.srun-mpi: pmix}

checks:
  - {run: mpiexec --oversubscribe -n 2 mpi-selftest, expect: rank 1 of 2}

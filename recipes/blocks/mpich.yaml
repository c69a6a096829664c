description: Debian's MPICH with UCX, for srun --mpi=pmi2, and through its launcher for --mpi=pmix

params:
  compilers: {type: bool, default: false, description: Keep mpicc and a C compiler in the image}
  imb: {type: bool, default: false, description: "Add Intel's build of IMB-MPI1, on amd64"}
  osu: {type: bool, default: false, description: "Add the OSU micro-benchmarks, built from source"}

build:
  - packages: {apt: [gcc, libc6-dev, libmpich-dev, libpmix-dev, mpich, pkg-config]}
  - copy: {from: mpi/mpi-selftest.c, to: /src/}
  - copy: {from: mpi/pmi-to-pmix.c, to: /src/}
  - workdir: /opt/mpi/mpich/bin
  # pkg-config prints several words.
  # hadolint ignore=SC2046
  - run: |
      mpicc.mpich -O2 -Wall -s -o mpi-selftest /src/mpi-selftest.c
      gcc -O2 -Wall -s -pthread -o pmi-to-pmix /src/pmi-to-pmix.c $(pkg-config --cflags --libs pmix)
      ln -s /usr/bin/mpiexec.mpich mpiexec
      ln -s /usr/bin/mpiexec.mpich mpirun
      ln -s /usr/bin/hydra_pmi_proxy .
  - use: osu
    with: {mpi: mpich, cc: mpicc.mpich, cxx: mpicxx.mpich}
    when: params.osu
outputs: [/opt/mpi/mpich]

steps:
  - packages: {apt: [mpich, libpmix2]}
  - packages: {apt: [gcc, libc6-dev, libmpich-dev]}
    when: params.compilers
  - use: mpi
  - use: imb-binary
    when: params.imb and arch == "amd64"
  # Programs that were built for MPICH elsewhere ask for its upstream names.
  - run: |
      ln -sf /opt/mpi/mpich/bin/mpi-selftest /usr/local/bin/
      cd "$(dirname /usr/lib/*/libmpich.so.12)"
      ln -sf libmpich.so.12 libmpi.so.12
      ln -sf libmpichfort.so.12 libmpifort.so.12
      ln -sf libmpichcxx.so.12 libmpicxx.so.12
  - copy: {from: mpi/modulefile, to: /opt/mpi/modulefiles/mpi/mpich}
  - env:
      # Inside a Slurm job, mpiexec would hang trying to start srun, which the image does not have.
      HYDRA_LAUNCHER: fork
  - labels: {imgbuild.srun-mpi: pmi2}

checks:
  # A launcher that does not fit the library gives two worlds of one rank, and exit status 0.
  - {run: mpiexec -n 2 mpi-selftest, expect: rank 1 of 2}
  - run: /opt/launchers/imb.sh --mpich IMB-MPI1 PingPong -msglog 1 -iter 10
    expect: "#processes = 2"
    when: params.imb and arch == "amd64"

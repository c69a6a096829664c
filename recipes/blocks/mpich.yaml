description: Debian's MPICH with UCX, and mpi-selftest

params:
  compilers:
    type: bool
    default: false
    description: Keep mpicc and a C compiler in the image

build:
  - packages: {apt: [gcc, libc6-dev, libmpich-dev, mpich]}
  - copy: {from: mpich/mpi-selftest.c, to: /src/}
  - run: mpicc.mpich -O2 -Wall -s -o /usr/local/bin/mpi-selftest /src/mpi-selftest.c
outputs: [/usr/local/bin/mpi-selftest]

steps:
  - packages: {apt: [mpich]}
  - packages: {apt: [gcc, libc6-dev, libmpich-dev]}
    when: params.compilers
  - env:
      # In user namespaces, as under Apptainer, a rank may not open its sibling's /proc/PID/fd.
      UCX_POSIX_USE_PROC_LINK: n
      # Inside a Slurm job, mpiexec would hang trying to start srun, which the image does not have.
      HYDRA_LAUNCHER: fork

checks:
  # A launcher that does not fit the library gives two worlds of one rank, and exit status 0.
  - {run: mpiexec -n 2 mpi-selftest, expect: rank 1 of 2}

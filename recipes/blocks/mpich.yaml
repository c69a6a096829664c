description: MPICH with UCX and libfabric, for srun --mpi=pmi2, and through its launcher for --mpi=pmix

params:
  compilers: {type: bool, default: false, description: Keep mpicc and the compilers in the image}
  source:
    default: ${{ "conda-forge" if fabrics else "system" }}
    choices: [conda-forge, system]
    description: Debian's own has no libfabric, and its library has another name than upstream's
  version: {default: 4.3.2, description: "Of conda-forge's MPICH"}
  imb: {type: bool, default: false, description: "Add Intel's build of IMB-MPI1, on amd64"}
  osu: {type: bool, default: false, description: "Add the OSU micro-benchmarks, built from source"}
  rattler: {default: 0.30.0, description: "The release of py-rattler, which installs it"}

build:
  - {use: mpich-conda, with: {version: "${{ params.version }}", rattler: "${{ params.rattler }}"}, when: params.source != "system"}
  - packages: {apt: [gcc, libc6-dev, libmpich-dev, libpmix-dev, mpich, pkg-config]}
    when: params.source == "system"
  - copy: {from: mpi/mpi-selftest.c, to: /src/}
  - copy: {from: mpi/pmi-to-pmix.c, to: /src/}
  - workdir: /opt/mpi/mpich/bin
  - run: |
      ln -s /usr/bin/mpiexec.mpich mpiexec
      ln -s /usr/bin/mpiexec.mpich mpirun
      ln -s /usr/bin/hydra_pmi_proxy .
    when: params.source == "system"
  - run: |
      mpicc.mpich -O2 -Wall -s -o mpi-selftest /src/mpi-selftest.c
      gcc -O2 -Wall -s -pthread -o pmi-to-pmix /src/pmi-to-pmix.c \
          -L/opt/mpi/mpich/conda/lib -Wl,-rpath,/opt/mpi/mpich/conda/lib -l:libpmix.so.2
  - use: osu
    with: {mpi: mpich, cc: mpicc.mpich, cxx: mpicxx.mpich}
    when: params.osu
outputs: [/opt/mpi/mpich]

steps:
  - packages: {apt: [mpich, libpmix2]}
    when: params.source == "system"
  - packages: {apt: [gcc, libc6-dev, libmpich-dev]}
    when: params.source == "system" and params.compilers
  - packages:
      apt: [libatomic1, libgfortran5]
      dnf: [libatomic, libgfortran]
    when: params.source != "system"
  - packages:
      apt: [g++, gfortran]
      dnf: [gcc-c++, gcc-gfortran]
    when: params.source != "system" and params.compilers
  - use: mpi
  - use: imb-binary
    when: params.imb and arch == "amd64"
  - run: sh /opt/mpi/mpich/share/register.sh && ln -sf /opt/mpi/mpich/bin/mpi-selftest /usr/local/bin/
    when: params.source != "system"
  # Programs that were built for MPICH elsewhere ask for its upstream names.
  - run: |
      ln -sf /opt/mpi/mpich/bin/mpi-selftest /usr/local/bin/
      cd "$(dirname /usr/lib/*/libmpich.so.12)"
      ln -sf libmpich.so.12 libmpi.so.12
      ln -sf libmpichfort.so.12 libmpifort.so.12
      ln -sf libmpichcxx.so.12 libmpicxx.so.12
    when: params.source == "system"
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

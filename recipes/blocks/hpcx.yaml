description: NVIDIA HPC-X in /opt/hpcx, for srun --mpi=pmix. It needs the base that its tarball was built for
licence: the one for NVIDIA HPC-X, at https://developer.nvidia.com/networking/hpc-x

params:
  accept_licence: {type: bool, default: false, description: You have read NVIDIA's licence and accept it}
  version: {default: 2.25.1}
  cuda: {default: 13, description: The CUDA release that the tarball was built for}
  flavour: {default: inbox-ubuntu24.04, description: The RDMA libraries and the system that it was built for}
  url:
    default: "https://content.mellanox.com/hpc/hpc-x/v${{ params.version }}_cuda${{ params.cuda }}/\
      hpcx-v${{ params.version }}-gcc-${{ params.flavour }}-cuda${{ params.cuda }}-x86_64.tbz"
  sha256: {default: 409ad5ea645338626a73f23832a83b835f7fbd8c06b95496127c18bb091dd46e}
  default: {type: bool, default: true, description: Load it for every command; else only by launcher or module}
  compilers: {type: bool, default: false, description: Keep mpicc working in the image}
  osu: {type: bool, default: false, description: "Add OSU from source, in place of the copy in HPC-X"}

build:
  - packages:
      apt: [gcc, libc6-dev, libibverbs1, libnl-route-3-200, libnuma1, librdmacm1]
      dnf: [gcc, glibc-devel, libibverbs, libnl3, librdmacm, numactl-libs]
  - fetch: {url: "${{ params.url }}", sha256: "${{ params.sha256 }}", to: /opt/hpcx, unpack: true, strip: 1}
  - copy: {from: mpi/mpi-selftest.c, to: /src/}
  - workdir: /opt/mpi/hpcx/bin
  - env: &loaded
      HPCX_HOME: /opt/hpcx
      HPCX_DIR: /opt/hpcx
      OPAL_PREFIX: /opt/hpcx/ompi
      PMIX_INSTALL_PREFIX: /opt/hpcx/ompi
      PATH: {prepend: [/opt/mpi/hpcx/bin, /opt/hpcx/ompi/bin, /opt/hpcx/ucx/bin, /opt/hpcx/ucc/bin]}
      LD_LIBRARY_PATH:
        prepend: [/opt/hpcx/ompi/lib, /opt/hpcx/ucx/lib, /opt/hpcx/ucc/lib, /opt/hpcx/hcoll/lib, /opt/hpcx/sharp/lib]
  - run: |
      mpicc -O2 -Wall -s -o mpi-selftest /src/mpi-selftest.c
      ln -s /opt/hpcx/ompi/tests ../bundled
  - {use: osu, with: {mpi: hpcx}, when: params.osu}
outputs: [/opt/hpcx, /opt/mpi/hpcx]

steps:
  # Open MPI looks for an ssh even when all ranks are on one node.
  - packages:
      apt: [libgfortran5, libnl-route-3-200, libnuma1, openssh-client]
      dnf: [libgfortran, libnl3, numactl-libs, openssh-clients]
  - packages:
      apt: [gcc, libc6-dev]
      dnf: [gcc, glibc-devel]
    when: params.compilers
  - use: mpi
  - copy: {from: mpi/modulefile, to: /opt/mpi/modulefiles/mpi/hpcx}
  - use: mpirun
  - {env: *loaded, when: params.default}
  - labels: {imgbuild.srun-mpi: pmix}

checks:
  - {run: /opt/launchers/hpcx.sh mpirun --oversubscribe -n 2 mpi-selftest, expect: rank 1 of 2}

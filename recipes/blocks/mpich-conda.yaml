description: Part of the mpich block. Lays conda-forge's MPICH out in /opt/mpi/mpich, in the build stage

params:
  version: {}
  rattler: {}

steps:
  - packages:
      apt: [ca-certificates, gcc, libatomic1, libc6-dev, libgfortran5, python3-pip]
      dnf: [gcc, glibc-devel, libatomic, libgfortran, python3-pip]
  - use: installers
  # With ICU, libxml2 would bring a C++ library of its own into every MPI program.
  - file:
      path: /src/mpich.json
      pins: conda
      content: |
        {
         "prefix": "/opt/mpi/mpich/conda",
         "specs": ["mpich ${{ params.version }}.*", "libfabric1", "ucx", "libpmix 5.*", "patchelf"],
         "constraints": ["icu <0.0a0"],
         "channels": ["conda-forge"],
         "cuda": ""
        }
  # Fetch MPICH.
  - run: /opt/imgbuild-tools/python /src/installers/conda.py /src/mpich.json ${{ params.rattler }}
    mounts: [{cache: imgbuild-conda, to: /var/cache/imgbuild-conda}]
  - copy: {from: mpi/lay-out-mpich.sh, to: /src/}
  - copy: {from: mpi/register-mpich.sh, to: /opt/mpi/mpich/share/register.sh}
  - run: bash /src/lay-out-mpich.sh && sh /opt/mpi/mpich/share/register.sh

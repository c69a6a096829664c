description: For a build stage. The OSU micro-benchmarks from source, into /opt/mpi/MPI/benchmarks

params:
  mpi: {choices: [mpich, openmpi, hpcx], description: The launchers' name for the MPI}
  cc: {default: mpicc}
  cxx: {default: mpicxx}
  version: {default: 7.5.2}
  url:
    default: https://mvapich.cse.ohio-state.edu/download/mvapich/osu-micro-benchmarks-${{ params.version }}.tar.gz
  sha256: {default: 618de3d0b1122f73a9229177d2da1e5cd62e431190580cb915f2605849cbbbdc}

steps:
  - packages:
      apt: [g++, make]
      dnf: [gcc-c++, make]
  - fetch: {url: "${{ params.url }}", sha256: "${{ params.sha256 }}", to: /src/osu, unpack: true, strip: 1}
  - env: {OSU_CC: "${{ params.cc }}", OSU_CXX: "${{ params.cxx }}"}
  - run: |
      cd /src/osu
      ./configure CC="$OSU_CC" CXX="$OSU_CXX" --prefix=/opt/mpi/${{ params.mpi }}/benchmarks
      make -j"$(nproc)"
      make install

description: For a build stage. Intel's IMB-MPI1 from source, into /opt/mpi/MPI/benchmarks

params:
  mpi: {choices: [mpich, openmpi, hpcx], description: The launchers' name for the MPI}
  version: {default: "2021.7"}
  url: {default: "https://github.com/intel/mpi-benchmarks/archive/refs/tags/IMB-v${{ params.version }}.tar.gz"}
  sha256: {default: acee02cc719a74e6853194576cb7e6bf1fdc74f8971578e1b2141306c3c19477}

steps:
  - packages:
      apt: [g++, make]
      dnf: [gcc-c++, make]
  - fetch: {url: "${{ params.url }}", sha256: "${{ params.sha256 }}", to: /src/imb, unpack: true, strip: 1}
  # Releases after 2021.7 add -Werror, and a newer compiler has more to say; -w wins wherever it stands.
  - run: |
      cd /src/imb
      make CC='mpicc -w' CXX='mpicxx -w' IMB-MPI1
      install -D -t /opt/mpi/${{ params.mpi }}/benchmarks IMB-MPI1
      [ ! -d license ] || cp -r license /opt/mpi/${{ params.mpi }}/benchmarks/IMB-licence

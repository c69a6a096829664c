name: pi
base: debian:trixie-slim

steps:
  - use: slim
  - use: cluster-defaults
  - use: mpich
  - use: cmake
    with: {source: ., build_packages: [libmpich-dev]}

checks:
  - {run: mpiexec -n 2 pi, expect: "pi is 3.141593, from 2 ranks"}

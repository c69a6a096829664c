name: hpc
base: debian:trixie-slim

steps:
  - use: cluster-defaults

matrix:
  mpi:
    mpich: {steps: [use: mpich]}
  gl:
    "": {}
    glvnd: {steps: [use: glvnd]}
    osmesa: {steps: [use: osmesa]}

cmd: [bash]

name: hpc
base: debian:trixie-slim

matrix:
  mpi:
    mpich: {steps: [use: mpich]}
  gl:
    "": {}
    glvnd: {steps: [use: glvnd]}

cmd: [bash]

# --set BLOCK.PARAMETER=VALUE changes any version, URL or checksum; `imgbuild list --blocks` has them all.
name: hpc
base: debian:trixie-slim

vars:
  osu: false                # add the OSU micro-benchmarks, built from source
  slim: false               # leave out manuals, static libraries and ROCm
  device: ucx               # for mpich-pmix: ucx or libfabric
  cuda: false               # for mpich-pmix: pass GPU buffers to MPI
  hpcx_base: ubuntu:24.04   # what the HPC-X tarball was built for

params:
  mpich: {imb: true, osu: "${{ vars.osu }}"}
  openmpi: {osu: "${{ vars.osu }}"}
  mpich-pmix: {device: "${{ vars.device }}", cuda: "${{ vars.cuda }}"}
  hpcx: {osu: "${{ vars.osu }}"}

steps:
  - {use: slim, when: vars.slim}
  - use: cluster-defaults

matrix:
  mpi:
    mpich: {steps: [use: mpich]}
    openmpi: {steps: [use: openmpi]}
    mpich-pmix: {steps: [use: mpich-pmix]}
    hpcx:
      base: ${{ vars.hpcx_base }}
      steps: [use: hpcx]
    mpich-hpcx:
      base: ${{ vars.hpcx_base }}
      steps:
        - use: mpich-pmix
        - {use: hpcx, with: {default: false}}
  gl:
    "": {}
    glvnd: {steps: [use: glvnd]}
    osmesa: {steps: [use: osmesa]}

variants:
  pv-egl:
    extends: mpich-pmix-glvnd
    steps: [{use: paraview, with: {backend: egl}}]
  pv-osmesa:
    extends: mpich-pmix-osmesa
    steps: [{use: paraview, with: {backend: osmesa}}]
  pv-xvfb:
    extends: openmpi
    steps: [use: paraview-xvfb]

bake: {exclude: [module]}   # the block mpi gives that function to every bash
cmd: [bash]

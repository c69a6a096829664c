# For vendors.yml: each block that names packages for more than Debian, on the base that IMGBUILD_BASE names.
name: bases
base: debian:trixie-slim

variants:
  python:
    steps: [{use: python, with: {version: "3.12", packages: [numpy]}}]
    checks: [python -c 'import numpy']
  conda:
    steps: [{use: conda, with: {packages: [python=3.12, numpy], pip: [tqdm]}}]
    checks: ["python -c 'import numpy, tqdm'"]
  cmake:
    steps: [{use: cmake, with: {git: "https://github.com/madler/zlib.git", ref: v1.3.1}}]
  autotools:
    steps: [{use: autotools, with: {git: "https://github.com/jqlang/jq.git", ref: jq-1.7.1}}]
    checks: [jq --version]
  glvnd:
    steps: [use: glvnd]
  mpi:
    steps: [use: mpi]

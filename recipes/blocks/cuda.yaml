description: CUDA's runtime libraries from conda-forge, and the GPU architectures that later builds compile for

params:
  version: {default: "13.1", description: The cluster's driver must run this release}
  packages:
    type: list
    default: [cuda-cudart, cuda-nvrtc, libcublas]
    description: cuda-libraries has them all, and cuda-nvcc is the compiler
  architectures:
    type: list
    default: >-
      ${{ ["8.0", "8.6", "8.9", "9.0"]
      + (["10.0", "12.0"] if params.version.split(".") | map("int") | list >= [12, 8] else []) }}
    description: On a GPU that is newer than all of these, the last one's PTX is compiled as the job starts

steps:
  - use: conda
    with:
      prefix: /opt/cuda
      activate: false
      packages: ${{ ["cuda-version=" ~ params.version] + params.packages }}
      cuda: ${{ params.version }}
  # The environment's own lib holds a libstdc++ too, so only CUDA's directory is made known.
  - run: |
      ln -sfn /opt/cuda/targets/*-linux /usr/local/cuda
      ln -sfn lib /usr/local/cuda/lib64
      echo /usr/local/cuda/lib >/etc/ld.so.conf.d/cuda.conf
      ldconfig
  - use: nvidia
  # CMake keeps PTX for newer GPUs by default. PyTorch does so only after +PTX, which CMake rejects.
  - env:
      CUDA_HOME: /usr/local/cuda
      CUDAARCHS: ${{ params.architectures | join(";") | replace(".", "") | replace("+PTX", "") }}
      TORCH_CUDA_ARCH_LIST: >-
        ${{ params.architectures | join(" ") }}${{
        "+PTX" if params.architectures and "+PTX" not in params.architectures[-1] else "" }}
  # Called through a link, nvcc does not find its headers.
  - run: |
      mkdir -p /usr/local/cuda/bin
      rm -f /usr/local/cuda/bin/nvcc
      printf '#!/bin/sh\nexec /opt/cuda/bin/nvcc "$@"\n' >/usr/local/cuda/bin/nvcc
      chmod 755 /usr/local/cuda/bin/nvcc
    when: '"cuda-nvcc" in params.packages'
  - env: {PATH: {append: /opt/cuda/bin}}
    when: '"cuda-nvcc" in params.packages'

checks:
  - {run: /sbin/ldconfig -p | grep /usr/local/cuda/}

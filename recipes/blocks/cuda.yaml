description: CUDA's runtime libraries from conda-forge, and the GPU architectures that later builds compile for

params:
  version: {default: "13.1", description: The cluster's driver must run this release}
  packages:
    type: list
    default: [cuda-cudart, cuda-nvrtc, libcublas]
    description: cuda-libraries has them all, and cuda-nvcc is the compiler
  architectures:
    type: list
    default: [8.0, 8.6, 8.9, 9.0]
    description: Code that is compiled for none that fits the GPU is compiled again as the job starts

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
  - env:
      CUDA_HOME: /usr/local/cuda
      CUDAARCHS: ${{ params.architectures | join(";") | replace(".", "") }}
      TORCH_CUDA_ARCH_LIST: ${{ params.architectures }}
  # Called through a link, nvcc does not find its headers.
  - run: |
      rm -f /usr/local/cuda/bin/nvcc
      printf '#!/bin/sh\nexec /opt/cuda/bin/nvcc "$@"\n' | install -D /dev/stdin /usr/local/cuda/bin/nvcc
    when: '"cuda-nvcc" in params.packages'
  - env: {PATH: {append: /opt/cuda/bin}}
    when: '"cuda-nvcc" in params.packages'

checks:
  - {run: /sbin/ldconfig -p | grep /usr/local/cuda/}

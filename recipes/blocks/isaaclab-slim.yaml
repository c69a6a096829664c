description: Isaac Lab without Isaac Sim, on Newton's physics, in /opt/conda; and isaaclab-selftest

params:
  cuda: {type: bool, default: false, description: "The PyTorch that Isaac Lab pins, for GPUs; else one for CPUs"}
  version: {default: 3.0.0}
  sha256: {default: 625f752c7dd912eb8efade85daeb7a8119d620266852380d17d8f9e701b80bca}
  python: {default: "3.12", description: The only one that this release takes}
  cpu_torch:
    type: list
    default: [pytorch=2.13.*=cpu_generic*, torchvision=0.28.*=cpu*]
    description: From conda-forge, since the package index has PyTorch only with CUDA
  without: {type: list, default: [open3d], description: Requirements to leave out}

build:
  - use: wheel
    with: {requirement: "isaaclab==${{ params.version }}", sha256: "${{ params.sha256 }}"}
  - use: conda
    with: {packages: "${{ ['python=' ~ params.python, 'pip', 'packaging'] + ([] if params.cuda else params.cpu_torch) }}"}
  - copy: {from: isaaclab/requirements.py, to: /src/}
  - env: {LEFT_OUT: "${{ params.without + ([] if params.cuda else ['torch', 'torchvision']) }}"}
  # The constraints keep pip from replacing that PyTorch. With no lower bound, it takes a hydra-core that is too old.
  - run: |
      pip install --no-cache-dir --no-deps /opt/wheels/isaaclab-*.whl
      python /src/requirements.py >/src/requirements.txt
      pip list --format=freeze >/src/installed.txt
      sed -n '/^torch/p' /src/installed.txt >/src/constraints.txt
      pip install --no-cache-dir -r /src/requirements.txt -c /src/constraints.txt 'hydra-core>=1.3'
      rm -rf /opt/conda/include /opt/conda/share/doc /opt/conda/share/man /opt/conda/lib/*.a
outputs: [/opt/conda]

steps:
  - packages:
      apt: [ca-certificates, libegl1, libgl1, libglib2.0-0, libgomp1, libopengl0, libvulkan1, libx11-6, libxext6]
  - copy: {from: isaaclab/selftest.py, to: /usr/local/bin/isaaclab-selftest, mode: 0755}
  - use: isaac-caches
  - {use: nvidia, when: params.cuda}
  - env:
      CONDA_PREFIX: /opt/conda
      PATH: {prepend: /opt/conda/bin}

checks:
  - {run: isaaclab-selftest, expect: the cube fell}

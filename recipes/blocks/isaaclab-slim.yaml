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
  slim: {type: bool, default: false, description: "Leave out the libraries' headers and tests, and without cuda, Warp's CUDA"}
  cpu_warp: {type: list, default: [warp-lang=1.17.*=cpu*], description: "From conda-forge, for slim"}
  unneeded:
    type: list
    default: >-
      SITE/cmeel.prefix/include SITE/torch/include SITE/matplotlib/tests SITE/networkx/**/tests SITE/newton/tests
      SITE/numba/**/tests SITE/numpy/**/tests SITE/scipy/**/tests SITE/sympy/**/tests SITE/warp/tests
      SITE/isaaclab/source/*/test SITE/imgui_bundle/demos_* SITE/mujoco_warp/test_data SITE/onnx/backend/test/data
      SITE/h5py/tests SITE/shapely/tests SITE/tensorboard_data_server/bin SITE/../idlelib lib/*.bak
    description: What slim removes; SITE is site-packages

steps:
  - packages:
      apt: [ca-certificates, libegl1, libgl1, libglib2.0-0, libgomp1, libopengl0, libvulkan1, libx11-6, libxext6]
  - use: conda
    with:
      packages:
        - python=${{ params.python }}
        - pip
        - ${{ [] if params.cuda else params.cpu_torch }}
        - ${{ params.cpu_warp if params.slim and not params.cuda else [] }}
      # With no lower bound, pip takes a hydra-core that is too old.
      pip: ["isaaclab==${{ params.version }} --hash=sha256:${{ params.sha256 }}", hydra-core>=1.3]
      without: ${{ params.without + ([] if params.cuda else ["torch", "torchvision"]) }}
      remove:
        - [include, share/doc, share/man, lib/*.a]
        - ${{ params.unneeded | map("replace", "SITE", "lib/python" ~ params.python ~ "/site-packages") | list if params.slim else [] }}
  - copy: {from: isaaclab/selftest.py, to: /usr/local/bin/isaaclab-selftest, mode: 0755}
  - use: isaac-caches
  - {use: nvidia, when: params.cuda}
  # enroot's hook brings in the driver's libraries, but not the files that name them.
  - {use: egl-vendor, when: params.cuda}
  - {use: vulkan-icd, when: params.cuda}

checks:
  - {run: isaaclab-selftest, expect: the cube fell}

description: Isaac Lab, for NVIDIA's Isaac Sim base. What the stock image has as aliases are commands
licence: the one for NVIDIA Isaac Sim, at https://docs.isaacsim.omniverse.nvidia.com/latest/common/legal.html

params:
  accept_licence: {type: bool, default: false, description: You have read NVIDIA's licence and accept it}
  version: {default: 3.0.0}
  sha256: {default: 625f752c7dd912eb8efade85daeb7a8119d620266852380d17d8f9e701b80bca}

build:
  - use: wheel
    with: {requirement: "isaaclab==${{ params.version }}", sha256: "${{ params.sha256 }}"}
outputs: [/opt/wheels]

steps:
  - env: {ACCEPT_EULA: Y, OMNI_KIT_ACCEPT_EULA: "YES", OMNI_KIT_ALLOW_ROOT: 1}
  # On a cluster the user is neither root nor the base's own. Kit writes to three directories inside itself.
  - run: |
      /isaac-sim/python.sh -m pip install --no-cache-dir /opt/wheels/isaaclab-*.whl
      mkdir -p /isaac-sim/kit/cache /isaac-sim/kit/data /isaac-sim/kit/logs
      chmod 1777 /isaac-sim/kit/cache /isaac-sim/kit/data /isaac-sim/kit/logs
      find /isaac-sim ! -type l \( ! -perm -o=r -o -perm -u=x ! -perm -o=x \) -exec chmod a+rX {} +
  - labels: {imgbuild.writable: /isaac-sim/kit/cache /isaac-sim/kit/data /isaac-sim/kit/logs}
  - use: isaac-caches
  - use: egl-vendor
  - use: nvidia
  - alias:
      isaaclab: /isaac-sim/python.sh -m isaaclab
      python: /isaac-sim/python.sh
      python3: /isaac-sim/python.sh
      pip: /isaac-sim/python.sh -m pip
      pip3: /isaac-sim/python.sh -m pip
      tensorboard: /isaac-sim/python.sh -m tensorboard.main

checks:
  - {run: pip show isaaclab, expect: "Version: ${{ params.version }}"}

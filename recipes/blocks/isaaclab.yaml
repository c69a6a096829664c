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
  # Run through python.sh, pip would remove bundled packages that Isaac Sim's extensions reach by symlink.
  # With no lower bound, it takes a hydra-core that is too old.
  - run: |
      /isaac-sim/kit/python/bin/python3 -m venv --without-pip /opt/isaaclab-venv
      /isaac-sim/kit/python/bin/python3 -m pip --python /opt/isaaclab-venv/bin/python install --no-cache-dir \
          pip /opt/wheels/isaaclab-*.whl 'hydra-core>=1.3'
  # Isaac Sim's own python.sh starts this interpreter.
  - env: {PYTHONEXE: /opt/isaaclab-venv/bin/python}
  - copy: {from: isaaclab/python.sh, to: /usr/local/libexec/isaac-python.sh}
  # On a cluster the user is neither root nor the base's own. Kit writes to three directories inside itself.
  - run: |
      mkdir -p /isaac-sim/kit/cache /isaac-sim/kit/data /isaac-sim/kit/logs
      chmod 1777 /isaac-sim/kit/cache /isaac-sim/kit/data /isaac-sim/kit/logs
      find /isaac-sim ! -type l \( ! -perm -o=r -o -perm -u=x ! -perm -o=x \) -exec chmod a+rX {} +
  - labels: {imgbuild.writable: /isaac-sim/kit/cache /isaac-sim/kit/data /isaac-sim/kit/logs}
  - use: isaac-caches
  - use: egl-vendor
  - use: nvidia
  - alias:
      isaaclab: /usr/local/libexec/isaac-python.sh -m isaaclab
      python: /usr/local/libexec/isaac-python.sh
      python3: /usr/local/libexec/isaac-python.sh
      pip: /opt/isaaclab-venv/bin/python -m pip
      pip3: /opt/isaaclab-venv/bin/python -m pip
      tensorboard: /usr/local/libexec/isaac-python.sh -m tensorboard.main

checks:
  - {run: pip show isaaclab, expect: "Version: ${{ params.version }}"}
  - run: python -c 'import hydra, isaacsim, torch; from isaaclab.app import AppLauncher'
  # An extension whose package has lost this file does not load. Other dangling links come with the base.
  - run: find /isaac-sim -path '*/pip_prebundle/*' -name __init__.py -xtype l | { ! grep .; }

description: Per-user CUDA and shader caches off the home directory, a HOME and TERM, and mount points
once: true

params:
  mount_points:
    type: list
    default: [/dataset, /tmp_log, /final_log]
    description: Directories to make, for runtimes that cannot mount onto one that is missing

steps:
  - copy: {from: cluster-defaults/defaults.sh, to: /etc/imgbuild/env.d/10-cluster-defaults.sh}
  - copy: {from: cluster-defaults/private-folder.sh, to: /etc/imgbuild/private-folder.sh}
  - file:
      path: /etc/imgbuild/mount-points
      content: "${{ params.mount_points | join('\\n') }}\n"
  # Any user may write to these directories, but not to their parents.
  # hadolint ignore=SC2174
  - run: |
      mkdir -p -m 1777 /var/cache/imgbuild/cuda /var/cache/imgbuild/nvidia-gl /var/cache/imgbuild/mesa
      ${{ "mkdir -p -m 1777 " ~ params.mount_points | map("quote") | join(" ") if params.mount_points else "" }}
  # CUDA locks its JIT cache, and on an NFS home that can hang for ever. These directories serve a container
  # that has a writable filesystem of its own; defaults.sh moves them wherever a start-up script runs.
  - env:
      CUDA_CACHE_PATH: /var/cache/imgbuild/cuda
      __GL_SHADER_DISK_CACHE_PATH: /var/cache/imgbuild/nvidia-gl
      MESA_SHADER_CACHE_DIR: /var/cache/imgbuild/mesa
      IMGBUILD_PER_USER: CUDA_CACHE_PATH __GL_SHADER_DISK_CACHE_PATH MESA_SHADER_CACHE_DIR
      TERM: xterm

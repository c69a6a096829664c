# --set BLOCK.PARAMETER=VALUE changes any version or checksum; `imgbuild list --blocks` has them all.
name: isaaclab

vars:
  slim: false           # leave out manuals, static libraries, debugging symbols and what only GPUs need

steps:
  - {use: slim, when: vars.slim}
  - use: cluster-defaults

variants:
  isaaclab:
    vars:
      isaacsim: 6.2.0   # the release that Isaac Lab's wheel asks for
    base: nvcr.io/nvidia/isaac-sim:${{ vars.isaacsim }}
    steps: [use: isaaclab]
  isaaclab-slim:
    vars:
      cuda: false       # PyTorch for NVIDIA's GPUs, in place of the one for CPUs
    base: debian:trixie-slim
    steps: [{use: isaaclab-slim, with: {cuda: "${{ vars.cuda }}", slim: "${{ vars.slim }}"}}]

cmd: [bash]

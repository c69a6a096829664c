description: Asks the runtime for NVIDIA's driver, with CUDA, graphics and nvidia-smi; GPU blocks use it
once: true

steps:
  # NVIDIA's hook reads these before any shell runs. What the base asks for, such as video or all, stays.
  - env:
      NVIDIA_VISIBLE_DEVICES: all
      NVIDIA_DRIVER_CAPABILITIES: {append: [compute, graphics, utility], separator: ","}

description: The file through which Vulkan finds NVIDIA's driver
once: true

steps:
  # Runtimes bring in the host's library, but not always the file that names it. EGL's library needs no display.
  - file:
      path: /usr/share/vulkan/icd.d/nvidia_icd.json
      content: |
        {"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0", "api_version": "1.3.0"}}

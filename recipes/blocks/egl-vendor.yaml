description: The file through which EGL finds NVIDIA's driver; glvnd and isaaclab use it
once: true

steps:
  # Runtimes bring in the host's library, but not always the file that names it.
  - file:
      path: /usr/share/glvnd/egl_vendor.d/10_nvidia.json
      content: |
        {"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}

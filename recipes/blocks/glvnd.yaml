description: OpenGL and EGL that use NVIDIA's driver where there is one, else Mesa; and gl-selftest

build:
  - packages: {apt: [gcc, libc6-dev, libegl-dev, libgl-dev, libopengl-dev]}
  - copy: {from: gl/gl-selftest.c, to: /src/}
  - run: gcc -O2 -Wall -s -o /usr/local/bin/gl-selftest /src/gl-selftest.c -lEGL -lOpenGL
outputs: [/usr/local/bin/gl-selftest]

steps:
  - packages: {apt: [libglvnd0, libegl1, libgl1, libglx0, libopengl0, libgles2]}
  # Runtimes bring in the host's library, but not always the file that names it.
  - file:
      path: /usr/share/glvnd/egl_vendor.d/10_nvidia.json
      content: |
        {"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}
  - use: nvidia

checks:
  - {run: gl-selftest --any, expect: "renderer: "}

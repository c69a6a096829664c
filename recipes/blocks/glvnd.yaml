description: OpenGL and EGL that use NVIDIA's driver where there is one, else Mesa; and gl-selftest

build:
  - packages:
      apt: [gcc, libc6-dev, libegl-dev, libgl-dev, libopengl-dev]
      dnf: [gcc, glibc-devel, libglvnd-devel]
  - copy: {from: gl/gl-selftest.c, to: /src/}
  - run: gcc -O2 -Wall -s -o /usr/local/bin/gl-selftest /src/gl-selftest.c -lEGL -lOpenGL
outputs: [/usr/local/bin/gl-selftest]

steps:
  - packages:
      apt: [libglvnd0, libegl1, libgl1, libglx0, libopengl0, libgles2]
      dnf: [libglvnd, libglvnd-egl, libglvnd-gles, libglvnd-glx, libglvnd-opengl, mesa-dri-drivers]
  - use: egl-vendor
  - use: vulkan-icd
  - use: nvidia
  # Without these, MuJoCo and PyOpenGL look for a display.
  - env: {MUJOCO_GL: egl, PYOPENGL_PLATFORM: egl}

checks:
  - {run: gl-selftest --any, expect: "renderer: "}

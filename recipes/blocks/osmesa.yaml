description: Software OpenGL that needs no GPU and wins over the libraries of --nv; and gl-selftest

build:
  - packages: {apt: [gcc, libc6-dev, libosmesa6-dev]}
  - copy: {from: gl/gl-selftest.c, to: /src/}
  - run: gcc -O2 -Wall -s -DOSMESA -o /usr/local/bin/gl-selftest /src/gl-selftest.c -lOSMesa
outputs: [/usr/local/bin/gl-selftest]

steps:
  - packages: {apt: [libosmesa6, libgl1, libegl1, libgles2, libopengl0]}
  # --nv puts the host's GL libraries on LD_LIBRARY_PATH, so ours need a directory that comes earlier. It holds
  # only GL: with the system's whole directory there, an image's libcuda stub would hide the host's driver.
  - run: |
      mkdir -p /opt/mesa/lib
      for name in OSMesa GL GLX GLX_mesa GLdispatch EGL EGL_mesa GLESv2 OpenGL; do
          for library in /usr/lib/*-linux-gnu*/"lib$name".so.?; do
              ln -s "$library" /opt/mesa/lib/
              ln -sf "$library" "/opt/mesa/lib/lib$name.so"
          done
      done
  - env:
      LD_LIBRARY_PATH: {prepend: /opt/mesa/lib}
      LIBGL_ALWAYS_SOFTWARE: 1
      __GLX_VENDOR_LIBRARY_NAME: mesa
      __EGL_VENDOR_LIBRARY_FILENAMES: /usr/share/glvnd/egl_vendor.d/50_mesa.json
      # Without these, MuJoCo and PyOpenGL look for a display.
      MUJOCO_GL: osmesa
      PYOPENGL_PLATFORM: osmesa

checks:
  - {run: gl-selftest, expect: "renderer: llvmpipe"}

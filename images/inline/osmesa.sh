mkdir -p /opt/mesa/lib
for name in OSMesa GL GLX GLX_mesa GLdispatch EGL EGL_mesa GLESv2 OpenGL; do
    for library in /usr/lib/*-linux-gnu*/"lib$name".so.?; do
        ln -s "$library" /opt/mesa/lib/
        ln -sf "$library" "/opt/mesa/lib/lib$name.so"
    done
done

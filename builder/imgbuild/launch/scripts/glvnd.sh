# shellcheck shell=sh
# The host's glvnd has come with its driver, and may need a newer glibc. A baked image puts its own first itself.
if [ -e /.singularity.d/libs/libGLdispatch.so.0 ] && [ ! -d /.imgbuild/glvnd ]; then
    for imgbuild_directory in /usr/local/lib /usr/lib/*-linux-gnu* /usr/lib64 /usr/lib; do
        [ -e "$imgbuild_directory/libGLdispatch.so.0" ] || continue
        for imgbuild_name in GLdispatch GL GLX EGL OpenGL GLESv1_CM GLESv2; do
            for imgbuild_value in "$imgbuild_directory/lib$imgbuild_name".so.?; do
                [ ! -e "$imgbuild_value" ] || ln -s "$imgbuild_value" /job_glvnd/ 2>/dev/null
            done
        done
        imgbuild_value=${LD_LIBRARY_PATH-}
        export LD_LIBRARY_PATH="${imgbuild_value%%/.singularity.d/libs*}/job_glvnd:/.singularity.d/libs${imgbuild_value#*/.singularity.d/libs}"
        break
    done
fi

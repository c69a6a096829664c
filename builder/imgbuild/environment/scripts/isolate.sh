# shellcheck shell=sh disable=SC2154
# Part of bake.sh: keeps the software of the host, and of a mounted home directory, from replacing the image's.

# Read now, since baking replaces the base's record.
_base_hid_packages=
if [ -f "$_here/values.sh" ]; then
    while read -r _value; do
        [ "$_value" != "imgbuild_value default PYTHONNOUSERSITE '1'" ] || _base_hid_packages=1
    done <"$_here/values.sh"
fi

# set_default NAME VALUE: a variable that the image gets unless it has a value of its own.
set_default() {
    if is_excluded "$1" || { read_value "$_work/image/$1" && [ "$_value" != "$2" ]; }; then return 0; fi
    printf %s "$2" >"$_work/image/$1"
    record default "$1" "$2"
    report default "$1" "$2"
}

has_program() { read_value "$_work/image/PATH" && (PATH=$_value && command -v "$1" >/dev/null); }

# Python and R look in the home directory first. An image that has packages in its own goes on finding those.
ignore_home_packages() {
    set -- "$_home"/.local/lib/python*/site-packages/*
    if [ -e "$1" ]; then
        set_default PYTHONUSERBASE "$_home/.local"
        if [ -n "$_base_hid_packages" ]; then
            rm -f "$_work/image/PYTHONNOUSERSITE"
            set_default PYTHONNOUSERSITE ''
        fi
    elif [ ! -f "$_work/image/PYTHONUSERBASE" ]; then
        set_default PYTHONNOUSERSITE 1
    fi
    if [ -d "$_home/R" ]; then
        set_default R_LIBS_USER "$_home/R/%p-library/%v"
    elif has_program Rscript || has_program R; then
        set_default R_LIBS_USER /nonexistent
    fi
}

# Apptainer's --nv brings the host's glvnd along, which may need a newer glibc. replay.sh puts these links before it.
link_glvnd() {
    [ ! -d "$_here/glvnd" ] || rm -rf "$_here/glvnd"
    for _directory in /usr/local/lib /usr/lib/*-linux-gnu* /usr/lib64 /usr/lib; do
        [ -e "$_directory/libGLdispatch.so.0" ] || continue
        mkdir "$_here/glvnd"
        for _name in GLdispatch GL GLX EGL OpenGL GLESv1_CM GLESv2; do
            for _file in "$_directory/lib$_name".so.?; do
                [ -e "$_file" ] || continue
                ln -s "$_file" "$_here/glvnd/"
                ln -sf "$_file" "$_here/glvnd/lib$_name.so"
            done
        done
        return 0
    done
}

isolate() {
    ignore_home_packages
    link_glvnd
}

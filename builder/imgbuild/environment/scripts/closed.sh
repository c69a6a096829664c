# shellcheck shell=sh disable=SC2154
# Part of bake.sh: looks for software that other users cannot read. This runs after every edit, so it only looks near the
# top of the usual places. If it reports anything, imgbuild examines all the files.

# closed_among DEPTH PATH...
closed_among() {
    _depth=$1 && shift
    [ "$#" -eq 0 ] || find -H "$@" -maxdepth "$_depth" ! -type l \( ! -perm -004 -o -perm -100 ! -perm -001 \) 2>/dev/null || :
}

# Prints the paths that the variables, the aliases, the working directory and the links in /usr/local/bin name.
named_paths() {
    printf '%s\n' "$PWD"
    for _file in "$_work"/image/* "$_work"/first/env/* "$_work"/first/programs/*; do
        ! read_value "$_file" || printf '%s\n' "$_value"
    done
    set --
    for _file in /usr/local/bin/*; do [ ! -L "$_file" ] || set -- "$@" "$_file"; done
    [ "$#" -eq 0 ] || realpath "$@" 2>/dev/null || :
}

find_closed() {
    set -- /opt /srv /usr/local
    for _file in /*; do
        case ${_file#/} in
            bin | boot | dev | etc | home | lib* | lost+found | opt | proc | root | run | sbin | srv | sys | tmp | usr | var) ;;
            *) set -- "$@" "$_file" ;;
        esac
    done
    closed_among 3 "$@"

    _named=$(named_paths)
    set -f --
    IFS=": $_newline"
    for _file in $_named; do
        case $_file in /root | "$_home" | /tmp/* | /etc/* | /proc/* | /dev/* | /run/* | [!/]*) continue ;; esac
        while [ -e "$_file" ]; do
            set -- "$@" "$_file"
            _file=${_file%/*}
        done
    done
    closed_among 0 "$@"
}

# No path is named: the report stays in the image, and must not depend on the order in which find meets files.
report_closed() { [ -z "$(find_closed)" ] || report closed files; }

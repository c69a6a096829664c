# shellcheck shell=sh disable=SC2154
# Part of bake.sh: looks for signs of what a job cannot read, find or write. This runs after every edit, so it only
# looks near the top of the usual places. If it reports anything, imgbuild examines all the files.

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
    # Among this many files, imgbuild finds the closed ones sooner than find does.
    find -H "$@" -maxdepth 3 2>/dev/null | sed -n '10000{p;q;}' | grep . || closed_among 3 "$@"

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

# Whether there is something in /tmp, a setting in the home directory, or a variable that names a place to write.
has_other_signs() {
    # In Apptainer's build these are the host's.
    [ -n "${SINGULARITY_LABELS-}" ] || for _file in /tmp/* /var/tmp/*; do
        case $_file in *'/*' | /tmp/imgbuild-*) ;; *) return 0 ;; esac
    done
    for _file in "$_home"/.* "$_home"/.local/share; do
        [ ! -e "$_file" ] || matches "${_file##*/}" "$_not_settings" || return 0
    done
    for _file in "$_work"/image/*; do
        read_value "$_file" && case $_value in /var/cache/imgbuild/* | /tmp* | [!/]* | '') continue ;; esac
        ! matches "_${_file##*/}_" "$_writing_names" || return 0
        case $_file in *_HOME) [ -d "$_value/bin" ] || [ -d "$_value/lib" ] || return 0 ;; esac
    done
    return 1
}

# No path is named: the report stays in the image, and must not depend on the order in which find meets files.
report_closed() { if has_other_signs || [ -n "$(find_closed)" ]; then report closed files; fi; }

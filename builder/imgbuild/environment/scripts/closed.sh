# shellcheck shell=sh disable=SC2154
# Part of bake.sh: looks for signs of what a job cannot read, find or write. This runs after every edit, so it only
# looks near the top of the usual places. If it reports anything, imgbuild examines all the files.

# closed_among PATH... OPTION...
closed_among() { find -H "$@" ! -type l \( ! -perm -004 -o -perm -100 ! -perm -001 \) -print 2>/dev/null || :; }

# note_crowded DIRECTORY LEVELS: adds to _crowded those that have hundreds of entries, as data has.
note_crowded() {
    set -- "$1" "$2" "$1"/*
    if [ "$#" -gt 400 ]; then
        _crowded=$_crowded$1$_newline
    elif [ "$2" -gt 0 ]; then
        for _inner in "$1"/*/; do note_crowded "${_inner%/}" "$(($2 - 1))"; done
    fi
}

# closed_near_top PATH...: three levels down, but in a crowded directory only the first entries.
closed_near_top() (
    _crowded='' IFS=$_newline
    for _file; do note_crowded "$_file" 2; done
    set -f -- "$@" -maxdepth 3
    for _file in $_crowded; do
        set -- "$@" ! \( -path "$_file" -prune -name '' \)
        # shellcheck disable=SC2046
        closed_among $(set +f && printf '%s\n' "$_file"/* | sed 2000q) -maxdepth 0
    done
    closed_among "$@"
)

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
    closed_near_top "$@"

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
    [ "$#" -eq 0 ] || closed_among "$@" -maxdepth 0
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

# shellcheck shell=sh disable=SC2154,SC2034
# Part of bake.sh and survey.sh: decides what becomes of each variable, alias and function that was observed.

_first_file='' _files='' _read_files=yes _excluded='' _declared=' ' _inherited=' ' _newline='
'
_system_files="/etc/profile$_newline/etc/bash.bashrc$_newline/etc/bashrc$_newline"

quote() {
    _rest=$1
    printf "'"
    while case $_rest in *\'*) ;; *) false ;; esac do
        printf '%s%s' "${_rest%%\'*}" "'\\''"
        _rest=${_rest#*\'}
    done
    printf "%s'" "$_rest"
}

# record KIND NAME [VALUE...]
record() {
    _table=$_work/values
    [ "$1" != home ] || _table=$_table-home
    {
        printf 'imgbuild_value %s %s' "$1" "$2"
        shift 2
        for _word; do printf ' ' && quote "$_word"; done
        echo
    } >>"$_table"
}

report() { printf '%s\000%s\000%s\000' "$1" "$2" "${3-}" >>"$_work/report"; }

skip() {
    report skipped "$1" "$2"
    echo "imgbuild: not baked: $1 ($2)"
}

is_declared() { case $_declared in *" $1 "*) ;; *) false ;; esac }

# matches TEXT GLOBS
matches() {
    set -f
    for _pattern in $2; do
        # shellcheck disable=SC2254
        case $1 in $_pattern) set +f && return 0 ;; esac
    done
    set +f
    return 1
}

is_excluded() { matches "$1" "$_excluded"; }

belongs_to_the_shell() { matches "$1" "$_shell_variables"; }

# is_secret NAME VALUE
is_secret() {
    _padded=_$(printf %s "$1" | tr '[:lower:]' '[:upper:]')_
    ! matches "$_padded" "$_not_secret_names" && { matches "$_padded" "$_secret_names" || matches "$2" "$_secret_values"; }
}

# is_cosmetic PROGRAM
is_cosmetic() {
    case ${1#/usr} in /bin/* | /sbin/*) matches "${1##*/}" "$_cosmetic_programs" ;; *) false ;; esac
}

# is_wrapper ENTRYPOINT...: whether one of these words, or a script that one names, looks as if it runs its
# arguments. That earns it more time.
is_wrapper() {
    _launcher=$(printf %s "$_launchers" | tr '\n' '|')
    _before="((([^ ]*/)?($_launcher)|-[^ ]*|[A-Za-z0-9_]+=[^ ]*) +)*"
    for _word; do
        _file=$(PATH=$_path command -v -- "$_word") || _file=$_word
        if [ -f "$_file" ] && [ "$(head -c 2 "$_file")" = '#!' ]; then _word=$(cat "$_file"); fi
        if printf '%s\n' "$_word" | sed -e '/^[[:space:]]*#/d' -e :a -e '/\\$/{N;s/\\\n//;ba' -e '}' |
            grep -Eq "(^|[;&|]|^[^(]*[)]|then |else |do )[[:space:]]*$_before\"?[\$][{]?@"; then return 0; fi
    done
    return 1
}

names_this_machine() {
    _host=$(uname -n)
    [ "$_host" != localhost ] && case -$1- in *[!A-Za-z0-9]"$_host"[!A-Za-z0-9]*) ;; *) false ;; esac
}

# tidy_search_path NAME VALUE OTHER: sets _value to VALUE without repeats, empty elements, and directories that
# do not exist and that another user, who got OTHER, would not have.
tidy_search_path() {
    _rest=$2: _value=
    while [ -n "$_rest" ]; do
        _entry=${_rest%%:*} _rest=${_rest#*:}
        case :$_value: in *:"$_entry":*) continue ;; esac
        [ -n "$_entry" ] || continue
        case :$3: in *:"$_entry":*) ;; *) [ -e "$_entry" ] || continue ;; esac
        _value=${_value:+$_value:}$_entry
    done
    # To man and info, an empty element stands for the system's own directories.
    case $1::$2: in MANPATH:*::* | INFOPATH:*::*) _value=$_value: ;; esac
}

# keep_inherited BAKED ORIGINAL: an earlier baking made the search path BAKED of ORIGINAL, perhaps with an
# entrypoint or a file that is not read now. If _value lacks something of that, its own entries go around BAKED.
keep_inherited() {
    _rest=$1: _lost=
    while [ -n "$_rest" ]; do
        case ::$_value:$2: in *:"${_rest%%:*}":*) ;; *) _lost=yes ;; esac
        _rest=${_rest#*:}
    done
    [ -n "$_lost" ] || return 0
    _rest=$_value: _head='' _tail=''
    while [ -n "$_rest" ]; do
        _entry=${_rest%%:*} _rest=${_rest#*:}
        case ::$1: in
            *:"$_entry":*) _tail=${_tail:-$1} ;;
            *) if [ -n "$_tail" ]; then _tail=$_tail:$_entry; else _head=$_head$_entry:; fi ;;
        esac
    done
    _value=$_head${_tail:-$1}
}

# An image that is baked again starts from the values that it had before its first baking.
undo_earlier_baking() {
    [ -f /.imgbuild/values.sh ] || return 0
    # shellcheck disable=SC2317,SC2329
    imgbuild_value() {
        read_value "$_work/image/$2" || return 0
        case $1 in
            baked | home) ;;
            image) [ "$_value" != "$3" ] || _inherited="$_inherited$2 " && return 0 ;;
            overruled) printf %s "$3" >"$_work/overruled/$2" && return 0 ;;
            *) return 0 ;;
        esac
        [ "$1" = baked ] || set -- "$1" "$2" "$_home$3"
        [ "$_value" = "$3" ] && ! is_declared "$2" || return 0
        if [ "$#" -eq 3 ]; then
            unset "$2"
        elif [ "$2" = PATH ]; then
            _path=$4
        else
            export "$2=$4"
        fi
    }
    # shellcheck source=/dev/null
    . /.imgbuild/values.sh
}

judge_alias() {
    read_value "$_work/first/aliases/$1" && _text=$_value
    read_value "$_work/first/programs/$1" || _value=
    if is_excluded "$1"; then
        return 0
    elif is_declared "alias:$1"; then
        record alias "$1"
        skip "alias $1" "the recipe's alias sets it"
        _aliases=yes
    elif [ -z "$_value" ]; then
        skip "alias $1" "it does not name a program"
    elif is_cosmetic "$_value"; then
        skip "alias $1" "it is cosmetic, and would surprise scripts"
    else
        make_command "$1" "$_text"
        record alias "$1"
        report command "$1" "$_text"
        _aliases=yes
    fi
}

# has_changed NAME: whether the files have changed this variable, and that matters.
has_changed() {
    read_value "$_work/first/env/$1" && _new=$_value || return
    ! { read_value "$_work/before/$1" && [ "$_value" = "$_new" ]; } && ! belongs_to_the_shell "$1" && ! is_excluded "$1"
}

judge_variable() {
    _name=$1
    has_changed "$_name" || return 0
    _other=$_new
    ! read_value "$_work/second/env/$_name" || _other=$_value
    set --
    ! read_value "$_work/before/$_name" || set -- "$_value"
    if is_search_path "$_name" "$_new"; then
        read_value "$_work/image/$_name" || _value=
        _earlier=$_value
        tidy_search_path "$_name" "$(without_apptainer_libs "$_new")" "$_other"
        keep_inherited "$_earlier" "${1-}"
        _new=$_value _other=$_value
        [ "$_new" != "${1-}" ] || return 0
    elif is_declared "$_name" || { read_value "$_work/overruled/$_name" && [ "$_value" = "$_new" ]; }; then
        is_secret "$_name" "$_new" || record overruled "$_name" "$_new"
        skip "$_name" "the recipe's env sets it"
        return 0
    fi
    if is_secret "$_name" "$_new"; then
        skip "$_name" "it looks like a secret"
    elif names_this_machine "$_new"; then
        skip "$_name" "it holds the name of the machine"
    elif [ "$_new" != "$_other" ] && [ "$_other" != "$_work/home${_new#"$_home"}" ]; then
        skip "$_name" "it changes with the user, the job or the machine"
    elif [ "$_new" != "$_other" ] && { [ "$_new" = "$_home" ] || [ ! -e "$_new" ] || is_empty "$_new"; }; then
        record home "$_name" "${_new#"$_home"}" "$@"
        report per-user "$_name" "${_new#"$_home"}"
    else
        record baked "$_name" "$_new" "$@"
        report baked "$_name" "$_new"
        printf %s "$_new" >"$_work/image/$_name"
        _marker=baked _baked="$_baked $_name"
    fi
}

is_empty() { [ -d "$1" ] && [ -z "$(ls -A "$1")" ]; }

is_search_path() {
    case $1 in PATH | *PATH | *_DIRS) ;; *) return 1 ;; esac
    case $1=$2 in PATH=* | LD_LIBRARY_PATH=* | PYTHONPATH=* | *=/*:* | *=:*) ;; *) false ;; esac
}

# What the builder, and not the image, put into this step's environment.
came_with_the_build() {
    case $_declared$_inherited in *" $1 "*) return 1 ;; esac
    case $1=$2 in
        APPTAINER_* | SINGULARITY_* | BUILDAH_* | FAKEROOT* | FAKED_* | LD_PRELOAD=*fakeroot* | OTEL_*) ;;
        TRACEPARENT=* | container=* | LANG=C | LD_LIBRARY_PATH= | SOURCE_DATE_EPOCH=*) ;;
        *) case ${1} in *_proxy | *_PROXY) ;; *) belongs_to_the_shell "$1" ;; esac ;;
    esac
}

start_judging() {
    : >"$_work/values"
    : >"$_work/values-home"
    : >"$_work/report"
    _marker=declared _aliases='' _baked=''
    mkdir "$_work/overruled"
    snapshot "$_work/image"
    undo_earlier_baking
}

# What a login shell and an interactive one read between them. "?" marks a file that need not exist.
usual_files() {
    printf %s "$_system_files"
    for _file in .bash_profile .bash_login .profile; do
        [ ! -f "$_home/$_file" ] || { printf '%s\n' "$_home/$_file" && break; }
    done
    printf '%s\n' "$_home/.bashrc"
}

# judge [ENTRYPOINT...]
judge() {
    [ -z "$_read_files" ] || [ -n "$_files" ] || _files=$(usual_files | sed 's/^/?/')
    _files=$_first_file$_files
    if [ -n "$_files" ] || [ "$#" -gt 0 ]; then
        snapshot "$_work/before"
        observe "$_work/first" "${_home:-/}" "$@" || explain_failure "$_work/first" "$@"
        if [ "$#" -gt 0 ]; then
            read_value "$_work/first/end" || _value='wrapper '
            report entrypoint "${_value%% *}" "${_value#* }"
        fi
        for _file in "$_work"/first/aliases/*; do
            [ ! -f "$_file" ] || judge_alias "${_file##*/}"
        done
        if [ -n "$_aliases" ]; then
            read_value "$_work/first/env/PATH" || _value=$_path
            printf %s "/opt/imgbuild/bin:$_value" >"$_work/first/env/PATH"
        fi
        # The same files under another HOME show which values depend on who runs, and where.
        for _file in "$_work"/first/env/*; do
            has_changed "${_file##*/}" || continue
            ln -s "${_home:-/}" "$_work/home"
            observe "$_work/second" "$_work/home" "$@" || :
            break
        done
        for _file in "$_work"/first/env/*; do
            [ ! -f "$_file" ] || judge_variable "${_file##*/}"
        done
        while read -r _ _ _name; do
            case $_name in _* | imgbuild_* | command_not_found_handle) continue ;; esac
            # The MPI blocks give this one to every bash.
            [ "$_name ${BASH_ENV-}" != "module /etc/profile.d/modules.sh" ] || continue
            is_excluded "$_name" || skip "function $_name" "only a shell can hold a function"
        done <"$_work/first/functions"
        for _name in ulimit umask; do
            read_value "$_work/first/$_name-before" && _earlier=$_value && read_value "$_work/first/$_name"
            [ "$_value" = "$_earlier" ] || is_excluded "$_name" || skip "$_name" "no image can set it; a job script can"
        done
        # What a tool says about the command that it was given is no fault.
        grep -E 'syntax error|No such file|not found|Permission denied' "$_work/first/log" | grep -Fv "$_work" | while read -r _line; do
            report complaint "$_line"
            echo "imgbuild: while baking: $_line"
        done
    fi

    isolate
    for _file in "$_work"/image/*; do
        read_value "$_file" && _name=${_file##*/}
        if ! came_with_the_build "$_name" "$_value" || matches "$_name" "$_baked"; then
            record image "$_name" "$_value"
            report image "$_name" "$_value"
        fi
    done
}

# judge_entrypoint DIRECTORY ENTRYPOINT...: writes a script that sets the same variables, and a report.
# shellcheck disable=SC2317,SC2329
judge_entrypoint() {
    _to=$1
    shift
    mkdir -p "$_to" && : >"$_to/values" && : >"$_to/report"
    record() {
        case $1 in
            baked) printf 'export %s=%s\n' "$2" "$(quote "$3")" >>"$_to/values" ;;
            home) printf 'export %s=%s%s\n' "$2" "\"\${HOME%/}\"" "$(quote "$3")" >>"$_to/values" ;;
        esac
    }
    report() {
        case $1 in
            baked | per-user) set -- from-entrypoint "$2" ;;
            image | default | command) return 0 ;;
        esac
        printf '%s\000%s\000%s\000' "$1" "$2" "${3-}" >>"$_to/report"
    }
    judge "$@"
}

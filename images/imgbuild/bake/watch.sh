#!/bin/sh
# shellcheck disable=SC2154,SC2016
# watch.sh PROGRAM [ARGUMENT...]: follows an entrypoint through its launchers and shell scripts, and makes sure that
# $imgbuild_capture/command runs in the environment that the entrypoint gives its last program.
#
# A wrapper runs that command itself. For anything else we do, and say why in $imgbuild_capture/end.
# The entrypoint's variables pass through this script, so all of its own start with imgbuild_.
imgbuild_command=$imgbuild_capture/command
imgbuild_watcher=yes
# shellcheck source-path=SCRIPTDIR source=hook.sh
. "$imgbuild_here/hook.sh"

# Prints the PID of a process's youngest child.
imgbuild_child() {
    imgbuild_parent=$1 imgbuild_found=0
    for imgbuild_word in /proc/[0-9]*; do
        read -r imgbuild_line <"$imgbuild_word/stat" || continue
        imgbuild_line=${imgbuild_line##*) ? } imgbuild_word=${imgbuild_word#/proc/}
        if [ "${imgbuild_line%% *}" = "$imgbuild_parent" ] && [ "$imgbuild_word" -gt "$imgbuild_found" ]; then
            imgbuild_found=$imgbuild_word
        fi
    done 2>/dev/null
    [ "$imgbuild_found" -gt 0 ] && echo "$imgbuild_found"
}

# A script waits for a program that does not end, such as a server. That program has the environment.
imgbuild_interrupt() {
    PATH=/usr/bin:/bin:$PATH imgbuild_pid=$1
    sleep "$imgbuild_patience"
    [ ! -e "$imgbuild_capture/started" ] || return 0
    while imgbuild_next=$(imgbuild_child "$imgbuild_pid"); do
        imgbuild_pid=$imgbuild_next
        imgbuild_is_shell "$(readlink "/proc/$imgbuild_pid/exe")" || break
    done
    { printf 'waiting ' && tr '\000\n' '  ' <"/proc/$imgbuild_pid/cmdline"; } >"$imgbuild_capture/end"
    { cat "/proc/$imgbuild_pid/environ" && printf '%s\000' "$imgbuild_command"; } | xargs -0 env -i
    kill -KILL "$1"
}

imgbuild_is_shell() { case ${1##*/} in sh | ash | bash | dash | ksh | busybox) ;; *) false ;; esac }

# imgbuild_shell SHELL [ARGUMENT...]: runs it with hook.sh.
imgbuild_shell() {
    imgbuild_program=$1 imgbuild_options='' imgbuild_inline='' imgbuild_line=". $imgbuild_here/hook.sh"
    shift
    while [ "$#" -gt 0 ]; do
        case $1 in
            -- | -) shift && break ;;
            --rcfile | --init-file) export imgbuild_rc="$2" && shift ;;
            --*) imgbuild_options="$1 $imgbuild_options" ;;
            [-+]*[oO]) imgbuild_options="$imgbuild_options $1 $2" && shift ;;
            -c) imgbuild_inline=yes ;;
            -*c*) imgbuild_inline=yes imgbuild_options="$imgbuild_options ${1%%c*}${1#*c}" ;;
            [-+]*) imgbuild_options="$imgbuild_options $1" ;;
            *) break ;;
        esac
        shift
    done
    if [ -n "$imgbuild_inline" ]; then
        # A line of plain words is one command, which may be another script.
        case $1 in *[!A-Za-z0-9_./\ :,-]*) ;; *) [ ! -f "${1%% *}" ] || imgbuild_line="$imgbuild_line
exec \\" ;; esac
        imgbuild_line="$imgbuild_line
$1"
        shift
    elif [ "$#" -eq 0 ]; then
        : # It would read commands from a terminal.
    elif [ "${imgbuild_program##*/}" = bash ] && [ -z "${POSIXLY_CORRECT-}" ]; then
        # Many bash scripts do nothing when they are sourced.
        export imgbuild_bash_env="${BASH_ENV-}" BASH_ENV="$imgbuild_here/hook.sh"
        # shellcheck disable=SC2086
        exec "$imgbuild_program" $imgbuild_options "$@"
    else
        imgbuild_line="$imgbuild_line"'; case $0 in */*) . "$0" ;; *) . "./$0" ;; esac'
    fi
    # shellcheck disable=SC2086
    exec "$imgbuild_program" $imgbuild_options -c "$imgbuild_line" "$@"
}

if [ -z "${imgbuild_depth-}" ]; then
    # hook.sh takes away the `exec 3>FILE` with which a script would open these.
    imgbuild_depth=. /bin/sh "$0" "$@" 3<>/dev/null 4<&3 5<&3 6<&3 7<&3 8<&3 9<&3 &
    imgbuild_pid=$!
    imgbuild_interrupt "$imgbuild_pid" &
    wait "$imgbuild_pid"
    imgbuild_end unseen
    exit
fi
imgbuild_depth=$imgbuild_depth.
[ "${#imgbuild_depth}" -lt 12 ] || imgbuild_end unseen

# An init changes no variable, and a sandbox cannot change users. So these are passed over.
while [ "$#" -gt 0 ]; do
    case ${1##*/} in
        gosu | su-exec) export imgbuild_user="$2" && shift ;;
        setpriv | runuser | sudo) case " $* " in *' -c '*) break ;; esac && export imgbuild_user=somebody ;;
        tini | tini-static | dumb-init | catatonit | docker-init | env) ;;
        *) break ;;
    esac
    imgbuild_program=${1##*/}
    shift
    while [ "$#" -gt 0 ]; do
        case $imgbuild_program:$1 in
            env:-u) unset "$2" && shift ;;
            tini*:-[pe] | sudo:-[ug] | runuser:-[ug] | dumb-init:-r | *:--user) shift ;;
            setpriv:--re[ug]id | setpriv:--groups | setpriv:--*-caps | setpriv:--bounding-set) shift ;;
            *:-*) ;;
            *=*) command export "${1?}" ;;
            *) break ;;
        esac
        shift
    done
done
[ "$#" -gt 0 ] || imgbuild_end program
[ "$1" != "$imgbuild_command" ] || exec "$1"

imgbuild_program=$(command -v -- "$1") || imgbuild_end missing "$1"
if [ "${1##*/}" != busybox ] && imgbuild_is_shell "$1"; then imgbuild_shell "$@"; fi
if [ "$(PATH=/usr/bin:/bin head -c 2 "$imgbuild_program" 2>/dev/null)" = '#!' ] && read -r imgbuild_line <"$imgbuild_program"; then
    imgbuild_line=${imgbuild_line#??}
    imgbuild_line=${imgbuild_line#*/env }
    for imgbuild_word in ${imgbuild_line#-S }; do
        # shellcheck disable=SC2086
        if imgbuild_is_shell "$imgbuild_word"; then shift && imgbuild_shell ${imgbuild_line#-S } "$imgbuild_program" "$@"; fi
        break
    done
fi
# Only a program that is given our command is started: it may be a launcher, such as `conda run`.
case $* in *"$imgbuild_command"*) [ -n "${imgbuild_is_tool-}" ] || "$@" ;; esac
imgbuild_end program "$1"

# shellcheck shell=sh disable=SC2154,SC2317,SC2329
# Read by each shell of an entrypoint before its script, so that watch.sh sees what it execs, and how it ends.

# imgbuild_end HOW [DETAIL]: runs the command that the entrypoint has not run.
imgbuild_end() {
    [ ! -e "$imgbuild_capture/started" ] || return 0
    printf %s "$1 ${2-}" >|"$imgbuild_capture/end"
    command exec "$imgbuild_capture/command"
}

imgbuild_exec() {
    [ "$#" -gt 0 ] || return 0
    { read -r imgbuild_pid _ </proc/self/stat; } 2>/dev/null || imgbuild_pid=$$
    [ "$imgbuild_pid" = "$$" ] || command exec "$@" # A subshell's exec does not end the script.
    while :; do case $1 in -a) shift 2 ;; -*) shift ;; *) break ;; esac done
    command exec /bin/sh "$imgbuild_here/watch.sh" "$@"
}

if [ -z "${imgbuild_watcher-}" ]; then
    # shellcheck disable=SC3044
    [ -z "${BASH_VERSION-}" ] || shopt -s expand_aliases
    alias exec=imgbuild_exec
    trap 'imgbuild_end exit "$?"' EXIT
    # A script that has changed users often starts itself again, and asks who it is.
    if [ -n "${imgbuild_user-}" ]; then
        id() { case $* in -u) echo 977 ;; -un | -nu) echo "$imgbuild_user" ;; *) command id "$@" ;; esac }
    fi
    if [ -n "${imgbuild_bash_env+set}" ]; then
        BASH_ENV=$imgbuild_bash_env
        unset imgbuild_bash_env
        # shellcheck source=/dev/null
        if [ -z "$BASH_ENV" ]; then unset BASH_ENV; elif [ -r "$BASH_ENV" ]; then . "$BASH_ENV"; fi
    fi
    if [ -n "${imgbuild_rc-}" ]; then
        imgbuild_file=$imgbuild_rc imgbuild_rc=
        # shellcheck source=/dev/null
        . "$imgbuild_file"
    fi
fi

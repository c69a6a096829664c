# shellcheck shell=sh disable=SC2317,SC2329
# What `imgbuild verify` runs inside a container, as `sh -c TEXT imgbuild-probe MODE ARGUMENT...`.
# It prints records of three fields, each ended by NUL, between two marks.
#
#   look COMMANDS DIR-VARIABLES DIRS PATH...
#                                  the environment, where commands are, what can be written and read, what of the
#                                  host's gets in, and other processes
#   check DIR SECONDS SCRIPT...    each script's exit status and output
#   bench DIR REPEATS SCRIPT       each run's start and end, and the CPU time of other processes
#   start                             nothing
_path=${PATH-}
PATH=/usr/bin:/bin:/usr/sbin:/sbin

say() { printf '%s\000%s\000%s\000' "$1" "$2" "${3-}"; }

# Sets _parent and _ticks from /proc/PID/stat.
read_stat() {
    { read -r _stat <"/proc/$1/stat"; } 2>/dev/null || return 1
    # shellcheck disable=SC2086
    set -- ${_stat##*) }
    _parent=$2 _ticks=$((${12} + ${13} + ${14} + ${15}))
}

# Sets _others to the container's processes that are neither this one, its parents, nor the runtime's.
find_others() {
    _others='' _ours=' ' _parent=$$
    while [ "$_parent" -gt 0 ] && _ours="$_ours$_parent " && read_stat "$_parent"; do :; done
    for _proc in /proc/[0-9]*; do
        case $_ours in *" ${_proc#/proc/} "*) continue ;; esac
        # shellcheck disable=SC3013
        if [ "$_proc/ns/mnt" -ef "/proc/$$/ns/mnt" ] && [ "$_proc/root" -ef / ]; then
            case $(command_line "${_proc#/proc/}") in
                '' | 'sleep 86399 ' | *'sh -c kill -STOP $$'*) ;; # Ours and pyxis's, which keep a container alive.
                *) _others="$_others ${_proc#/proc/}" ;;
            esac
        fi
    done
}

# A loop that an entrypoint forked has that script's arguments, which are verify's own long command.
command_line() { { tr '\000\n' '  ' <"/proc/$1/cmdline" | sed 's| /bin/sh -c .*imgbuild-.*||'; } 2>/dev/null; }

now() {
    _now=$(date +%s.%N)
    case $_now in *[!0-9.]* | *.) read -r _now _ </proc/uptime ;; esac
}

run_script() {
    set -- "$1" "$(command -v env)" PATH="$_path" "$(command -v bash || echo /bin/sh)" -e -c "$2"
    if command -v timeout >/dev/null; then timeout -s KILL "$@"; else shift && "$@"; fi </dev/null 2>&1
}

look() {
    printf 'environ\000\000'
    od -An -v -tx1 "/proc/$$/environ" | tr -d ' \n'
    printf '\000'
    for _name in $1; do say command "$_name" "$(PATH=$_path command -v "$_name")"; done
    for _name in $2; do
        eval "_directory=\${$_name-}"
        # shellcheck disable=SC2154
        if [ -d "$_directory" ] && [ -w "$_directory" ]; then say writable "$_name"; fi
    done
    find_others
    for _pid in $_others; do say stray "$_pid" "$(command_line "$_pid")"; done
    for _directory in $3; do
        if _file=$(mktemp "$_directory/.imgbuild.XXXXXX" 2>/dev/null); then rm "$_file"; else say read-only "$_directory"; fi
    done
    shift 3
    for _file; do
        case $_file in \~/*) _file=${HOME-}${_file#?} ;; esac
        if [ ! -r "$_file" ] || { [ -d "$_file" ] && [ ! -x "$_file" ]; }; then say unreadable "$_file"; fi
    done
    [ ! -e "${HOME-}/.imgbuild-planted" ] || try_home
    [ ! -e /.singularity.d/libs/libGLdispatch.so.0 ] || try_glvnd
    [ -z "${SLURM_JOB_ID-}" ] || try_mpiexec
}

has() { PATH=$_path command -v "$1" >/dev/null; }

try_home() {
    for _name in python3 python; do
        has "$_name" || continue
        case $(run_script 20 "$_name -c 'import imgbuild_planted as p; print(p.__file__)'") in
            *"$HOME"/.local/*) say home "$_name" ;;
        esac
        break
    done
    has Rscript || return 0
    case $(run_script 20 "Rscript -e 'cat(Sys.getenv(\"R_LIBS_USER\"))'") in "$HOME"/* | \~/*) say home R ;; esac
}

# Says which glvnd the loader would take.
try_glvnd() {
    _rest=${LD_LIBRARY_PATH-}:
    while [ -n "$_rest" ]; do
        [ ! -e "${_rest%%:*}/libGLdispatch.so.0" ] || { say glvnd "${_rest%%:*}" && break; }
        _rest=${_rest#*:}
    done
}

try_mpiexec() {
    has mpiexec || return 0
    has mpiexec.hydra || has hydra_pmi_proxy || return 0
    _output=$(run_script 10 'mpiexec -n 2 echo imgbuild-rank')
    case $_output in *imgbuild-rank*imgbuild-rank*) ;; *) say mpiexec "$_output" ;; esac
}

check() {
    cd "$1" || :
    _limit=$2
    shift 2
    for _script; do
        _output=$(run_script "$_limit" "$_script")
        say check "$?" "$_output"
    done
}

others_cpu() {
    find_others
    for _pid in $_others; do
        ! read_stat "$_pid" || say "$1" "$_pid $_ticks" "$(command_line "$_pid")"
    done
    now
    say "$1-at" "$_now"
}

bench() {
    cd "$1" || :
    shift
    others_cpu before
    _left=$1
    while [ "$_left" -gt 0 ]; do
        now
        _began=$_now
        _output=$(run_script 86400 "$2")
        _status=$?
        now
        [ "$_status" -eq 0 ] || { say failed "$_status" "$_output" && break; }
        say run "$_began" "$_now"
        _left=$((_left - 1))
    done
    others_cpu after
}

start() { :; }

printf '\000imgbuild-begin\000'
"$@"
printf 'imgbuild-end\000'
# Without a PID namespace, what an entrypoint started would outlive the container.
find_others
for _pid in $_others; do
    # The variable proves that verify started it, even if a runtime ran us outside any container.
    if tr '\000' '\n' <"/proc/$_pid/environ" | grep -qx IMGBUILD_VERIFY=1; then kill -KILL "$_pid"; fi
done 2>/dev/null
exit 0

# shellcheck shell=bash disable=SC2034
# A job from start to end, under any scheduler or none. The scheduler's script has these functions:
#
#   start_keepers PARENT        runs keep_node on every node, with this input and output, once it has read what
#   brief_keepers               prints
#   prepare_tasks               on each node, after it is prepared
#   start_tasks seed|start GPU  runs in_container for each node, or for each task
#   signal_tasks PID REACH SIGNAL
#   report_failure TEXT         says it where the user looks if the log is on a full disk too
#   announce_results
#
# Those here serve a job of one task on this machine.
source ./launch.sh
source ./job.sh
source ./keeper.sh

start_keepers() { ignore_signals && read -r _ && keep_node "$1" 0 "$HOSTNAME" '' 0; }
brief_keepers() { echo; }
prepare_tasks() { :; }
start_tasks() { unset "${job_dropped[@]}" && in_container "$@"; }
signal_tasks() { pass_on "$@"; }
report_failure() { :; }
announce_results() { say "the results are in $job_results"; }

# Prints a script with this one's functions and values.
job_script() {
    echo 'shopt -s extglob'
    declare -p "${!launch_@}" "${!job_@}"
    declare -f
}

# work_directory PARENT: prints a value for job_work, for a job that has only this machine.
work_directory() { if is_plain "$1" && [[ $1 != *' '* ]]; then mktemp -u "$1/imgbuild-job.XXXXXXXX"; else mktemp -u /tmp/imgbuild-job.XXXXXXXX; fi; }

# tell KEEPERS LETTERS
tell() { { printf %s "$2" >&"$1"; } 2>/dev/null; }

# signalled KEEPERS PID REACH SIGNAL
signalled() {
    job_signals+=" $4"
    if [[ $4 == TERM ]]; then tell "$1" e; elif [[ $4 != INT ]]; then tell "$1" c; fi
    signal_tasks "${@:2}"
}

# run_job NODES HAS-GPU REACH [PARENT]: after plan_job.
# Returns the command's status, unless that is 0 and something is not kept.
run_job() {
    local count=$1 gpu='' orders reports keepers status=1 has_started='' mark word make index name disk
    local -A unfinished
    runtime_find
    on_signals keep_signal
    trap : PIPE
    # In a process group of their own, they get none of the signals that are sent to ours.
    set -m
    coproc start_keepers "${4-}"
    set +m
    keepers=$!
    exec {orders}>&"${COPROC[1]}" {reports}<&"${COPROC[0]}"
    eval "exec ${COPROC[1]}>&-"
    if ! open_job; then
        say "cannot prepare ${job_own:-$job_results}"
        exec {orders}>&-
        close_job
        wait "$keepers" 2>/dev/null
        return 1
    fi
    brief_keepers >&"$orders"
    while ((count)) && read -r mark word make index name disk <&"$reports"; do
        [[ $mark == imgbuild ]] || continue
        count=$((count - 1))
        [[ $word != ready ]] || unfinished[$index]="$disk/tmp_log on $name" gpu=${2:+$make}
    done
    if [[ $pending_signal =~ TERM|INT|HUP|QUIT ]]; then
        status=$((128 + $(kill -l "$pending_signal")))
    elif ((${#unfinished[@]} == $1)) && seed_nodes; then
        # shellcheck disable=SC2064
        trap "tell $orders c" URG
        pending_signal='' has_started=yes
        supervise "$3" "signalled $orders" without "$orders" start_tasks start "$gpu"
        status=$?
    fi
    ignore_signals
    trap '' URG
    close_job
    # A keeper's read that times out at this very moment may lose a letter.
    tell "$orders" fff
    exec {orders}>&-
    while read -r mark word index <&"$reports"; do
        [[ "$mark $word" != 'imgbuild finished' ]] || unset "unfinished[$index]"
    done
    wait "$keepers" 2>/dev/null
    if ((${#unfinished[@]})); then
        printf -v word '%s, ' "${unfinished[@]}"
        say "cannot copy /tmp_log to $job_results; the files are in ${word%, }"
        report_failure "job: cannot copy /tmp_log to $job_results; the files are in ${word%, }"
        ((status)) || status=1
    elif [[ -n $launch_is_job && -n $has_started ]]; then
        announce_results
    fi
    return "$status"
}

# without DESCRIPTOR COMMAND...: the keepers' input must end when we do.
without() { eval "exec $1>&-" && "${@:2}"; }

# The directories that are mounted over the image's start with its files.
seed_nodes() {
    [[ ${#launch_writable[@]} != 0 && -z $launch_kept ]] || return 0
    (start_tasks seed '') </dev/null || { say "cannot copy the image's writable directories" && return 1; }
}

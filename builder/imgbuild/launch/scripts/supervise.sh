# shellcheck shell=bash
# Running a runtime as a child, so that something can be done after it, and so that signals reach the command alone.

# on_signals FUNCTION: calls it with the name of each signal that a user or a scheduler sends to a command.
on_signals() {
    local signal
    # shellcheck disable=SC2064
    for signal in HUP INT QUIT ABRT USR1 USR2 ALRM TERM XCPU; do trap "$1 $signal" "$signal"; done
}

# This lasts for the programs that are started afterwards too.
ignore_signals() { trap '' HUP INT QUIT ABRT USR1 USR2 ALRM TERM XCPU PIPE; }

has_terminal() { (: </dev/tty) 2>/dev/null; }

# in_background COMMAND...: without a terminal it gets its own process group, so that it gets no signal twice.
in_background() {
    has_terminal || set -m
    (trap - INT QUIT && "$@") <&0 &
    set +m
}

# wait_for PID: returns its status, whatever traps run meanwhile.
wait_for() {
    while kill -0 "$1" 2>/dev/null; do wait "$1"; done 2>/dev/null
    wait "$1" 2>/dev/null
}

# descendants PID: prints "PID NAME" for each.
descendants() {
    local file line pid pending=("$1") i
    local -A children names
    for file in /proc/[0-9]*/stat; do
        { read -r line <"$file"; } 2>/dev/null || continue
        pid=${line%% *} names[$pid]=${line#*"("} names[$pid]=${names[$pid]%")"*}
        line=${line##*") "? } children[${line%% *}]+=" $pid"
    done
    for ((i = 0; i < ${#pending[@]}; i++)); do
        for pid in ${children[${pending[i]}]-}; do pending+=("$pid") && echo "$pid ${names[$pid]}"; done
    done
}

# pass_on RUNTIME REACH SIGNAL
pass_on() {
    local pid name pids=() stat
    # A terminal sends these two to the command itself.
    read -ra stat <"/proc/$$/stat"
    [[ ($3 != INT && $3 != QUIT) || ${stat[4]} != "${stat[7]}" ]] || return 0
    [[ $2 != descendants ]] || while read -r pid name; do
        runtime_is_helper "$name" || pids+=("$pid")
    done < <(descendants "$1")
    # Unless it has helpers, the runtime has become the command.
    if ((${#pids[@]} == 0)) || ! runtime_is_helper "$(cat "/proc/$1/comm" 2>/dev/null)"; then pids+=("$1"); fi
    kill "-$3" "${pids[@]}" 2>/dev/null
}

# watch_over: reads a runtime's PID, and kills it with all its processes if the input ends without one more line.
watch_over() {
    local runtime pid pids=()
    ignore_signals
    read -r runtime && ! read -r _ || return 0
    while read -r pid _; do pids+=("$pid"); done < <(descendants "$runtime")
    kill -KILL "$runtime" "${pids[@]}" 2>/dev/null
}

# A runtime that has helpers redefines this, which takes the name of a process.
runtime_is_helper() { false; }

# For a signal that comes before there is a command to pass it to.
pending_signal=''
keep_signal() { pending_signal=$1; }

# supervise REACH HANDLER COMMAND...: runs a runtime, and returns its status. A SIGKILL to us ends it too.
# For each signal, HANDLER gets the arguments of pass_on.
#
# REACH is "descendants" if whoever signals us signals those too. That would end the runtime's FUSE mounts under a
# command that is writing its checkpoint. So the runtime is started in such a way that it is no descendant of ours.
supervise() {
    local reach=$1 handler=$2 runtime child status lifeline reports output
    shift 2
    on_signals keep_signal
    exec {lifeline}> >(set -m && { watch_over <&0 >/dev/null 2>&1 & })
    if [[ $reach == descendants ]]; then
        exec {output}>&1
        exec {reports}< <(run_orphan "$output" "$@" <&0 {lifeline}>&- &)
        exec {output}>&-
        read -r runtime <&"$reports"
        (ignore_signals && read -r status; exit "${status:-137}") <&"$reports" {lifeline}>&- &
        child=$!
        # Slurm suspends a job with these.
        # shellcheck disable=SC2064
        trap "pass_on $runtime $reach STOP" TSTP && trap "pass_on $runtime $reach CONT" CONT
    else
        in_background "$@" {lifeline}>&-
        runtime=$! child=$!
    fi
    echo "$runtime" >&"$lifeline"
    on_signals "$handler $runtime $reach"
    [[ -z $pending_signal ]] || eval "$handler $runtime $reach $pending_signal"
    wait_for "$child"
    status=$?
    on_signals keep_signal
    # A signal may have ended the child before it could ignore it.
    [[ $reach != descendants ]] || ! kill -0 "$runtime" 2>/dev/null || read -r status <&"$reports"
    echo >&"$lifeline"
    exec {lifeline}>&-
    return "$status"
}

# run_orphan DESCRIPTOR COMMAND...: prints the command's PID, and then its status. Its own output goes to DESCRIPTOR.
run_orphan() {
    local output=$1
    shift
    in_background "$@" >&"$output" {output}>&-
    echo "$!"
    wait_for "$!"
    echo "$?"
}

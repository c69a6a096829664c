# shellcheck shell=bash disable=SC2317,SC2329
# `submit --follow`, on the login node: copies a job's logs to the output, and exits as the job does.

declare -A shown logs ended

show_logs() {
    local log size
    for log in "${!logs[@]}"; do
        size=$(wc -c 2>/dev/null <"$log") || continue
        ((size >= ${shown[$log]:-0})) || shown[$log]=0 # A requeued job starts its log again.
        ((size > ${shown[$log]:-0})) || continue
        [[ -z $is_array || $log == "${last_log-}" ]] || echo "==> $log <==" >&2
        { tail -c "+$((${shown[$log]:-0} + 1))" "$log" | head -c "$((size - ${shown[$log]:-0}))"; } >&"${logs[$log]}" || exit
        shown[$log]=$size last_log=$log
    done
}

# Reads one of scontrol's records for each task. Sets `active`, and `status` to that of the first task that fails.
read_states() {
    local line id state reason code output error
    active='' logs=()
    while IFS= read -r line; do
        case $line in
            JobId=*)
                id=${line%% *} output='' error=''
                [[ $line != *" ArrayTaskId="* ]] || is_array=yes
                ;;
            "   JobState="*) read -r state reason _ <<<"${line#*=}" ;;
            "   Requeue="*" ExitCode="*) code=${line#* ExitCode=} ;;
            "   StdErr="*) error=${line#*=} ;;
            "   StdOut="*) output=${line#*=} && take_state ;;
        esac
    done
}

take_state() {
    [[ -z ${ended[$id]-} ]] || return 0
    if [[ $state != PENDING ]]; then
        [[ -z $error ]] || logs[$error]=2
        logs[$output]=1
    elif [[ ${reason#*=} != None && $reason != "${last_reason-}" ]]; then
        echo "The job is waiting: ${reason#*=}" >&2
        last_reason=$reason
    fi
    case $state in
        COMPLETED) ended[$id]=yes ;;
        BOOT_FAIL | CANCELLED | DEADLINE | FAILED | NODE_FAIL | OUT_OF_MEMORY | PREEMPTED | REVOKED | TIMEOUT)
            ended[$id]=yes verdicts+=("Job ${id#*=} has ended: $state")
            [[ $code =~ ^([0-9]+):([0-9]+) ]]
            ((status)) || status=$((BASH_REMATCH[1] ? BASH_REMATCH[1] : BASH_REMATCH[2] ? 128 + BASH_REMATCH[2] % 128 : 1))
            ;;
        *) active=yes ;;
    esac
}

# follow JOB [CLUSTER]
follow() {
    local status=0 active=yes is_array='' verdicts=() facts failures=0 pause=1 tick
    [[ -z $2 ]] || export SLURM_CLUSTERS=$2
    while [[ -n $active ]] && kill -0 "$PPID" 2>/dev/null; do
        # The controller is asked less often as time goes by, down to every ten seconds.
        for ((tick = 0; tick < pause; tick++)); do sleep 0.25 && show_logs; done
        pause=$((SECONDS < 80 ? 1 + SECONDS / 2 : 40))
        if facts=$(scontrol show job "$1" 2>&1); then
            failures=0
            read_states <<<"$facts"
        elif ((++failures == 30)) || [[ $facts == *"Invalid job id"* ]]; then
            echo "error: cannot follow job $1: $facts" >&2 && exit 1
        fi
    done
    show_logs
    ((${#verdicts[@]} == 0)) || printf '%s\n' "${verdicts[@]}" >&2
    exit "$status"
}

# shellcheck shell=bash
# `submit --follow`, on the login node: copies a job's logs to the output, and exits as the job does.
source ../../launch/scripts/numbers.sh

# as_pattern PATH DIRECTORY: a % in the directory is no pattern.
as_pattern() { if [[ $1 == "$2"/* ]]; then echo "${2//%/%%}${1#"$2"}"; else echo "$1"; fi; }

# task_states OUTPUT ERROR <FACTS: prints a line for each task that scontrol describes. The names of the logs are
# filled in here, since scontrol leaves some of their patterns as they are.
task_states() {
    local line id array task state reason code name user node comment directory output error numbers
    while IFS= read -r line; do
        case $line in
            JobId=*)
                id=${line%% *} id=${id#*=} name=${line#* JobName=} array=$id task='' node='' comment=''
                [[ ! $line =~ ^JobId=[0-9]+\ ArrayJobId=([0-9]+)\ ArrayTaskId=([^ ]+) ]] || array=${BASH_REMATCH[1]} task=${BASH_REMATCH[2]}
                ;;
            "   UserId="*) user=${line#*=} user=${user%%(*} ;;
            "   JobState="*) read -r state reason _ <<<"${line#*=}" ;;
            "   Requeue="*" ExitCode="*) code=${line#* ExitCode=} ;;
            "   BatchHost="*) node=${line#*=} ;;
            "   Comment=job: "*) comment=${line#*=} ;;
            "   WorkDir="*) directory=${line#*=} ;;
            "   StdErr="*) error=${2:-${1:-$(as_pattern "${line#*=}" "$directory")}} ;;
            "   StdOut="*)
                numbers=("j=$id" "J=$id" "A=$array" "a=${task:-4294967294}" "x=$name" "u=$user" "N=${node%%.*}" n=0 t=0 s=batch)
                output=${1:-$(as_pattern "${line#*=}" "$directory")}
                output=$(with_numbers "$output" "${numbers[@]}") error=$(with_numbers "$error" "${numbers[@]}")
                printf '%s\037' "$array${task:+_$task}" "$state" "${reason#*=}" "$code" "$comment" "$output" "$error" && echo
                ;;
        esac
    done
}

# show_log FILE SHOWN: copies what follows the first SHOWN bytes to descriptor 3, and prints the new size.
show_log() {
    local size
    size=$(wc -c 2>/dev/null <"$1") || size=0
    ((size >= $2)) || set -- "$1" 0
    ((size == $2)) || { tail -c "+$(($2 + 1))" "$1" | head -c "$((size - $2))"; } >&3 || return
    echo "$size"
}

# follow JOB CLUSTER OUTPUT ERROR SKIPPED-OUTPUT SKIPPED-ERROR: the logs' patterns are empty if only Slurm knows them.
follow() {
    local status=0 active=yes verdicts=() facts failures=0 pause=1 ending=0 running=0 tick log last_log='' last_reason=None
    local id task state reason code comment output error
    local -A shown logs ended
    [[ -z $2 ]] || export SLURM_CLUSTERS=$2
    while :; do
        # The controller is asked less often as time goes by, down to once a minute, and when a log says that a task ends.
        for ((tick = 0; tick < pause; tick++)); do
            ! read -r -t 0 || exit # The input has ended, so nobody is reading. ssh's shared login would keep us.
            if [[ -z $active ]]; then :; elif ((ending)); then sleep 0.02; elif ((SECONDS < 10)); then sleep 0.05; else sleep 0.25; fi
            for log in "${!logs[@]}"; do
                [[ $(wc -c 2>/dev/null <"$log" || echo 0) != "${shown[$log]}" ]] || continue
                [[ $task != *_* || $log == "$last_log" ]] || echo "==> $log <==" >&2
                { shown[$log]=$(show_log "$log" "${shown[$log]}") || exit; } 3>&"${logs[$log]}"
                last_log=$log
                [[ -z $active || $(tail -n 1 "$log") != 'job: the results are in '* ]] || ((running > 1)) || ending=10 pause=0
            done
        done
        [[ -n $active ]] || break
        if ((ending && --ending)); then pause=$((2 ** (9 - ending))); else pause=$((SECONDS < 10 ? 4 + 2 * SECONDS : SECONDS < 240 ? SECONDS : 240)); fi
        if ! facts=$(scontrol show job "$1" 2>&1); then
            ((++failures < 30)) && [[ $facts != *"Invalid job id"* ]] && continue
            echo "error: cannot follow job $1: $facts" >&2 && exit 1
        fi
        failures=0 active='' running=0 logs=()
        while IFS=$'\037' read -r id state reason code comment output error; do
            task=$id
            [[ -z ${ended[$id]-} ]] || continue
            if [[ $state != PENDING ]]; then
                logs[$error]=2 logs[$output]=1
                : "${shown[$output]:=$5}" "${shown[$error]:=$6}"
            elif [[ $reason != None && $reason != "$last_reason" ]]; then
                echo "The job is waiting: $reason" >&2
                last_reason=$reason
            fi
            case $state in
                COMPLETED) ended[$id]=yes ;;
                BOOT_FAIL | CANCELLED | DEADLINE | FAILED | NODE_FAIL | OUT_OF_MEMORY | PREEMPTED | REVOKED | TIMEOUT)
                    ended[$id]=yes verdicts+=("Job $id has ended: $state" ${comment:+"$comment"})
                    [[ $code =~ ^([0-9]+):([0-9]+) ]]
                    ((status)) || status=$((BASH_REMATCH[1] ? BASH_REMATCH[1] : BASH_REMATCH[2] ? 128 + BASH_REMATCH[2] % 128 : 1))
                    ;;
                *) active=yes running=$((running + 1)) ;;
            esac
        done < <(task_states "$3" "$4" <<<"$facts")
        [[ -n $active ]] || pause=1
    done
    ((${#verdicts[@]} == 0)) || printf '%s\n' "${verdicts[@]}" >&2
    exit "$status"
}

# shellcheck shell=bash disable=SC2034
# A job under HTCondor: one task, which starts in the scratch directory that HTCondor has put the image and the data into.
source ../../launch/scripts/launch.sh
source ../../launch/scripts/main.sh

start_tasks() {
    unset "${job_dropped[@]}"
    [[ $1 == seed ]] || write_enter "$2"
    [[ $1 == seed || -z $launch_is_interactive ]] || { await_session "$job_work/session"; exit; }
    in_container "$@"
}

# write_enter GPU: condor_ssh_to_job arrives beside the container. This writes ./enter, which starts it again as the job did.
write_enter() {
    [[ -z $launch_is_interactive ]] || mkfifo "$job_work/session"
    {
        echo '#!/bin/bash'
        export -p
        job_script
        printf 'enter %q "$@"\n' "$1"
    } >"$job_work/enter" && chmod 700 "$job_work/enter" && ln -sf "$job_work/enter" "$_CONDOR_SCRATCH_DIR/enter"
}

# enter GPU COMMAND...
enter() {
    local session
    launch_command=("${@:2}")
    [[ ! -p $job_work/session ]] || { exec {session}>"$job_work/session" && echo >&"$session"; }
    (in_container start "$1")
}

# await_session FIFO: an interactive job lasts as long as a ./enter has this open. It waits ten minutes for the first.
await_session() {
    local session
    exec {session}<>"$1"
    read -r -t 600 -u "$session" || return 0
    exec cat <"$1" {session}>&-
}

# time_limit SECONDS: ends the command, and not the job, since HTCondor sends nothing back from a job that it holds.
time_limit() {
    sleep "$1" && touch "$_CONDOR_SCRATCH_DIR/.imgbuild-timed-out" && kill -TERM "$$" && sleep 30 && kill -XCPU "$$"
}

signal_tasks() {
    if [[ $3 == XCPU && -e $_CONDOR_SCRATCH_DIR/.imgbuild-timed-out ]]; then pass_on "$1" descendants KILL; else pass_on "$@"; fi
}

# htcondor_job CLUSTER NUMBER LOG IS-ARRAY INITIAL-DIRECTORY SECONDS HAS-GPUS INPUT...
htcondor_job() {
    local cluster=$1 number=$2 log=$3 task=${4:+$2} initial=$5 seconds=$6 gpus=$7 scratch=$_CONDOR_SCRATCH_DIR
    local job=$cluster${task:+.$task} input timer='' status
    shift 7
    [[ -z $task ]] || export ARRAY_TASK_ID=$task
    [[ -z $launch_is_file ]] || launch_image=$scratch/${launch_image##*/}
    [[ -z $launch_stage ]] || launch_stage=$scratch/${launch_stage##*/}
    # condor_submit has written the job's log. If this machine has it, it shares the submitter's filesystem.
    if ! { [[ -d $launch_workdir && -w $initial ]] && (cd "$initial" && grep -qs "^000 (0*$cluster\." "$log"); }; then
        # shellcheck disable=SC2329
        announce_results() { say "the results are sent back to ${job_results#"$_CONDOR_SCRATCH_DIR"/}"; }
        initial=$scratch launch_workdir='' launch_project=$scratch/.imgbuild-inputs
        # shellcheck disable=SC2329
        copy_version_format() { echo %s; }
        mkdir "$launch_project" || return
        for input; do mv -- "$scratch/$input" "$launch_project/" || return; done
    fi
    launch_parent=$initial launch_results=${launch_results:+${initial//%/%%}/$launch_results}
    plan_job "job-$cluster.$number" "$(work_directory "$scratch")" "$job" "$cluster" "$task" || return
    if [[ -n $seconds ]]; then
        set -m
        time_limit "$seconds" </dev/null &>/dev/null &
        timer=$!
        set +m
    fi
    run_job 1 "$gpus" task "$scratch"
    status=$?
    [[ -z $timer ]] || { disown "$timer" && kill -- "-$timer"; } 2>/dev/null
    [[ ! -e $scratch/.imgbuild-timed-out ]] || status=124
    return "$status"
}

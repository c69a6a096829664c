# shellcheck shell=bash
# `submit --resume`: a job that has been told to stop is queued again.
source ../../launch/scripts/launch.sh
source ./slurm-record.sh

# Slurm itself queues a job again after a preemption, however often that happens.
may_resume() {
    [[ -n $launch_resume ]] && ((${SLURM_RESTART_COUNT:-0} > launch_resume)) || return 0
    say "the job has been queued again more than $launch_resume times, so it ends here"
    return 1
}

# resume STATUS: returns the job's status, unless the job is queued again.
resume() {
    local verdict attempt=$((${SLURM_RESTART_COUNT:-0} + 1))
    [[ -n $launch_resume && ! -e $launch_record/cancelled ]] || return "$1"
    verdict=$(slurm_verdict)
    [[ $verdict == TIMEOUT || $verdict == PREEMPTED || ($verdict == RUNNING && "$job_signals " == *" $launch_resume_signal "*) ]] ||
        return "$1"
    if ((attempt > launch_resume)); then
        say "the command was told to stop, and the job has been queued again $launch_resume times already"
        return "$(($1 ? $1 : 124))"
    fi
    say "queuing the job again, $attempt of $launch_resume times"
    scontrol requeue "$(this_job)" || say "Slurm has refused that"
    return "$(($1 ? $1 : 124))"
}

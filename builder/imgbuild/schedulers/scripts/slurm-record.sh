# shellcheck shell=bash
# What each task of a submitted job notes about itself, since Slurm soon forgets it. This runs before --setup.
source ../../launch/scripts/launch.sh

# note KEY VALUE...: a later line replaces an earlier one.
note() {
    [[ -z $launch_record ]] || { printf '%s %s\n' "$@" >>"$launch_record/task-${SLURM_ARRAY_TASK_ID:-only}"; } 2>/dev/null
    return 0
}

# Prints the job as scancel takes it. The number of an array's last task would stand for the whole array.
this_job() { if [[ -n ${SLURM_ARRAY_JOB_ID-} ]]; then echo "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"; else echo "$SLURM_JOB_ID"; fi; }

# Prints why Slurm is ending the job, or RUNNING if it is not.
slurm_verdict() {
    local facts
    facts=$(scontrol show job "$(this_job)" 2>/dev/null) || { echo RUNNING && return; }
    facts=${facts#*$'\n'} facts=${facts%%Command=*} # These may hold any text.
    if [[ $facts =~ \ Restarts=([0-9]+) ]] && ((BASH_REMATCH[1] > ${SLURM_RESTART_COUNT:-0})); then
        echo REQUEUED
    elif [[ $facts == *Reason=TimeLimit* ]]; then
        echo TIMEOUT
    elif [[ $facts =~ \ PreemptTime=[0-9] ]]; then
        echo PREEMPTED
    elif [[ $facts == *JobState=RUNNING* ]]; then
        echo RUNNING
    else
        echo CANCELLED
    fi
}

# note_end STATUS: a command that has handled TERM may exit with 0.
note_end() {
    local state=RUNNING
    [[ $1 == 0 && -z $job_signals ]] || state=$(slurm_verdict)
    if [[ $state == RUNNING && $1 == 0 ]]; then state=COMPLETED; elif [[ $state == RUNNING ]]; then state=FAILED; fi
    note ended "$(date +%s)" status "$1" state "$state"
}

if [[ -n $launch_record ]]; then
    note started "$(date +%s)" node "${SLURMD_NODENAME-}" log "$(readlink "/proc/$$/fd/1")" error "$(readlink "/proc/$$/fd/2")"
    trap 'note_end "$?"' EXIT
fi

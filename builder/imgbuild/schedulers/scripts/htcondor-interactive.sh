# shellcheck shell=bash
# On the submitting machine. HTCondor's own interactive jobs would have none of the job's mounts and variables.

# interactive SUBMIT-FILE LOG-DIRECTORY COMMAND: queues a job that only waits, and runs the command in it.
interactive() {
    local job status
    job=$(condor_submit -terse - <<<"$1") || return
    job=${job%% *}
    # shellcheck disable=SC2064
    trap "condor_rm $job >/dev/null; exit 130" INT TERM HUP
    echo "Waiting for job $job to start" >&2
    condor_ssh_to_job -auto-retry -t "$job" "until test -x enter; do sleep 1; done; ./enter $3"
    status=$?
    trap - INT TERM HUP
    # The job ends by itself, and then sends its results back.
    condor_wait "$2/job-${job%.*}.log" "$job" >/dev/null
    return "$status"
}

# shellcheck shell=bash
# On the submitting machine. HTCondor's own interactive jobs would have none of the job's mounts and variables.

# interactive SUBMIT-FILE COMMAND: queues a job that only waits, and runs the command in it.
interactive() {
    local job log errors status
    job=$(condor_submit -terse - <<<"$1") || return
    job=${job%% *}
    # shellcheck disable=SC2064
    trap "condor_rm $job >/dev/null; exit 130" INT TERM HUP
    log=$(condor_q "$job" -af UserLog) errors=$(condor_q "$job" -af Iwd)/$(condor_q "$job" -af Err)
    echo "Waiting for job $job to start" >&2
    condor_ssh_to_job -auto-retry -ssh 'ssh -t' "$job" "until test -x enter; do sleep 1; done; ./enter $2"
    status=$?
    trap - INT TERM HUP
    # The job ends by itself, and then sends its results back.
    ((status != 255)) || { echo "ssh has failed. Job $job ends once it has been without a session for a while" >&2 && return 255; }
    [[ $(condor_q "$job" -af JobStatus) != 2 || ! -f $log ]] || condor_wait "$log" "$job" >/dev/null
    [[ ! -f $errors ]] || cat "$errors" >&2
    return "$status"
}

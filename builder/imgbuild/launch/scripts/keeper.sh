# shellcheck shell=bash
# The keeper: one process on each node, which lasts from before the command until after it. A scheduler that has begun
# to end a job starts nothing new, so whatever saves a node's files must be running already.
source ./launch.sh
source ./gpu.sh
source ./node.sh
source ./supervise.sh

# keep_node PARENT INDEX NAME COPIES PATIENCE: prepares the node, and then obeys the letters on its input:
#
#   c   copy /tmp_log to the results
#   e   the job is ending: go on doing that, since a SIGKILL may come at any time. SIGTERM means the same
#   f   the command has ended: finish
#
# If the input ends first, the command may still be running. Its files are then copied for PATIENCE more seconds.
# Prints "imgbuild ready GPU INDEX NAME DIRECTORY" or "imgbuild failed", and in the end "imgbuild finished INDEX".
keep_node() {
    local index=$2 name=$3 patience=$5 order='' is_ending='' deadline=''
    ignore_signals
    trap 'is_ending=yes' TERM
    if ! { claim_node "$1" && prepare_node "$index" "$4" && prepare_tasks; } </dev/null >&2; then
        ignore_signals
        say "cannot prepare $name for the job, in $1"
        [[ ! -O $job_work ]] || { remove_tree "$job_work/disk/tmp_log" && clean_node "$(readlink "$job_work/disk")"; }
        rmdir "$job_work" 2>/dev/null
        echo imgbuild failed
        return 0
    fi
    echo "imgbuild ready $(gpu_make) $index $name $(readlink "$job_work/disk")"
    until [[ $order == f ]]; do
        order=''
        if [[ -n $deadline ]]; then
            ((SECONDS < deadline)) && sleep 1 || return 0
        elif read -r -t 1 -n 1 order; (($? == 1)); then
            deadline=$((SECONDS + patience)) is_ending=yes
        fi
        [[ $order != e ]] || is_ending=yes
        # Files may be changing, so only the last copy's errors count.
        if [[ $order == c || ($order != f && -n $is_ending) ]]; then
            (ignore_signals && collect_node "$index" "$name") </dev/null >&2 2>/dev/null
        fi
    done
    ignore_signals
    ! finish_node "$index" "$name" </dev/null >&2 || echo "imgbuild finished $index"
}

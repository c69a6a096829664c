# shellcheck shell=bash
# What `submit` asks of Slurm, on the login node.

cluster_name() {
    local config
    command -v sbatch >/dev/null || { echo "sbatch: command not found" >&2 && return 1; }
    config=$(scontrol show config) && sed -n 's/^ClusterName *= //p' <<<"$config"
}

# Prints the numbers of the user's jobs that have not ended.
queued_jobs() { squeue --all --noheader --format=%F --user="$UID"; }

# queue_job SCRIPT OPTION...: prints the job's number, and its cluster if that is another.
queue_job() {
    local said
    said=$(printf '%s\n' "$1" | sbatch --parsable "${@:2}") || return
    [[ ${said##*$'\n'} =~ ^([0-9]+)(\;(.*))?$ ]] || { echo "$said" >&2 && return 1; }
    echo "${BASH_REMATCH[1]} ${BASH_REMATCH[3]}"
}

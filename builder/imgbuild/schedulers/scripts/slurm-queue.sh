# shellcheck shell=bash
# What `submit` asks of Slurm, on the login node.

# slurm_settings: prints the cluster's name, and the highest number of tasks in an array.
slurm_settings() {
    local config limit
    command -v sbatch >/dev/null || { echo "sbatch: command not found" >&2 && return 1; }
    config=$(scontrol show config) || return
    [[ $config =~ MaxArraySize\ *=\ ([0-9]+) ]] && limit=${BASH_REMATCH[1]}
    [[ ! $config =~ max_array_tasks=([0-9]+) ]] || ((BASH_REMATCH[1] > limit)) || limit=${BASH_REMATCH[1]}
    [[ $config =~ ClusterName\ *=\ ([^[:space:]]+) ]] && echo "${BASH_REMATCH[1]} ${limit:-0}"
}

cluster_name() { local settings && settings=$(slurm_settings) && echo "${settings% *}"; }

# task_table CLUSTER: prints JOB TASK STATE REASON for each of the user's tasks. CLUSTER is empty for this one.
task_table() { squeue ${1:+"--clusters=$1"} --all --noheader --array --states=all --user="$UID" --format='%F %K %T %r'; }

# accounted_tasks CLUSTER JOBS: prints JOB|STATE for each.
accounted_tasks() { sacct ${1:+"--clusters=$1"} --allocations --noheader --parsable2 --format=JobID,State --jobs="$2"; }

# cancel_job CLUSTER JOB
cancel_job() { scancel ${1:+"--clusters=$1"} "$2"; }

# Prints the numbers of the user's jobs that have not ended.
queued_jobs() { squeue --all --noheader --format=%F --user="$UID"; }

# queue_job SCRIPT OPTION...: prints the job's number, and its cluster if that is another.
queue_job() {
    local said
    said=$(printf '%s\n' "$1" | sbatch --parsable "${@:2}") || return
    [[ ${said##*$'\n'} =~ ^([0-9]+)(\;(.*))?$ ]] || { echo "$said" >&2 && return 1; }
    echo "${BASH_REMATCH[1]} ${BASH_REMATCH[3]}"
}

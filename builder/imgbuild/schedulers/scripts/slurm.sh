# shellcheck shell=bash disable=SC2034
# A job under Slurm. This runs as the batch script or under salloc, and starts a step of keepers and a step of tasks.
source ../../launch/scripts/launch.sh
source ../../launch/scripts/main.sh
source ./slurm-site.sh
source ./slurm-record.sh
source ./slurm-resume.sh
source ./slurm-enter.sh
source ./array.sh

# once_on_each_node COMMAND...: adds srun's options for that to the command.
once_on_each_node() {
    # srun would refuse the count beside these, or look for GPUs.
    unset SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_TRES "${!SLURM_GPUS@}" SLURM_GPU_BIND SLURM_TRES_PER_TASK SLURM_TRES_BIND
    unset SLURM_CPUS_PER_GPU "${!SLURM_MEM_PER_@}" SLURM_LABELIO SLURM_STDINMODE SLURM_STDOUTMODE
    # Before Slurm 22.05, steps that overlap share only CPUs. With --mem=0, this one takes no memory from the tasks.
    "$@" --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --mpi=none --gres=none \
        --mem=0 --quiet
}

start_keepers() {
    ignore_signals
    once_on_each_node keepers_step
}

# The script travels on the standard input, which `ps` does not show. srun passes that on slowly, so it is compressed.
keepers_step() {
    # shellcheck disable=SC2016
    exec srun "$@" --overlap --export=ALL --job-name=keeper --kill-on-bad-exit=0 --wait=0 \
        bash -c 'trap "" USR1 USR2 TERM; read -r size || exit 0; eval "$(head -c "$size" | base64 -d | gzip -dc)" && keep_slurm_node'
}

brief_keepers() { local script && script=$(job_script | gzip -1 | base64) && wc -c <<<"$script" && printf '%s\n' "$script"; }

keep_slurm_node() {
    local parent=${SLURM_TMPDIR:-${TMPDIR:-/tmp}}
    [[ -d $parent && -w $parent ]] || parent=/tmp
    keep_node "$parent" "$SLURM_NODEID" "$SLURMD_NODENAME" copies 120
}

prepare_tasks() { { job_script && echo '"$@"'; } >"$job_work/task" && echo yes >"$job_work/ready"; }

# run_task seed|start GPU: what Slurm starts as a task, unless a plugin starts the container.
run_task() {
    [[ $job_reach != cgroup ]] || in_container "$@"
    supervise "$job_reach" pass_to_command in_container "$@"
}

# With --resume, the TERM of a preemption is the command's signal to stop.
pass_to_command() { if [[ $3 == TERM ]]; then pass_on "$1" "$2" "${launch_resume_signal:-TERM}"; else pass_on "$@"; fi; }

start_tasks() {
    local options=(${job_mpi:+"--mpi=$job_mpi"} ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})
    if [[ $1 == seed ]]; then
        once_on_each_node tasks_step "$@"
    elif [[ -n $launch_is_interactive ]]; then
        tasks_step "$@" "${options[@]}" --pty
    elif ((${SLURM_NTASKS:-2} == 1)); then
        ignore_signals
        tasks_step "$@" "${options[@]}"
    else
        ignore_signals
        with_first_status tasks_step "$@" "${options[@]}" --kill-on-bad-exit=1
    fi
}

# tasks_step seed|start GPU OPTION...: becomes srun.
tasks_step() {
    local options=(--overlap --export=ALL "${@:3}") name
    # A plugin may need the host's certificates to pull the image. start.sh unsets what the image lacks.
    for name in "${job_dropped[@]}"; do [[ $name == SSL_CERT_* && -z $launch_is_file ]] || unset "$name"; done
    unset -f module ml _module_raw
    # Open MPI dies without a word if it cannot make the directory that Slurm names, and containers have only /tmp.
    export SLURM_PMIX_TMPDIR=/tmp
    if [[ -n $launch_is_plugin ]]; then
        # Slurm looks for TMPDIR inside the container.
        export TMPDIR=/tmp
        in_container "$1" "$2" "${options[@]}"
    fi
    exec srun "${options[@]}" bash "$job_work/task" run_task "$1" "$2"
}

# with_first_status COMMAND...: returns the status of the task that has failed first, which only srun's messages tell.
# srun itself returns the highest, which is that of a task that it has then killed.
with_first_status() {
    local said output report ends='Exited with exit code [0-9]+|Illegal instruction|Aborted|Bus error|Floating|Killed|Out Of Memory|Segmentation'
    exec {output}>&1
    said=$(
        exec {report}>&1
        { ("$@") 2>&1 >&"$output"; echo "srun has $?" >&"$report"; } |
            tee >(LC_ALL=C grep -aoE "srun: error: [^ ]+: tasks? [0-9,-]+: ($ends)" >&"$report") >&2
    )
    [[ $said =~ 'srun has '([0-9]+) ]] || return
    ((BASH_REMATCH[1])) || return 0
    local status=${BASH_REMATCH[1]}
    [[ $said =~ $ends ]] || return "$status"
    case ${BASH_REMATCH[0]} in
        Exited*) return "${BASH_REMATCH[0]##* }" ;;
        Illegal*) return 132 ;;
        Aborted) return 134 ;;
        Bus*) return 135 ;;
        Floating) return 136 ;;
        Segmentation) return 139 ;;
        *) return 137 ;;
    esac
}

# If the job is being ended, the tasks have the signal already. Otherwise it was sent to the batch script alone.
signal_tasks() {
    [[ $(squeue --noheader --jobs="$(this_job)" --format=%T) != RUNNING ]] || scancel --signal="$3" "$(this_job)"
} 2>/dev/null

report_failure() { scontrol update "JobId=$(this_job)" "Comment=$1" 2>/dev/null; }

# The allocation decides, since sbatch's command line can override this script's requests.
has_gpus() {
    [[ -n ${SLURM_JOB_GPUS-} || ${SLURM_GPUS_ON_NODE:-0} != 0 ]] ||
        [[ -z ${SLURMD_NODENAME-} && $(scontrol show job "$SLURM_JOB_ID") == *gres[/:]gpu* ]]
}

slurm_job() {
    local gpus='' pin='' status
    : "${SLURM_JOB_ID:?submit this script with sbatch}"
    may_resume || return
    ! has_gpus || gpus=yes
    ((${SLURM_NTASKS:-2} == 1)) || job_first_node=$(first_node "$SLURM_JOB_NODELIST")
    ((SLURM_JOB_NUM_NODES == 1)) || job_has_peers=yes
    [[ -n $launch_is_plugin && -z $launch_resume ]] || job_reach=$(signal_reach)
    if [[ -n ${SLURM_ARRAY_JOB_ID-} && -z $launch_immutable ]]; then
        launch_image=$(array_image "$launch_image" "$launch_is_file" "$launch_by_digest") ||
            { say "cannot give all tasks of the array one image" && return 1; }
        [[ -z $launch_is_file ]] || pin=${launch_image%/*}
    fi
    launch_token=${SLURM_CLUSTER_NAME:+$SLURM_CLUSTER_NAME.}$launch_token
    plan_job "job-$(this_job)" "$(mktemp -u /tmp/imgbuild-job.XXXXXXXX)" \
        "$SLURM_JOB_ID" "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}" "${SLURM_ARRAY_TASK_ID-}" &&
        note id "$SLURM_JOB_ID" work "$job_work" results "$job_results" own "$job_own" &&
        run_job "$SLURM_JOB_NUM_NODES" "$gpus" task
    status=$?
    [[ -z $pin ]] || unpin_image "$pin"
    resume "$status"
}

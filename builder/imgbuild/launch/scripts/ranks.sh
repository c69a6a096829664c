# shellcheck shell=sh
# Part of start.sh: what a task needs to find the others.

[ -z "${SLURM_ARRAY_TASK_ID-}" ] || export ARRAY_TASK_ID="$SLURM_ARRAY_TASK_ID"
if [ "${SLURM_STEP_NUM_TASKS:-1}" -gt 1 ]; then
    # Programs take LOCAL_RANK for the number of their GPU, and under --gpus-per-task each task sees only its own.
    imgbuild_value=${CUDA_VISIBLE_DEVICES:-${ROCR_VISIBLE_DEVICES-}} imgbuild_gpus=0
    while [ -n "$imgbuild_value" ]; do
        imgbuild_gpus=$((imgbuild_gpus + 1))
        case $imgbuild_value in *,*) imgbuild_value=${imgbuild_value#*,} ;; *) imgbuild_value='' ;; esac
    done
    [ "$imgbuild_gpus" -gt 0 ] || imgbuild_gpus=$SLURM_STEP_NUM_TASKS
    export LOCAL_RANK="${LOCAL_RANK:-$((SLURM_LOCALID % imgbuild_gpus))}"
    export RANK="${RANK:-$SLURM_PROCID}" WORLD_SIZE="${WORLD_SIZE:-$SLURM_STEP_NUM_TASKS}"
    # The port is below those that the kernel hands out, and differs between the jobs on a node.
    export MASTER_ADDR="${MASTER_ADDR:-${imgbuild_first_node-}}"
    export MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
fi

# enroot's PMI hook gives one task's rank to all tasks of its node.
[ -z "${PMI_RANK-}" ] || [ -z "${imgbuild_is_job-}" ] || export PMI_RANK="${SLURM_PROCID:-$PMI_RANK}"
if [ -n "${PMIX_RANK-}" ]; then
    # The PMIx server keeps its shared memory and its munge socket where a container cannot see them.
    export PMIX_MCA_gds=hash
    case ,${PMIX_SECURITY_MODE-}, in
        *,native,*) export PMIX_MCA_psec=native ;;
        *,none,*) export PMIX_MCA_psec=none ;;
    esac
fi

# An Apptainer that is not setuid gives each task a user namespace, from which it may not read another's memory.
if [ "${SLURM_STEP_NUM_TASKS:-1}" -gt 1 ] && [ -n "${SINGULARITY_CONTAINER-}" ] &&
    read -r _ _ imgbuild_value </proc/self/uid_map && [ "$imgbuild_value" != 4294967295 ]; then
    export MPIR_CVAR_CH4_CMA_ENABLE=0 MV2_SMP_USE_CMA=0 I_MPI_SHM_CMA=0 FI_SHM_DISABLE_CMA=1 UCX_POSIX_USE_PROC_LINK=n
    export OMPI_MCA_btl_vader_single_copy_mechanism=none PSM2_KASSIST_MODE=none PSM3_KASSIST_MODE=none
fi

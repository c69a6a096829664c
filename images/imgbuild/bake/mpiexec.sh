# shellcheck shell=sh
# In a Slurm job, an MPI's own mpiexec starts its ranks with srun. Without one, it must start them itself.
imgbuild_job=${SLURM_JOB_ID-}${SLURM_JOBID-}
# While Apptainer runs an image's scripts, it keeps the host's variables in this one.
case ${__exported_env__-} in *SLURM_JOB_ID=*) imgbuild_job=yes ;; esac
if [ -n "$imgbuild_job" ] && ! command -v srun >/dev/null 2>&1; then
    # Slurm 23.11 and later set some of these to "slurm".
    if [ "${HYDRA_LAUNCHER:-${HYDRA_BOOTSTRAP:-slurm}}" = slurm ]; then export HYDRA_LAUNCHER=fork; fi
    if [ "${HYDRA_BOOTSTRAP-}" = slurm ]; then unset HYDRA_BOOTSTRAP HYDRA_LAUNCHER_EXTRA_ARGS; fi
    if [ "${I_MPI_HYDRA_BOOTSTRAP:-slurm}" = slurm ]; then
        export I_MPI_HYDRA_BOOTSTRAP=fork
        unset I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS
    fi
    # Open MPI would also take the job's tasks for its slots, and its other nodes for places that it can reach.
    export OMPI_MCA_ras="${OMPI_MCA_ras:-^slurm}" PRTE_MCA_ras="${PRTE_MCA_ras:-^slurm}"
    export OMPI_MCA_plm="${OMPI_MCA_plm:-^slurm}" PRTE_MCA_plm="${PRTE_MCA_plm:-^slurm}"
fi
unset imgbuild_job

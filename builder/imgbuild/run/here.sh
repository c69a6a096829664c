# shellcheck shell=bash disable=SC2034
# `imgbuild run`: a job of one task on this machine, which may itself be a task of somebody's srun.
source ../launch/scripts/main.sh
source ../schedulers/scripts/slurm-site.sh

# run_here SCRATCH HAS-GPU
run_here() {
    local reach=task
    if [[ -n ${SLURM_STEP_ID-} ]]; then
        [[ $(signal_reach) != descendants ]] || reach=descendants
        ((${SLURM_STEP_NUM_TASKS:-1} == 1)) || job_first_node=$(first_node "$SLURM_STEP_NODELIST")
    fi 2>/dev/null
    plan_job "job-$$" "$(work_directory "$1")" "$$" "$$" '' && run_job 1 "$2" "$reach" "$1"
}

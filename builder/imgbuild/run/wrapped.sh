# shellcheck shell=sh
# DIRECTORY MPI COMMAND...: runs in the container, before the program of a module's wrapper.
cd "$1" || exit
imgbuild_mpi=$2 imgbuild_is_job=${SLURM_STEP_ID-}
shift 2
. ../environment/scripts/mpiexec.sh
. ../launch/scripts/ranks.sh
. ../launch/scripts/loader.sh

if [ "${SLURM_STEP_NUM_TASKS:-1}" -gt 1 ]; then
    case $imgbuild_mpi:${PMI_FD-}:${PMIX_RANK-} in pmi2::* | pmix:*:)
        case $(imgbuild_loads "$(command -v "$1")") in *libmpi*)
            echo "$0: each task would run alone, as rank 0 of 1. Give srun --mpi=$imgbuild_mpi" >&2
            exit 1
            ;;
        esac
        ;;
    esac
fi
exec "$@"

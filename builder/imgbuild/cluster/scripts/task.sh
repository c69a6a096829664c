# shellcheck shell=sh
# Runs in the container, before the command of each task.

if [ "${SLURM_PROCID:-0}" = 0 ]; then
    imgbuild_id=${IMGBUILD_JOB_IMAGE-}
    if [ -r /.singularity.d/labels.json ]; then
        while IFS=\" read -r _ imgbuild_name _ imgbuild_value _; do
            [ "$imgbuild_name" != imgbuild.source.digest ] || imgbuild_id=$imgbuild_value
        done </.singularity.d/labels.json
    fi
    echo "job: the image ID is $imgbuild_id" >&2
fi

[ -z "${SLURM_ARRAY_TASK_ID-}" ] || export ARRAY_TASK_ID="$SLURM_ARRAY_TASK_ID"
if [ "${SLURM_STEP_NUM_TASKS:-1}" -gt 1 ]; then
    export RANK="${RANK:-$SLURM_PROCID}" LOCAL_RANK="${LOCAL_RANK:-$SLURM_LOCALID}"
    export WORLD_SIZE="${WORLD_SIZE:-$SLURM_STEP_NUM_TASKS}"
    # The port is below those that the kernel hands out, and differs between the jobs on a node.
    export MASTER_ADDR="${MASTER_ADDR:-$IMGBUILD_JOB_FIRST_NODE}"
    export MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
fi

# enroot's PMI hook gives one task's rank to all tasks of its node.
[ -z "${PMI_RANK-}" ] || export PMI_RANK="$SLURM_PROCID"
if [ -n "${PMIX_RANK-}" ]; then
    # The PMIx server keeps its shared memory and its munge socket where a container cannot see them.
    export PMIX_MCA_gds=hash
    case ,${PMIX_SECURITY_MODE-}, in
        *,native,*) export PMIX_MCA_psec=native ;;
        *,none,*) export PMIX_MCA_psec=none ;;
    esac
fi

if [ -n "${IMGBUILD_JOB_CACHES-}" ]; then
    export CUDA_CACHE_PATH=/job_caches/cuda WARP_CACHE_PATH=/job_caches/warp
    export __GL_SHADER_DISK_CACHE_PATH=/job_caches/nvidia-gl MESA_SHADER_CACHE_DIR=/job_caches/mesa
fi

# Under pyxis the image's scripts have run with the real HOME. What they have derived from it moves along.
if [ -n "${IMGBUILD_JOB_HOME-}" ]; then
    # shellcheck disable=SC2317,SC2329
    imgbuild_value() {
        [ "$1" != home ] || eval "[ \"\${$2-}\" != \"\${HOME%/}\$3\" ] || export $2=\"\$IMGBUILD_JOB_HOME\$3\""
    }
    # shellcheck source=/dev/null
    [ ! -r /.imgbuild/values.sh ] || . /.imgbuild/values.sh
    export HOME="$IMGBUILD_JOB_HOME"
fi

[ -e "${SSL_CERT_FILE-/}" ] || unset SSL_CERT_FILE
[ -e "${SSL_CERT_DIR-/}" ] || unset SSL_CERT_DIR

# These came under other names, since the image's values would have replaced them.
for imgbuild_name in ${IMGBUILD_JOB_INHERITED-}; do
    eval "export $imgbuild_name=\"\$IMGBUILD_VALUE_$imgbuild_name\"; unset IMGBUILD_VALUE_$imgbuild_name"
done
exec "$@"

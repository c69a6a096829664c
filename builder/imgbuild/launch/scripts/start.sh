# shellcheck shell=sh
# Runs in the container, before the command of each task, on every runtime. With no command, it starts a shell.

imgbuild_home='' imgbuild_workdir='' imgbuild_caches='' imgbuild_first_node=''
imgbuild_shield='' imgbuild_is_job='' imgbuild_home_is_own='' imgbuild_image='' imgbuild_required_id=''
imgbuild_host_mpi='' imgbuild_has_peers=''
# shellcheck source=/dev/null
. /.imgbuild-start/settings

# The runtime has not run the image's start-up scripts, one of which makes the directories for its caches.
if [ -n "${IMGBUILD_START_UP-}" ]; then
    unset IMGBUILD_START_UP
    export HOME="$imgbuild_home"
    # shellcheck source=/dev/null
    [ ! -r /etc/profile.d/00-imgbuild.sh ] || . /etc/profile.d/00-imgbuild.sh
fi

if [ -n "$imgbuild_is_job" ] && [ "${SLURM_PROCID:-0}" = 0 ]; then
    if [ -r /.singularity.d/labels.json ]; then
        while IFS=\" read -r _ imgbuild_name _ imgbuild_value _; do
            [ "$imgbuild_name" != imgbuild.source.digest ] || imgbuild_image=$imgbuild_value
        done </.singularity.d/labels.json
    fi
    if [ "${imgbuild_required_id:-$imgbuild_image}" != "$imgbuild_image" ]; then
        echo "job: the image has been rebuilt since this array was written; it was $imgbuild_required_id" >&2
        exit 1
    fi
    echo "job: the image ID is $imgbuild_image" >&2
fi

if [ -n "$imgbuild_host_mpi" ]; then
    unset OPAL_PREFIX PMIX_INSTALL_PREFIX I_MPI_ROOT FI_PROVIDER_PATH
    # shellcheck source=/dev/null
    . /job_mpi/values
fi
. ../../environment/scripts/mpiexec.sh
. ./ranks.sh
. ./repairs.sh

if [ -n "$imgbuild_caches" ]; then
    export CUDA_CACHE_PATH=/job_caches/cuda WARP_CACHE_PATH=/job_caches/warp
    export __GL_SHADER_DISK_CACHE_PATH=/job_caches/nvidia-gl MESA_SHADER_CACHE_DIR=/job_caches/mesa
fi

# Some runtimes have run the image's scripts with another HOME. What those have derived from it moves along.
# shellcheck disable=SC2317,SC2329
imgbuild_value() {
    [ "$1" != home ] || eval "[ \"\${$2-}\" != \"\${HOME%/}\$3\" ] || export $2=\"\$imgbuild_home\$3\""
}
# shellcheck source=/dev/null
[ ! -r /.imgbuild/values.sh ] || . /.imgbuild/values.sh
export HOME="$imgbuild_home" TMPDIR=/tmp
# Otherwise a log shows Python's output in bursts, and a kill loses the last of it.
export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-1}"

# The runtime itself may have needed the host's values of these.
for imgbuild_name in SSL_CERT_FILE SSL_CERT_DIR XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME XDG_RUNTIME_DIR; do
    eval "imgbuild_value=\${$imgbuild_name-/}"
    case $imgbuild_value in "$HOME"/*) ;; *) [ -e "$imgbuild_value" ] || unset "$imgbuild_name" ;; esac
done

cd "$imgbuild_workdir" || exit
[ "$#" -gt 0 ] || set -- "$(command -v bash || echo /bin/sh)"
imgbuild_value=${LD_LIBRARY_PATH-}
# shellcheck source=/dev/null
. /.imgbuild-start/values
# Apptainer has the GPU's driver there, which the user's own LD_LIBRARY_PATH must not hide.
case :${LD_LIBRARY_PATH-}:=:$imgbuild_value: in *:/.singularity.d/libs:*=*) ;; *=*:/.singularity.d/libs:*)
    export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs"
    ;;
esac
. ./glvnd.sh
. ./loader.sh
. ./confirm-mpi.sh
. ./network.sh
[ -z "$imgbuild_host_mpi" ] || imgbuild_use_host_mpi "$@"
if [ -n "$imgbuild_has_peers" ]; then imgbuild_value=$(imgbuild_check_network) || exit && eval "$imgbuild_value"; fi
# For `jobs shell`.
if [ -d /.imgbuild-running ] && [ "${SLURM_LOCALID:-0}" = 0 ]; then
    (unset PMI_FD PMI_RANK PMI_SIZE PMIX_RANK PMIX_NAMESPACE && export PWD && export -p) >/.imgbuild-running/variables &&
        echo "$$" >/.imgbuild-running/pid
fi
. ./shield.sh
[ -z "$imgbuild_shield" ] || imgbuild_shielded "$@"
exec "$@"

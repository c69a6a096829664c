# shellcheck shell=bash disable=SC2154,SC2034
# The runtime: Apptainer, or SingularityCE.

find_apptainer() { apptainer=$(command -v apptainer || command -v singularity); }
find_apptainer || { module load apptainer || module load singularity; } 2>/dev/null
find_apptainer || { echo "job: neither apptainer nor singularity is on PATH" >&2 && exit 127; }

export apptainer
if [[ ! -w /dev/fuse && -z ${APPTAINER_UNSQUASH-} && $("$apptainer" buildcfg) == *APPTAINER_SUID_INSTALL=0* ]]; then
    echo "job: you may not use /dev/fuse here, so every task unpacks the image, which is slower than mounting it" >&2
    export APPTAINER_UNSQUASH=1
fi

# Runs on every node.
fetch_image() {
    local options=()
    case $image in docker://127.* | docker://localhost:*) options=(--no-https) ;; esac
    APPTAINER_CACHEDIR=$work/cache SINGULARITY_CACHEDIR=$work/cache \
        "$apptainer" --quiet pull "${options[@]}" "$work/image" "$image"
}

# Sets `launch`, the words between srun and the command.
prepare_launch() {
    local mount
    launch=("$apptainer" exec --home "$work/links/home:$home_inside" --pwd "$directory_inside")
    case $gpu in
        nvidia) launch+=(--nv) ;;
        amd) launch+=(--rocm) ;;
    esac
    for mount in "${mounts[@]}" "$work/glvnd:/job_glvnd"; do launch+=(--bind "$mount"); done
    launch+=("$work/image")
}

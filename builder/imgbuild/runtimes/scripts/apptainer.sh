# shellcheck shell=bash
# Apptainer, or SingularityCE. For `imgbuild run`, launch_runtime has the first words of its command line.
source ../../launch/scripts/launch.sh
source ../../launch/scripts/container.sh
source ../../launch/scripts/supervise.sh

find_apptainer() { command -v apptainer || command -v singularity; }

has_apptainer() { find_apptainer || { { module load apptainer || module load singularity; } && find_apptainer; }; } &>/dev/null

runtime_find() { has_apptainer; }

runtime_is_helper() { [[ $1 =~ ^(starter|apptainer$|singularity$|squashfuse|fuse-overlayfs|fuse2fs|gocryptfs|appinit|sinit) ]]; }

runtime_prepare() {
    local work=$1 program reason='' options=()
    ((${#launch_runtime[@]} == 0)) || return 0
    program=$(find_apptainer) || { say "neither apptainer nor singularity is on PATH" && return 1; }
    if [[ $job_reach == cgroup ]]; then
        reason="this site signals every process of a job, which would end a mount"
    elif [[ ! -w /dev/fuse && $("$program" buildcfg) == *_SUID_INSTALL=0* && $program != *singularity ]]; then
        reason="you may not use /dev/fuse here"
    fi
    if [[ -n $reason && -z ${APPTAINER_UNSQUASH-} ]]; then
        say "$reason, so every task unpacks the image, which is slower than mounting it"
        touch "$work/unsquash"
    fi
    [[ -z $launch_is_file ]] || return 0
    case $launch_image in docker://127.[0-9]* | docker://localhost:* | 'docker://[::1]'*) options=(--no-https) ;; esac
    APPTAINER_CACHEDIR=$work/disk/cache SINGULARITY_CACHEDIR=$work/disk/cache \
        "$program" --quiet pull "${options[@]}" "$work/disk/image" "$launch_image"
}

runtime_exec() {
    local work=$1 image=$2 gpu=$3 home=$4 mounts=,$5, words=("${launch_runtime[@]}") source
    shift 5
    ((${#words[@]})) || words=("$(find_apptainer)" exec)
    [[ -n $launch_is_file ]] || image=$work/disk/image
    [[ ! -e $work/unsquash ]] || export APPTAINER_UNSQUASH=1 SINGULARITY_UNSQUASH=1
    case $gpu in
        nvidia) words+=(--nv) ;;
        amd) words+=(--rocm) ;;
    esac
    source=${mounts%%":$home:"*} mounts=${mounts#,}
    # --home is what sets HOME for the image's scripts, and in /etc/passwd.
    exec "${words[@]}" --home "${source##*,}:$home" --no-mount cwd --pwd / --bind "${mounts%,}" "$image" "$@"
}

# shellcheck shell=bash
# Apptainer, or SingularityCE. For `imgbuild run`, launch_runtime has the first words of its command line.
source ../../launch/scripts/launch.sh
source ../../launch/scripts/container.sh
source ../../launch/scripts/supervise.sh
source ../../launch/scripts/trees.sh

find_apptainer() { command -v apptainer || command -v singularity; }

has_apptainer() { find_apptainer || { { module load apptainer || module load singularity; } && find_apptainer; }; } &>/dev/null

runtime_find() { has_apptainer; }

runtime_is_helper() { [[ $1 =~ ^(starter|apptainer$|singularity$|squashfuse|fuse-overlayfs|fuse2fs|gocryptfs|appinit|sinit) ]]; }

# Prints why images cannot be mounted here, if that is so.
why_unmounted() {
    local program
    program=$(find_apptainer)
    if [[ -n ${APPTAINER_UNSQUASH-} ]]; then
        echo "APPTAINER_UNSQUASH is set"
    elif [[ $job_reach == cgroup ]]; then
        echo "this site signals every process of a job, which would end a mount"
    elif [[ ! -w /dev/fuse && $("$program" buildcfg) == *_SUID_INSTALL=0* && $program != *singularity ]]; then
        echo "you may not use /dev/fuse here"
    fi
}

# overlay_works TOP ID REMOVED WORD...: whether the command line that ends with these words shows the image of that ID.
overlay_works() {
    local said
    # shellcheck disable=SC2016
    said=$("$(find_apptainer)" exec --cleanenv --overlay "$1:ro" "${@:4}" /bin/sh -c '[ ! -e "$1" ] || exit 1
        while read -r line; do case $line in *"$0"*) exit 0 ;; esac; done </.singularity.d/labels.json; exit 1' "$2" "$3" 2>&1 </dev/null) &&
        [[ $said != *"temporary sandbox"* ]]
}

# apptainer_takes_top LOWER TOP ID REMOVED: on the login node, which stands for the others.
apptainer_takes_top() {
    has_apptainer || return
    if [[ -n $(why_unmounted) ]]; then find_unsquashfs >/dev/null; else overlay_works "${@:2}" "$1"; fi
}

runtime_image() {
    local work=$1 disk tried
    { ((${#launch_runtime[@]} == 0)) && find_apptainer >/dev/null; } || { place_image "$@"; return; }
    disk=$(readlink "$work/disk")
    if [[ -z $(why_unmounted) ]]; then
        place_image "$@" || return
        tried=${disk%/*}/imgbuild-images-$UID/.overlay-${launch_removed:+deleting-}$(image_version "$(find_apptainer)" '')
        [[ -n $launch_top && ! -O $tried ]] || return 0
        overlay_works "$work/top" "$launch_top_id" "${launch_removed-}" "$work/image" && { { : >"$tried"; } 2>/dev/null || :; } && return
        say "Apptainer allows no overlay on $HOSTNAME"
        rm "$work/image" "$work/top"
    fi
    if make_tree "$work" "$disk" ${2:+"${disk%/*}"}; then ln -s root "$work/image"; else [[ -z $launch_top ]] && place_image "$@"; fi
}

runtime_prepare() {
    local work=$1 program reason options=()
    ((${#launch_runtime[@]} == 0)) || return 0
    program=$(find_apptainer) || { say "neither apptainer nor singularity is on PATH" && return 1; }
    if [[ ! -d $work/image ]] && reason=$(why_unmounted) && [[ -n $reason ]]; then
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
    [[ ! -L $work/top ]] || words+=(--overlay "$work/top:ro")
    # A tree's files are other jobs' too.
    [[ ! -L $work/root ]] || unset APPTAINER_WRITABLE SINGULARITY_WRITABLE
    case $gpu in
        nvidia) words+=(--nv) ;;
        amd) words+=(--rocm) ;;
    esac
    source=${mounts%%":$home:"*} mounts=${mounts#,}
    # --home is what sets HOME for the image's scripts, and in /etc/passwd.
    exec "${words[@]}" --home "${source##*,}:$home" --no-mount cwd --pwd / --bind "${mounts%,}" "$image" "$@"
}

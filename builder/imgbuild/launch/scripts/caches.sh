# shellcheck shell=bash
# What outlasts a job only to make the next one quicker: the node's copy of the image, and --keep-caches.
source ./launch.sh

version_of() { stat -L -c %i-%s-%.9Y "$1"; }

# Whether a copy on this filesystem would be no gain. In RAM, it would count against the job's memory.
is_no_disk() { [[ $(stat -f -c %T "$1/") =~ ^(tmpfs|ramfs|nfs|lustre|gpfs|fhgfs|panfs|ceph|cifs|smb) ]]; }

# image_version FILE IMMUTABLE: prints a name for what a node keeps of it.
image_version() {
    local version boot
    # Each submission touches a file that is named for its digest, so its time says nothing.
    if [[ -n $2 ]]; then version=0-${1##*-}; else version=$(stat -L -c %d "$1")-$(version_of "$1") || return; fi
    # Nothing here waits for the disk, so no copy is trusted after a restart.
    boot=$(</proc/sys/kernel/random/boot_id) && echo "$version-${boot//-/}"
}

# place_image WORK COPIES: makes WORK/image and WORK/top. With an empty COPIES, they are used where they are.
place_image() {
    local image=$launch_image top=$launch_top disk=$1/disk
    if [[ -n $2 ]] && ! is_no_disk "$disk"; then
        copy_image "$image" "$(readlink "$disk")/image" "$launch_immutable" && image=$disk/image || return
        [[ -z $top ]] || { cp "$top" "$disk/top" && top=$disk/top; } || return
    fi
    ls -Ld -- "$image" ${top:+"$top"} >/dev/null && ln -s "$image" "$1/image" && { [[ -z $top ]] || ln -s "$top" "$1/top"; }
}

# copy_image FILE COPY IMMUTABLE: the node keeps the copy for the user's later jobs, and each job has a hard link to it.
copy_image() (
    local copy=$2 store=${2%/*/*}/imgbuild-images-$UID version old kept=0
    exec <"$1" || return
    [[ -n ${SLURM_TMPDIR-} ]] || mkdir -m 700 "$store" 2>/dev/null
    [[ -z ${SLURM_TMPDIR-} && -d $store && -O $store && ! -L $store ]] || exec cat >"$copy"
    if [[ -n $3 ]]; then version=$(image_version "$1" yes); else version=$(image_version /dev/stdin ''); fi || return
    # Jobs that start together wait for the first one's copy. Without locks, each makes its own.
    exec 9>"$store/.lock" && flock -w 1800 9 2>/dev/null
    if ! ln "$store/$version" "$copy" 2>/dev/null; then
        while read -r _ old; do
            ((++kept <= 2)) || rm -f "$store/$old"
        done < <(find "$store" -name '[0-9]*' -links 1 -printf '%T@ %f\n' | sort -rn)
        # If there is no room, the remaining copies that no job uses go too.
        cat >"$copy" 2>/dev/null || { find "$store" -name '[0-9]*' -links 1 -delete && cat /dev/stdin >"$copy"; } || return
        ln "$copy" "$store/$version" 2>/dev/null
    fi
    touch "$copy"
)

# load_caches ARCHIVE DISK
load_caches() {
    if [[ -f $1 ]] && ! tar -xf "$1" -C "$2"; then
        say "warning: cannot read $1, so the caches start empty"
        rm -rf "${2:?}"/{caches,home,writable}
    fi
    mkdir -p "$2"/caches/{cuda,warp,nvidia-gl,mesa} && touch "$2/loaded"
}

# save_caches ARCHIVE DISK JOB WRITABLE...: replaces the archive if the job has added to the caches.
save_caches() (
    local archive=$1 partial=$1.$3 writable=("${@:4}") found=() directory
    cd "$2" || return
    for directory in caches home/.cache/ov "${writable[@]/#/writable}"; do
        [[ $directory != *cache* || ! -d $directory ]] || found+=("$directory")
    done
    [[ -n $(find "${found[@]}" -type f -cnewer loaded -print -quit 2>/dev/null) ]] || return 0
    umask 077
    mkdir -p "${archive%/*}" && tar -cf "$partial" "${found[@]}" && sync "$partial" && mv "$partial" "$archive" && return
    rm -f "$partial"
    say "warning: cannot keep the caches in $archive"
)

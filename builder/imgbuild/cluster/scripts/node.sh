# shellcheck shell=bash disable=SC2154,SC2034,SC2317,SC2329
# What happens on every node, before and after the command.

version_of() { stat -L -c %i-%s-%.9Y "$1"; }

# The node keeps its copy for the user's later jobs, and each job has a hard link to it.
copy_image() (
    local store=${work%/*}/imgbuild-images-$UID version old kept=0
    exec <"$image" || return
    [[ -n ${SLURM_TMPDIR-} ]] || mkdir -m 700 "$store" 2>/dev/null
    [[ -z ${SLURM_TMPDIR-} && -d $store && -O $store && ! -L $store ]] || exec cat >"$work/image"
    # Nothing here waits for the disk, so no copy is trusted after a restart.
    version=$(stat -L -c %d /dev/stdin)-$(version_of /dev/stdin)-$(</proc/sys/kernel/random/boot_id) || return
    # Jobs that start together wait for the first one's copy. Without locks, each makes its own.
    exec 9>"$store/.lock" && flock -w 1800 9 2>/dev/null
    if ! ln "$store/$version" "$work/image" 2>/dev/null; then
        while read -r _ old; do
            ((++kept <= 2)) || rm -f "$store/$old"
        done < <(find "$store" -name '[0-9]*' -links 1 -printf '%T@ %f\n' | sort -rn)
        # If there is no room, the remaining copies that no job uses go too.
        cat >"$work/image" 2>/dev/null ||
            { find "$store" -name '[0-9]*' -links 1 -delete && cat /dev/stdin >"$work/image"; } || return
        ln "$work/image" "$store/$version" 2>/dev/null
    fi
    touch "$work/image"
)

prepare_node() {
    # Where TMPDIR is shared, the first node does it for all.
    mkdir -m 700 "$work" 2>/dev/null || { [[ -O $work && ! -L $work ]] && return; } || mkdir "$work" || return
    if [[ -f $caches ]] && ! tar -xf "$caches" -C "$work"; then
        echo "job: warning: cannot read $caches, so the caches start empty" >&2
        find "$work" -mindepth 1 -delete
    fi
    mkdir -p "$work"/{dataset,tmp_log,links,glvnd,caches/{cuda,warp,nvidia-gl,mesa}} "$home" "$results" || return
    ln -s "$home" "$work/links/home" || return
    for i in "${writable[@]}"; do mkdir -p "$work/writable$i" || return; done
    for ((i = 0; i < ${#binds[@]}; i += 3)); do
        ls -d "${binds[i]}" >/dev/null && ln -s "${binds[i]}" "$work/links/$i" || return
    done
    if [[ $kind == reference ]]; then fetch_image; else copy_image; fi || return
    if [[ -d $stage ]]; then stage+=/.; fi
    [[ -z $stage ]] || cp -RH --preserve=timestamps "$stage" "$work/dataset/"
}

# Ranks on other nodes may have used the same names, so each of those nodes gets a directory.
collect_node() {
    local to=$results
    ((${SLURM_NODEID:-0} == 0)) || to+=/$SLURMD_NODENAME
    [[ -n $(ls -A "$work/tmp_log" 2>/dev/null) ]] || return 0
    mkdir -p "$to" && find "$work/tmp_log" -mindepth 1 -maxdepth 1 -exec cp -Rfu --preserve=timestamps -t "$to" {} +
}

clean_node() {
    chmod -R u+rwX "$work" 2>/dev/null
    rm -rf "$work"
}

# The caches are one archive on shared storage, which the first node replaces if the job has added to them.
save_caches() (
    local found=() directory
    [[ -n $caches ]] && cd "$work" 2>/dev/null || return 0
    for directory in caches home/.cache/ov "${writable[@]/#/writable}"; do
        [[ $directory != *cache* || ! -d $directory ]] || found+=("$directory")
    done
    [[ -n $(find "${found[@]}" -type f -cnewer links -print -quit 2>/dev/null) ]] || return 0
    umask 077
    mkdir -p "${caches%/*}" && tar -cf "$caches.$SLURM_JOB_ID" "${found[@]}" && sync "$caches.$SLURM_JOB_ID" &&
        mv "$caches.$SLURM_JOB_ID" "$caches" && return
    rm -f "$caches.$SLURM_JOB_ID"
    echo "job: warning: cannot keep the caches in $caches" >&2
)

on_every_node() (
    local script names=(image kind home stage results work binds writable caches)
    script=$(declare -p "${names[@]}")
    script+=$'\n'$(declare -f "$1" version_of copy_image fetch_image)
    # srun refuses a count for each node beside these.
    unset SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_TRES
    srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --overlap --mpi=none \
        --export=ALL --quiet bash -c "$script; $1"
)

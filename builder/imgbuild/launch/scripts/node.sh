# shellcheck shell=bash
# What happens on every node, before and after the command.
#
# The node's directory, job-N.XXXXXXXX, holds all that is large, and $job_work/disk is a link to it. So the runtimes
# get the same plain paths on every node, wherever its temporary directory is and whatever that is called.
source ./launch.sh
source ./caches.sh
source ./container.sh
source ./host-mpi.sh
source ./mounts.sh
source ./results.sh

# claim_node PARENT: makes $job_work and the node's directory, which stays locked until this process ends.
claim_node() {
    local disk lock
    mkdir -m 700 "$job_work" && disk=$(mktemp -d "$1/$job_name.XXXXXXXX") || return
    ln -s "$disk" "$job_work/disk" && ln -s "$job_work" "$disk/work" && exec {lock}>"$disk/lock" || return
    ! flock -n "$lock" 2>/dev/null || mv "$disk/lock" "$disk/imgbuild-lock-$HOSTNAME"
    remove_abandoned "$1"
}

# remove_abandoned PARENT: after a SIGKILL. Whatever is in tmp_log stays, unless all of it has been copied.
remove_abandoned() {
    local lock disk
    for lock in "$1"/job-*/"imgbuild-lock-$HOSTNAME"; do
        disk=${lock%/*}
        { [[ -O $disk && ! -L $disk ]] && flock -n "$lock" true 2>/dev/null; } || continue
        if [[ $(state_of "$disk/tmp_log") == "$(cat "$disk/copied" 2>/dev/null)" ]]; then remove_tree "$disk/tmp_log"; fi
        clean_node "$disk"
    done
}

state_of() { source_versions "$1" 2>/dev/null | sha1sum; }

# clean_node DISK: removes all but a tmp_log that has files.
clean_node() {
    local path paths=()
    for path in "$(readlink "$1/tree")" "$(readlink "$1/work")" "$1"/*; do
        [[ $path == "$1/tmp_log" || ! (-O $path || -L $path) ]] || paths+=("$path")
    done
    remove_tree "${paths[@]}"
    rmdir -- "$1/tmp_log" "$1" 2>/dev/null
    return 0
}

# prepare_node INDEX COPIES: with an empty COPIES, the image and the staged data are used where they are.
prepare_node() {
    local copies=$2 disk=$job_work/disk staged=$launch_stage directory directories=()
    [[ -z $job_caches ]] || load_caches "$job_caches" "$disk" || return
    for directory in "${job_mounts[@]}"; do [[ $directory != "$disk"/home/* ]] || directories+=("$directory"); done
    for directory in "${launch_writable[@]}"; do directories+=("${launch_kept:-$disk/writable}$directory"); done
    mkdir -p "$job_work"/{start,mounts} "$disk"/{dataset,tmp,tmp_log,glvnd,running} "${directories[@]}" || return
    chmod 1777 "$disk/tmp" && ln -s "${launch_kept:-$disk/writable}" "$job_work/writable" || return
    [[ -z $launch_is_file ]] || runtime_image "$job_work" "$copies" || return
    [[ -z $copies ]] || ! is_no_disk "$disk" || copies=''
    if [[ -d $staged && -n $copies ]]; then
        cp -RH --preserve=timestamps "$staged/." "$disk/dataset/" && staged=$disk/dataset || return
    elif [[ -n $staged && ! -d $staged ]] && { [[ -n $copies ]] || ! is_plain "${staged##*/}"; }; then
        cp -H --preserve=timestamps "$staged" "$disk/dataset/" && staged=$disk/dataset/${staged##*/} || return
    fi
    [[ -z $staged ]] || { ls -Ld -- "$staged" >/dev/null && ln -s "$staged" "$job_work/staged"; } || return
    if [[ -n $launch_per_user ]]; then
        directory=/tmp/imgbuild-$UID
        mkdir -m 700 "$directory" 2>/dev/null
        [[ -d $directory && -O $directory && ! -L $directory ]] || { directory=$disk/per-user && mkdir "$directory"; }
        ln -s "$directory" "$job_work/per-user" || return
    fi
    write_host_mpi "$job_work/mpi" || return
    link_sources && make_mount_points "${job_mounts[@]}" && write_start "$job_work/start" &&
        restore "$job_results" "$job_results/.imgbuild-copies/$job_id.$1" "$disk/tmp_log" && runtime_prepare "$job_work"
}

# Makes the links that mount_source names.
link_sources() {
    local source i
    for ((i = 0; i < ${#job_mounts[@]}; i += 3)); do
        mount_source source "$i"
        if [[ -e ${job_mounts[i]} ]]; then
            [[ $source == "${job_mounts[i]}" ]] || ln -s "${job_mounts[i]}" "$source" || return
        elif [[ ${job_mounts[i + 2]} == *'?' ]]; then # Only the first node has it.
            mkdir "$source" || return
        else
            say "there is no ${job_mounts[i]} on $HOSTNAME"
            return 1
        fi
    done
}

# collect_node INDEX NAME: ranks on other nodes may use the same names, so each of those nodes gets a directory.
collect_node() {
    local disk=$job_work/disk prefix=./ state
    (($1 == 0)) || prefix=$2/
    state=$(state_of "$disk/tmp_log")
    collect "$disk/tmp_log" "$job_results" "$job_results/.imgbuild-copies/$job_id.$1" "$prefix" "tmp_log-${job_name#job-}/${prefix#./}" &&
        { echo "$state" >"$disk/copied" || :; } 2>/dev/null
}

# finish_node INDEX NAME: after the command. If it fails, the node's tmp_log stays.
finish_node() {
    local disk status=0
    disk=$(readlink "$job_work/disk") || return 0
    if [[ -d $disk/tmp_log ]]; then
        find "$disk/tmp_log" \( -type d ! -perm -u=rx -o -type f ! -perm -u=r \) -exec chmod u+rX {} \;
        collect_node "$@" && remove_tree "$disk/tmp_log" || status=1
    fi
    [[ -z $job_caches || $1 != 0 ]] || save_caches "$job_caches" "$disk" "$job_id" "${launch_writable[@]}"
    clean_node "$disk"
    return "$status"
}

# shellcheck shell=bash disable=SC2034
# What is mounted where. A table of mounts is a list of SOURCE TARGET MODE.
source ./launch.sh
source ./files.sh
source ./host.sh

# is_plain PATH: whether every runtime's options can hold it. Sources need not be, since runtimes get links to them.
is_plain() { [[ $1 != *[,:\"\'\`\$\\[:cntrl:]]* ]]; }

# is_mountable PATH: whether a directory can be mounted at its own path, where it would hide none of the system's.
is_mountable() {
    is_plain "$1" && ! is_below "$1" /bin /etc /lib /lib64 /sbin &&
        [[ ! $1 =~ ^/(usr|usr/local|usr/bin|usr/lib|opt|var|var/tmp|tmp|home)?/?$ ]]
}

# place_for PATH OTHERWISE: prints where a directory appears in the container.
place_for() { if is_mountable "$1"; then printf %s "$1"; else printf %s "$2"; fi; }

# in_workdir PATH: prints where a relative path leads in the container, since it may be a link. Fails if nothing can be
# mounted there.
in_workdir() {
    local top=${launch_project:-$job_workdir} path
    top=$(realpath -m -- "$top") path=$(realpath -m -- "$top/$1")
    [[ $path != "${top%/}"/* ]] || path=$job_workdir_inside/${path#"${top%/}"/}
    printf %s "$path" && is_mountable "$path"
}

# Sets job_mounts and job_dropped.
plan_mounts() {
    local disk=$job_work/disk table directory target own=() i
    table=(
        "$disk/tmp" /tmp rw
        "$disk/tmp_log" /tmp_log rw
        "$job_results" /final_log rw
        "$job_home" "$job_home_inside" rw
        "$job_workdir" "$job_workdir_inside" rw
        "$disk/glvnd" /job_glvnd rw
    )
    local local_caches=(.cache .nv .triton)
    if [[ -n $launch_downloads ]]; then
        [[ -n $launch_home ]] || table+=("$launch_downloads" "$job_home_inside/.cache" rw)
        # What is compiled takes locks, which can hang on NFS, and fits only one image and GPU.
        local_caches=(.cache/{ov,warp,nvidia,mesa_shader_cache,mesa_shader_cache_db,torch_extensions} .nv .triton)
    fi
    [[ -n $launch_home ]] || for directory in "${local_caches[@]}"; do
        table+=("$disk/home/$directory" "$job_home_inside/$directory" rw)
    done
    [[ -z $launch_record ]] || table+=("$disk/running" /.imgbuild-running rw)
    [[ -z $launch_per_user ]] || table+=("$job_work/per-user" "/tmp/imgbuild-$UID" rw)
    [[ -z $job_caches ]] || table+=("$disk/caches" /job_caches rw)
    for ((i = 0; i < ${#launch_binds[@]}; i += 3)); do [[ ${launch_binds[i + 2]} == ro ]] || own+=("${launch_binds[i + 1]}"); done
    for directory in "${launch_writable[@]}"; do
        is_below "$directory" "${own[@]}" || table+=("$job_work/writable$directory" "$directory" rw)
    done

    if [[ -d $launch_stage ]]; then
        table+=("$job_work/staged" /dataset ro)
    elif [[ -n $launch_stage ]] || ! is_below /dataset "${launch_occupied[@]}"; then
        table+=("$disk/dataset" /dataset ro)
        target=/dataset/${launch_stage##*/}
        [[ -z $launch_stage ]] || ! is_plain "$target" || table+=("$job_work/staged" "$target" ro)
    fi
    if [[ -n $launch_stage_inside ]] && target=$(in_workdir "$launch_stage_inside"); then
        table+=("$job_work/staged" "$target" ro)
    fi

    for ((i = 0; i < ${#launch_binds[@]}; i += 3)); do
        target=${launch_binds[i + 1]}
        if [[ $target != /* ]] && ! target=$(in_workdir "$launch_subdirectory/$target"); then
            say "--bind: cannot mount anything at ${launch_binds[i + 1]}, which leads to $target"
            return 1
        fi
        table+=("${launch_binds[i]}" "$target" "${launch_binds[i + 2]}")
    done
    job_mounts=("${job_mpi_mounts[@]}" "${table[@]}")
    plan_variables
    table=("${job_mounts[@]}") job_mounts=()
    while IFS= read -r -d '' i; do job_mounts+=("${table[@]:i:3}"); done < <(parents_first "${table[@]}")
}

# Sets job_dropped, and adds to job_mounts what the command's variables name.
plan_variables() {
    local kind name value path targets=() passed=() software=() i
    job_dropped=()
    # The job's own /tmp has none of the host's files.
    for ((i = 1; i < ${#job_mounts[@]}; i += 3)); do [[ ${job_mounts[i]} == /tmp ]] || targets+=("${job_mounts[i]}"); done
    [[ -z $launch_is_job ]] || while read -r kind name; do
        if [[ $kind == passed ]]; then passed+=("$name=${!name}"); else job_dropped+=("$name"); fi
        [[ $kind != software || " ${job_values[*]%%=*} " == *" $name "* ]] || software+=("$name")
    done < <(host_variables "${targets[@]}")
    ((${#software[@]} == 0)) || say "not passed on, since they are about the host's software: ${software[*]}"
    [[ -z $launch_is_job ]] || passed+=("${launch_lower_case[@]}")
    for value in "${passed[@]}" "${job_values[@]}"; do
        name=${value%%=*} path=${value#*=}
        { [[ $path == /* ]] && is_plain "$path" && ! is_below "$path" "${targets[@]}"; } || continue
        if is_fabric_file "$name" "$path"; then
            job_mounts+=("$path" "$path" 'ro?')
        elif is_mountable "$path" && ! is_below "$path" "${launch_occupied[@]}" && names_data "$name" "$path"; then
            job_mounts+=("$path" "${path%/}" 'rw?')
        fi
    done
}

# parents_first TABLE: prints the index of each mount. Of two with one target, the last counts.
parents_first() {
    local table=("$@") target i
    local -A last
    for ((i = 0; i < $#; i += 3)); do last[${table[i + 1]}]=$i; done
    for target in "${!last[@]}"; do as_list "${#target} ${last[$target]}"; done | sort -zn | sed -z 's/.* //'
}

# mount_points TABLE: for each mount inside another, prints its source, and then the path on the host that it covers.
mount_points() {
    local table=("$@") i j
    for ((i = 0; i < $#; i += 3)); do
        for ((j = i - 3; j >= 0; j -= 3)); do
            is_below "${table[i + 1]}" "${table[j + 1]}" || continue
            as_list "${table[i]}" "${table[j]}${table[i + 1]#"${table[j + 1]}"}"
            break
        done
    done
}

# make_mount_points TABLE: Apptainer would not make these, and Docker would make them as root.
make_mount_points() {
    local source point directories=() files=()
    while IFS= read -r -d '' source && IFS= read -r -d '' point; do
        if [[ -d $source ]]; then directories+=("$point"); else exists "$point" || directories+=("${point%/*}") files+=("$point"); fi
    done < <(mount_points "$@")
    ((${#directories[@]} == 0)) || mkdir -p -- "${directories[@]}"
    for point in "${files[@]}"; do : >>"$point"; done
}

# remove_mount_points DIRECTORY TABLE: not for a directory that jobs share, where this would undo another's mounts.
remove_mount_points() (
    local point directories=()
    cd -- "$1" 2>/dev/null || return 0
    while IFS= read -r -d '' _ && IFS= read -r -d '' point; do
        [[ $point == "$1"/* ]] || continue
        [[ ! -f $point || -s $point ]] || { rm -f -- "$point" && point=${point%/*}; }
        [[ $point == "$1" ]] || directories+=("${point#"$1"/}")
    done < <(mount_points "${@:2}")
    rmdir -p -- "${directories[@]}" 2>/dev/null || :
)

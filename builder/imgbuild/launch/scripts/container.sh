# shellcheck shell=bash
# Starting the container, through the runtime's script. That has these functions:
#
#   runtime_find                 before the job starts: makes the runtime's program available, if it can
#   runtime_image WORK COPIES    on each node, for an image that is a file: makes WORK/image
#   runtime_prepare WORK         on each node
#   runtime_exec WORK IMAGE GPU HOME MOUNTS COMMAND...
#                                becomes the runtime. MOUNTS is SOURCE:TARGET:MODE,... with parents first
source ./launch.sh
source ./caches.sh
source ./ports.sh

runtime_find() { :; }
runtime_image() { place_image "$@"; }
runtime_prepare() { :; }

# assignments PREFIX NAME=VALUE...: prints them for any POSIX shell.
assignments() {
    local pair value quote="'\\''"
    for pair in "${@:2}"; do value=${pair#*=} && printf "%s%s='%s'\n" "$1" "${pair%%=*}" "${value//\'/$quote}"; done
}

# write_start DIRECTORY: what start.sh reads. A runtime's options would alter the values, and `ps` would show them.
write_start() {
    local uid=${launch_uid:-$UID} user=root line id=$launch_required_id context=("${launch_context[@]}")
    [[ $uid == 0 ]] || user=$(id -un 2>/dev/null) || user=${USER:-user}
    printf %s "$launch_start" >"$1/start" && printf %s "$launch_seed" >"$1/seed" || return
    assignments 'export ' "${job_values[@]}" >"$1/values" || return
    [[ -z $launch_is_file || -z $launch_is_job ]] || id=${id:-unknown; the file is $(stat -L -c '%s bytes, from %y' "$launch_image")}
    [[ -z $launch_is_job ]] || context+=("${launch_lower_case[@]}")
    {
        assignments 'export ' "${context[@]}" &&
            assignments imgbuild_ "home=$job_home_inside" "workdir=$job_workdir_inside/$launch_subdirectory" \
                "caches=$job_caches" "first_node=$job_first_node" "is_job=$launch_is_job" "image=${id:-$launch_image}" \
                "required_id=$launch_required_id" "home_is_own=$launch_home_is_own" \
                "host_mpi=$job_mpi_library" "has_peers=$job_has_peers" "allow_tcp=$launch_allow_tcp" \
                "ports=${job_has_peers:+$(active_ports)}" "library_directories=$(IFS=: && echo "${launch_libraries[*]%/*}")" \
                "shield=$([[ -z $launch_is_plugin || $job_reach == cgroup ]] || echo "$launch_resume_signal")"
    } >"$1/settings" || return
    {
        echo "$user:x:$uid:$(id -g)::$job_home_inside:/bin/sh"
        while IFS= read -r line; do
            [[ -z $line || $line == "$user":* || $line =~ ^[^:]*:[^:]*:$uid: ]] || echo "$line"
        done < <(echo "${launch_accounts:-root:x:0:0::/root:/bin/sh}")
    } >"$1/passwd"
}

# mount_source VARIABLE INDEX: sets it to what the runtime is given for that mount. Unless the path is one of our own, that
# is a link to it, so that the runtime's options never hold a user's text.
mount_source() {
    local path=${job_mounts[$2]}
    [[ $path == "$job_work"/disk/* && ${path#"$job_work"} != *[^[:alnum:]/._]* ]] || path=$job_work/mounts/$2
    printf -v "$1" %s "$path"
}

# in_container seed|start GPU [OPTION...]: becomes the runtime, which runs that script. The options are srun's, for a plugin.
in_container() {
    local script=$1 gpu=$2 image=$launch_image arguments=("${launch_command[@]}") listed=() source i
    shift 2
    if [[ $script == seed ]]; then
        arguments=("${launch_writable[@]}")
        listed=("$job_work/disk/tmp:$job_home_inside:rw" "$job_work/writable:/.imgbuild-seed:rw")
    else
        for ((i = 0; i < ${#job_mounts[@]}; i += 3)); do
            mount_source source "$i"
            listed+=("$source:${job_mounts[i + 1]}:${job_mounts[i + 2]%'?'}")
        done
    fi
    listed+=("$job_work/start:/.imgbuild-start:ro")
    [[ -z $launch_is_file ]] || image=$job_work/image
    runtime_exec "$job_work" "$image" "$gpu" "$job_home_inside" "$(IFS=, && echo "${listed[*]}")" "$@" \
        /bin/sh "/.imgbuild-start/$script" "${arguments[@]}"
}

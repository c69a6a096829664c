# shellcheck shell=bash disable=SC2317,SC2329
# `jobs shell`, on the job's first node. The job has left these functions in its script there.
source ../../launch/scripts/launch.sh
source ../../launch/scripts/container.sh
source ../../launch/scripts/gpu.sh

# enter_job COMMAND...: joins the command's namespaces. Only root could join those of a setuid runtime, so there a
# second container starts with the same mounts.
enter_job() {
    local pid options=(--mount) i
    for ((i = 0; i < 600; i++)); do
        read -r pid 2>/dev/null <"$job_work/disk/running/pid" && break
        [[ -d $job_work ]] || break
        sleep 0.5
    done
    [[ -n $pid && -d /proc/$pid ]] || { say "the job's command is not running" && return 1; }
    [[ /proc/$pid/ns/user -ef /proc/self/ns/user ]] || options+=(--user --preserve-credentials)
    [[ /proc/$pid/ns/pid -ef /proc/self/ns/pid ]] || options+=(--pid)
    # shellcheck disable=SC2016
    launch_command=(/bin/sh -c '. /.imgbuild-running/variables; TERM=$0; cd "$PWD" || exit
        [ "$#" -gt 0 ] || set -- "$(command -v bash || echo /bin/sh)"; exec "$@"' "${TERM:-dumb}" "$@")
    options=(env -i "$(command -v nsenter)" "--target=$pid" "${options[@]}" --root --wd)
    ! "${options[@]}" /bin/sh -c : 2>/dev/null || exec "${options[@]}" "${launch_command[@]}"
    [[ -z $launch_is_plugin ]] || { say "nsenter cannot enter the container on $HOSTNAME" && return 1; }
    unset SLURM_PROCID SLURM_LOCALID
    SLURM_PROCID=1 SLURM_LOCALID=1 in_container start "$([[ -z ${SLURM_STEP_GPUS-}${SLURM_JOB_GPUS-} ]] || gpu_make)"
}

# relay_ports: carries any number of connections to this node's ports over the input and the output. Each line is
# NUMBER open PORT, NUMBER data BASE64 or NUMBER close. So a server may listen on loopback alone.
relay_ports() {
    local number word text socket lock=$job_work/disk/running/lock
    local -A sockets readers
    trap '' PIPE
    echo "0 open"
    while read -r number word text; do
        socket=${sockets[$number]-}
        if [[ $word == open ]]; then
            if { exec {socket}<>"/dev/tcp/localhost/$text" || exec {socket}<>"/dev/tcp/$HOSTNAME/$text"; } 2>/dev/null; then
                set -m
                relay_answers "$number" "$lock" <&"$socket" &
                set +m
                sockets[$number]=$socket readers[$number]=$!
                disown
            else
                flock "$lock" echo "$number close"
            fi
        elif [[ -n $socket && $word == data ]]; then
            base64 -d <<<"$text" 2>/dev/null 1>&"$socket"
        elif [[ -n $socket ]]; then
            (flock 9 && kill -- "-${readers[$number]}") 9>"$lock" 2>/dev/null # Not in the middle of a line.
            exec {socket}>&-
            unset "sockets[$number]" "readers[$number]"
        fi
    done
    kill -- "${readers[@]/#/-}" 2>/dev/null
}

relay_answers() {
    local text
    for text in "${sockets[@]}"; do exec {text}>&-; done
    exec 9>"$2"
    while text=$(dd bs=96k count=1 status=none 2>/dev/null | base64 -w 0) && [[ -n $text ]]; do
        flock 9 && echo "$1 data $text" && flock -u 9 || return
    done
    flock 9 && echo "$1 close"
}

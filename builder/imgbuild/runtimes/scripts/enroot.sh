# shellcheck shell=bash
# enroot on this machine. launch_runtime has the first words of its command line.
source ../../launch/scripts/launch.sh
source ../../launch/scripts/container.sh

# enroot's /etc/rc reads /etc/rc.local before it starts the entrypoint.
runtime_prepare() { echo 'exec "$@"' >"$1/start/rc.local"; }

runtime_exec() {
    local work=$1 image=$2 words=("${launch_runtime[@]}" --env "HOME=$4") mounts mount
    IFS=, read -ra mounts <<<"$5,$work/start/passwd:/etc/passwd:ro,$work/start/rc.local:/etc/rc.local:ro"
    shift 5
    for mount in "${mounts[@]// /\\040}"; do words+=(--mount "${mount%:*}:x-create=auto,rbind,${mount##*:}"); done
    exec "${words[@]}" "$image" "$@"
}

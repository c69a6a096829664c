# shellcheck shell=bash
# Docker or podman. launch_runtime has the first words of its command line.
source ../../launch/scripts/launch.sh
source ../../launch/scripts/container.sh

runtime_exec() {
    local image=$2 words=("${launch_runtime[@]}") mounts
    IFS=, read -ra mounts <<<"$5,$1/start/passwd:/etc/passwd:ro"
    shift 5
    [[ ! -t 0 || ! -t 1 ]] || words+=(--tty)
    exec "${words[@]}" "${mounts[@]/#/--volume=}" "--entrypoint=$1" "$image" "${@:2}"
}

# shellcheck shell=bash
# enroot, through Slurm's plugin pyxis.
source ../../launch/scripts/launch.sh
source ../../launch/scripts/container.sh

has_pyxis() { [[ $(srun --help 2>&1) == *--container-image* ]]; }

# The command follows srun's own options.
runtime_exec() {
    local work=$1 image=$2 gpu=$3 mounts=$5 value options=() for_hooks=''
    shift 5
    # enroot's NVIDIA hook fails on a node without NVIDIA's tools, unless it is told that there is no GPU.
    if [[ $gpu == nvidia ]]; then
        export NVIDIA_VISIBLE_DEVICES=all
        [[ -n $launch_sets_capabilities ]] || export NVIDIA_DRIVER_CAPABILITIES=compute,utility
    else
        export NVIDIA_VISIBLE_DEVICES=void
    fi
    # The hooks run before start.sh has set the user's values.
    for value in "${job_values[@]}"; do
        [[ $value != NVIDIA_* && $value != MELLANOX_* ]] || { export "${value?}" && for_hooks+=,${value%%=*}; }
    done
    [[ -z $for_hooks ]] || options+=("--container-env=${for_hooks#,}")
    unset LD_LIBRARY_PATH
    # The real home's .profile would run in the container, and PMIx refuses a user who is remapped to root.
    # A site may make the root writable, and whatever is written there is gone when the step ends.
    exec srun --no-container-mount-home --no-container-remap-root --container-readonly --container-workdir=/ \
        "--container-image=$image" "--container-mounts=$mounts,$work/start/passwd:/etc/passwd:ro" "${options[@]}" "$@"
}

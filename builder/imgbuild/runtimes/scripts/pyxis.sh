# shellcheck shell=bash
# enroot, through Slurm's plugin pyxis.
source ../../launch/scripts/launch.sh
source ../../launch/scripts/container.sh
source ../../launch/scripts/trees.sh

has_pyxis() { [[ $(srun --help 2>&1) == *--container-image* ]]; }

# pyxis unpacks an image for every step. It gets a stub, whose /etc/fstab mounts the node's tree before any hook runs.
runtime_image() {
    local work=$1 data parent
    # enroot has no other way to tell its data path.
    data=$(enroot start imgbuild-no-such-name 2>&1) data=/${data#*: /} data=${data%/imgbuild-no-such-name*}
    parent=$(readlink "$work/disk")
    [[ -d $data && -w $data ]] || data=$parent
    if make_tree "$work" "$data" "$data" "${parent%/*}" && make_stub "$work"; then return; fi
    [[ -z $launch_top ]] && place_image "$@"
}

make_stub() {
    local stub=$1/stub/etc
    mkdir -p "$stub" && echo "$1/root / none bind,nosuid,nodev,slave 0 -1" >"$stub/fstab" || return
    cat "$1/root/etc/fstab" >>"$stub/fstab" 2>/dev/null
    cat "$1/root/etc/environment" >"$stub/environment" 2>/dev/null
    PATH=$PATH:/usr/sbin:/sbin mksquashfs "$1/stub" "$1/image" -no-progress -no-xattrs -processors 1 >/dev/null
}

# For the login node. See apptainer.sh.
pyxis_takes_top() { :; }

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

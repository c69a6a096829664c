# shellcheck shell=bash disable=SC2154,SC2034
# The runtime: enroot, through pyxis.

# Runs on every node. pyxis itself imports a reference.
fetch_image() { :; }

# Sets `launch`, the words between srun and the command.
prepare_launch() {
    local IFS=,
    # enroot's NVIDIA hook fails on a node without NVIDIA's tools, unless it is told that there is no GPU.
    if [[ $gpu == nvidia ]]; then
        export NVIDIA_VISIBLE_DEVICES=all
        [[ -n $sets_capabilities ]] || export NVIDIA_DRIVER_CAPABILITIES=compute,utility
    else
        export NVIDIA_VISIBLE_DEVICES=void
    fi
    mounts+=("$work/links/home:$home_inside")
    # The real home's .profile would run in the container, and PMIx refuses a user who is remapped to root.
    launch=(--no-container-mount-home --no-container-remap-root)
    launch+=("--container-mounts=${mounts[*]}" "--container-workdir=$directory_inside")
    [[ -z $writes ]] || launch+=(--container-writable)
    [[ $kind == reference ]] || image=$work/image
    launch+=("--container-image=$image")
    ((${#inherited[@]} == 0)) || launch+=("--container-env=${inherited[*]}")
    export IMGBUILD_JOB_HOME=$home_inside
    host_only+=(LD_LIBRARY_PATH)
    # pyxis may need the host's certificates to import a reference. task.sh unsets what the image lacks.
    [[ $kind != reference ]] || host_only=("${host_only[@]/#SSL_CERT_*/LD_LIBRARY_PATH}")
}

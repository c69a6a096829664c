# shellcheck shell=bash
# A module's wrapper. To its user the program is one of the host's: it has their directory, home, /tmp, input and signals.
source ../launch/scripts/launch.sh
source ../launch/scripts/gpu.sh
source ../launch/scripts/host.sh

# visible PATH: adds the directory that makes it visible, unless the image has its own files there.
visible() {
    local top=${1#/}
    top=/${top%%/*}
    [[ $top != /var && $top != /root ]] || { top=$1 && [[ -d $top ]] || top=${top%/*}; }
    [[ ! -d $top || $top == *[,:]* || $top =~ ^/(dev|proc|sys|run|var)?$ ]] || is_below "$top" "${launch_occupied[@]}" || mounts[$top]=yes
}

# wrapped_command ARGUMENT...: prints it quoted. It runs in a subshell, whose variables cannot replace the user's.
wrapped_command() {
    local image runtime name kind word words=() gpu='' dropped=(-u LD_LIBRARY_PATH)
    local -A mounts
    runtime=$(type -P apptainer singularity enroot)
    [[ -n $runtime ]] || runtime=$({ module load apptainer || module load singularity; } &>/dev/null && type -P apptainer singularity)
    runtime=${runtime%%$'\n'*} image=$(PATH=/usr/bin:/bin realpath -- "${BASH_SOURCE[0]}") image=${image%/bin/*}/images/$launch_image
    [[ -n $runtime && ($runtime != */enroot || $image == *.sqsh) ]] ||
        { echo "${0##*/}: this needs apptainer or singularity, and neither is on PATH" >&2 && return 127; }
    [[ -n ${SLURM_JOB_ID-} && -z ${SLURM_JOB_GPUS-}${SLURM_STEP_GPUS-} ]] || gpu=$(usable_gpu)

    for word in "$PWD" "$(pwd -P)" /tmp "$HOME" "${@#*=}" "$@"; do
        [[ $word != /* ]] || visible "$word"
        [[ ! -e $word ]] || visible "$(PATH=/usr/bin:/bin realpath -- "$word")"
    done
    [[ $PWD != /opt/*/* ]] || mounts[$PWD]=yes
    while read -r kind name; do
        if [[ $kind != passed ]]; then dropped+=(-u "$name"); elif [[ ${!name} == /* && -e ${!name} ]]; then visible "${!name}"; fi
    done < <(host_variables /tmp)

    if [[ $runtime == */enroot ]]; then
        if [[ $gpu == nvidia ]]; then dropped+=(NVIDIA_VISIBLE_DEVICES=all); else dropped+=(NVIDIA_VISIBLE_DEVICES=void); fi
        for word in "${!mounts[@]}"; do words+=(--mount "${word// /\\040}:${word// /\\040}:x-create=dir,rbind"); done
        for name in $(compgen -e) NVIDIA_VISIBLE_DEVICES; do
            [[ $name != *[[:upper:]]* ]] || [[ $name == @(PATH|ENROOT_*) || " ${dropped[*]} " == *" $name "* ]] || words+=(--env "$name")
        done
        # enroot's own variables are in lower case, and would replace those that it is given only by name.
        while IFS= read -r -d '' word; do
            [[ ${word%%=*} != +([[:lower:]_0-9]) || $word == _=* ]] || words+=(--env "$word")
        done <"/proc/$$/environ"
        words=(start --rc "${image%/*}/skip-entrypoint.sh" "${words[@]}")
    else
        for word in "${!mounts[@]}"; do words+=(--bind "$word"); done
        case $gpu in nvidia) words+=(--nv) ;; amd) words+=(--rocm) ;; esac
        ((${#launch_writable[@]} == 0)) || words+=(--writable-tmpfs)
        words=(--silent exec --no-mount cwd --pwd / "${words[@]}")
    fi
    printf '%q ' /usr/bin/env "${dropped[@]}" "$runtime" "${words[@]}" \
        "$image" /bin/sh -c "$launch_start" "${0##*/}" "$PWD" "$launch_mpi" "${launch_command[@]}" "$@"
}

imgbuild_command=$(wrapped_command "$@") || exit
unset -f module ml _module_raw
eval "exec $imgbuild_command"

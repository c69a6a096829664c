# shellcheck shell=bash
# All tasks of a Slurm array run one image, even if it is rebuilt or pushed again meanwhile.
source ../../launch/scripts/launch.sh
source ../../launch/scripts/caches.sh

# array_image IMAGE IS-FILE BY-DIGEST: prints the image for this task.
array_image() {
    if [[ -n $2 ]]; then
        pin_image "$1"
    elif [[ -n $3 ]]; then
        say "the array runs what $1 was when this script was written" && echo "$3"
    else
        say "warning: the tasks differ if $1 is pushed again meanwhile" && echo "$1"
    fi
}

# The first task to start makes a hard link to the file, or else a copy, in a directory that the others find.
pin_image() {
    local image=$1 parent=${1%/*} name=.imgbuild-array-${SLURM_CLUSTER_NAME-}- jobs old pin
    [[ -w $parent/ ]] || parent=${SCRATCH:-$SLURM_SUBMIT_DIR}
    pin=$parent/$name$SLURM_ARRAY_JOB_ID
    if [[ ! -d $pin ]]; then
        mkdir -p "$pin.$SLURM_JOB_ID" || return
        { ln -L "$image" "$pin.$SLURM_JOB_ID/image" 2>/dev/null || cp "$image" "$pin.$SLURM_JOB_ID/image"; } &&
            version_of "$pin.$SLURM_JOB_ID/image" >"$pin.$SLURM_JOB_ID/version" &&
            mv -T "$pin.$SLURM_JOB_ID" "$pin" 2>/dev/null
        rm -rf "$pin.$SLURM_JOB_ID"
        # An array that was cancelled has left its directory behind.
        for old in "$parent/$name"*; do
            [[ $old != "$pin"* && -O $old && ${old#"$parent/$name"} =~ ^[0-9]+ ]] || continue
            jobs=$(squeue --all --noheader --user="$UID" --format=%F) || break
            grep -qx "${BASH_REMATCH[0]}" <<<"$jobs" || rm -rf "$old"
        done
    fi
    [[ -e $pin/version ]] || return
    if [[ $(version_of "$pin/image") != "$(<"$pin/version")" ]]; then
        say "$image has been overwritten in place since the array began; replace an image with mv"
        return 1
    fi
    echo "$pin/image"
}

# unpin_image DIRECTORY: the last task removes it. Each leaves its mark first, so two that end together do not wait
# for each other. A task that is being requeued will need it again.
unpin_image() {
    local tasks task
    tasks=$(squeue --noheader --array --jobs="$SLURM_ARRAY_JOB_ID" --format='%K %T') || return 0
    grep -qx "$SLURM_ARRAY_TASK_ID RUNNING" <<<"$tasks" && touch "$1/done-$SLURM_ARRAY_TASK_ID" 2>/dev/null || return 0
    while read -r task _; do [[ -e $1/done-$task ]] || return 0; done <<<"$tasks"
    rm -rf "$1"
}

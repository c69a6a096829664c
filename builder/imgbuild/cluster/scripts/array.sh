# shellcheck shell=bash disable=SC2154,SC2034,SC2317,SC2329
# All tasks of an array run one image, even if it is rebuilt or pushed again meanwhile.

# The first task to start makes a hard link to the file, or else a copy, in a directory that the others find.
pin_image() {
    local parent=${image%/*} name=.imgbuild-array-${SLURM_CLUSTER_NAME-}- jobs old
    [[ -n ${SLURM_ARRAY_JOB_ID-} && -z $immutable ]] || return 0
    if [[ $kind == reference ]]; then
        [[ -n $by_digest ]] || echo "job: warning: the tasks differ if $image is pushed again meanwhile" >&2
        [[ -z $by_digest ]] || echo "job: the array runs what $image was when this script was written" >&2
        image=${by_digest:-$image}
        return
    fi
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
        echo "job: $image has been overwritten in place since the array began; replace an image with mv" >&2
        return 1
    fi
    image=$pin/image
}

# The last task removes the directory. Each leaves its mark first, so two that end together do not wait for each other.
unpin_image() {
    local tasks task
    [[ -n ${pin-} && -z ${ending-} ]] && touch "$pin/done-$SLURM_ARRAY_TASK_ID" 2>/dev/null || return 0
    tasks=$(squeue --noheader --array --jobs="$SLURM_ARRAY_JOB_ID" --format=%K) || return 0
    for task in $tasks; do [[ -e $pin/done-$task ]] || return 0; done
    rm -rf "$pin"
}

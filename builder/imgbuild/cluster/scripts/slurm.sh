# shellcheck shell=bash disable=SC2154,SC2034,SC2317,SC2329
# The job: copy to every node, run, and copy /tmp_log back.

: "${SLURM_JOB_ID:?submit this script with sbatch}"

# Prints a path with %j, %A and %a replaced, as sbatch does in the name of a log.
with_numbers() {
    local rest=$1 number
    while [[ $rest =~ %(%|([0-9]?)([jAa])) ]]; do
        printf %s "${rest%%"${BASH_REMATCH[0]}"*}"
        rest=${rest#*"${BASH_REMATCH[0]}"}
        case ${BASH_REMATCH[3]} in
            j) number=$SLURM_JOB_ID ;;
            A) number=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID} ;;
            a) number=${SLURM_ARRAY_TASK_ID:-0} ;;
            *) printf %% && continue ;;
        esac
        printf "%0${BASH_REMATCH[2]}d" "$number"
    done
    printf %s "$rest"
}

own_directory=job-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_JOB_ID:+_$SLURM_ARRAY_TASK_ID}
if [[ -z $results ]]; then
    results=${results_parent:-${SCRATCH:-$SLURM_SUBMIT_DIR}}/$own_directory
elif [[ -n ${SLURM_ARRAY_JOB_ID-} && ! ${results//%%/} =~ %[0-9]?[ja] ]]; then
    results=$(with_numbers "$results")/$own_directory
else
    results=$(with_numbers "$results")
fi
caches=${caches:+${SCRATCH:-${XDG_CACHE_HOME:-$HOME/.cache}}/imgbuild-caches/$caches.tar}
work=${SLURM_TMPDIR:-${TMPDIR:-/tmp}}
[[ -d $work && $work != *[,:\"\'\`\$\\]* ]] || work=/tmp
work=$(mktemp -u "$work/job-$SLURM_JOB_ID.XXXXXXXX")

# The allocation decides, since sbatch's command line can override this script's requests.
gpu=
if [[ -n ${SLURM_JOB_GPUS-} || ${SLURM_GPUS_ON_NODE:-0} != 0 ]]; then
    gpu=nvidia
    [[ -e /dev/nvidiactl ]] || [[ ! -e /dev/kfd && -z ${ROCR_VISIBLE_DEVICES-} ]] || gpu=amd
fi

# Runtimes cannot mount every path. So they get links with plain names, and an awkward directory gets another place.
place_for() { if [[ $1 == / || $1 == *[,:\"\'\`\$\\$'\n']* ]]; then echo "$2"; else echo "$1"; fi; }
home=${home:-$work/home}
home_inside=$(place_for "$home" /home/job)
directory_inside=$(place_for "$PWD" /workdir)
binds=("$results" /final_log rw "${binds[@]}")
[[ $directory_inside == "$home_inside" ]] || binds=("$PWD" "$directory_inside" rw "${binds[@]}")
mounts=("$work/tmp_log:/tmp_log" ${caches:+"$work/caches:/job_caches"})
[[ " ${binds[*]} " == *" /dataset r"[ow]" "* ]] || mounts+=("$work/dataset:/dataset")
mounted=()
for ((i = 0; i < ${#binds[@]}; i += 3)); do mounted+=("${binds[i]}" "${binds[i + 1]}"); done
for i in "${writable[@]}"; do [[ " ${binds[*]} " == *" $i r"[ow]" "* ]] || mounts+=("$work/writable$i:$i"); done
for ((i = 0; i < ${#binds[@]}; i += 3)); do mounts+=("$work/links/$i:${binds[i + 1]}:${binds[i + 2]}"); done

# Prints a name or an address under which the other nodes reach the first one.
first_node() {
    local name
    name=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    getent hosts "$name" >/dev/null || name=$(sinfo --noheader --nodes="$name" --format=%o | head -n 1)
    echo "$name"
}

# Sets the variables that `task` reads.
prepare_tasks() {
    local name
    export IMGBUILD_JOB_IMAGE=$image IMGBUILD_JOB_CACHES=$caches IMGBUILD_JOB_INHERITED='' IMGBUILD_JOB_FIRST_NODE=''
    [[ $kind == reference ]] || IMGBUILD_JOB_IMAGE="unknown; the file is $(stat -L -c '%s bytes, from %y' "$image")"
    ((${SLURM_NTASKS:-2} == 1)) || IMGBUILD_JOB_FIRST_NODE=$(first_node)
    for name in "${inherited[@]}"; do
        [[ -z ${!name+set} ]] || export "IMGBUILD_VALUE_$name=${!name}" IMGBUILD_JOB_INHERITED+=" $name"
    done
}

# start OPTION... -- COMMAND...: becomes an srun that runs the command in the container.
start() {
    local srun options=() host_only
    srun=$(command -v srun)
    while [[ $1 != -- ]]; do options+=("$1") && shift; done
    shift
    mapfile -t host_only < <(host_variables "${mounted[@]}")
    prepare_launch
    unset "${host_only[@]}"
    # Open MPI dies without a word if it cannot make the directory that Slurm names, and containers have only /tmp.
    export SLURM_PMIX_TMPDIR=/tmp
    unset -f module ml _module_raw
    exec "$srun" --export=ALL "${options[@]}" "${launch[@]}" "$@"
}

# The directories that are mounted over the image's start with its files.
seed_nodes() (
    ((${#writable[@]})) || return 0
    mounts=("$work/writable:/.imgbuild-seed" "$work/tmp_log:$directory_inside") gpu=
    unset SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_TRES
    start --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --overlap --mpi=none \
        --quiet -- /bin/sh -c "$seed" seed "${writable[@]}" </dev/null
)

# Once a job is cancelled or out of time, Slurm starts no more steps, and only this node can be served.
finish() {
    local status=$?
    trap '' USR1 TERM
    if { [[ -z ${ending-} ]] && on_every_node collect_node; } || collect_node; then
        save_caches
        { [[ -z ${ending-} ]] && on_every_node clean_node; } || clean_node
        echo "job: the results are in $results" >&2
    else
        echo "job: cannot copy the results to $results; they are in $work/tmp_log on $SLURMD_NODENAME" >&2
        ((status)) || status=1
    fi
    unpin_image
    exit "$status"
}

pin_image || { echo "job: cannot give all tasks of the array one image" >&2 && exit 1; }
trap finish EXIT
trap 'ending=yes; wait; exit 143' TERM
# The time limit is near. The command goes on, and what it writes from now on is copied at the end.
trap 'on_every_node collect_node; interrupted=yes' USR1

on_every_node prepare_node || { echo "job: cannot copy the image and the data to $work" >&2 && exit 1; }
seed_nodes || { echo "job: cannot copy the image's writable directories to $work" >&2 && exit 1; }
prepare_tasks
(
    start ${mpi:+"--mpi=$mpi"} ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
        -- /bin/sh -c "$task" job "${command[@]}"
) &
step=$!
while interrupted=''; wait "$step"; status=$?; [[ -n $interrupted ]]; do :; done
exit "$status"

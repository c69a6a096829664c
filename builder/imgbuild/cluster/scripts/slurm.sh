# shellcheck shell=bash disable=SC2154,SC2034,SC2317,SC2329
# The job: copy to every node, run, and copy /tmp_log back.

: "${SLURM_JOB_ID:?submit this script with sbatch}"
results=${results:-${SCRATCH:-$SLURM_SUBMIT_DIR}/job-$SLURM_JOB_ID}
work=${SLURM_TMPDIR:-${TMPDIR:-/tmp}}
[[ -d $work && $work != *[,:\"\'\`\$\\]* ]] || work=/tmp
work=$(mktemp -u "$work/job-$SLURM_JOB_ID.XXXXXXXX")

# Runtimes cannot mount every path. So they get links with plain names, and an awkward directory gets another place.
place_for() { if [[ $1 == / || $1 == *[,:\"\'\`\$\\$'\n']* ]]; then echo "$2"; else echo "$1"; fi; }
home=${home:-$work/home}
home_inside=$(place_for "$home" /home/job)
directory_inside=$(place_for "$PWD" /workdir)
binds=("$results" /final_log rw "${binds[@]}")
[[ $directory_inside == "$home_inside" ]] || binds=("$PWD" "$directory_inside" rw "${binds[@]}")
mounts=("$work/tmp_log:/tmp_log")
[[ " ${binds[*]} " == *" /dataset r"[ow]" "* ]] || mounts+=("$work/dataset:/dataset")
for i in "${!writable[@]}"; do mounts+=("$work/writable$i:${writable[i]}"); done
for ((i = 0; i < ${#binds[@]}; i += 3)); do mounts+=("$work/links/$i:${binds[i + 1]}:${binds[i + 2]}"); done

prepare_node() {
    # Where TMPDIR is shared, the first node does it for all.
    mkdir -m 700 "$work" 2>/dev/null || { [[ -O $work && ! -L $work ]] && return; } || mkdir "$work" || return
    mkdir -p "$work"/{dataset,tmp_log,links} "$home" "$results" && ln -s "$home" "$work/links/home" || return
    for i in "${!writable[@]}"; do mkdir "$work/writable$i" || return; done
    for ((i = 0; i < ${#binds[@]}; i += 3)); do
        ls -d "${binds[i]}" >/dev/null && ln -s "${binds[i]}" "$work/links/$i" || return
    done
    if [[ $kind == reference ]]; then fetch_image; else cp "$image" "$work/image"; fi || return
    if [[ -d $stage ]]; then stage+=/.; fi
    [[ -z $stage ]] || cp -RH --preserve=timestamps "$stage" "$work/dataset/"
}

# Ranks on other nodes may have used the same names, so each of those nodes gets a directory.
collect_node() {
    local to=$results
    ((${SLURM_NODEID:-0} == 0)) || to+=/$SLURMD_NODENAME
    [[ -n $(ls -A "$work/tmp_log" 2>/dev/null) ]] || return 0
    mkdir -p "$to" && find "$work/tmp_log" -mindepth 1 -maxdepth 1 -exec cp -Rfu --preserve=timestamps -t "$to" {} +
}

clean_node() {
    chmod -R u+rwX "$work" 2>/dev/null
    rm -rf "$work"
}

on_every_node() {
    local script
    script=$(declare -p image kind home stage results work binds writable)
    srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --overlap --mpi=none \
        --export=ALL --quiet bash -c "$script; $(declare -f "$1" fetch_image); $1"
}

# Once a job is cancelled or out of time, Slurm starts no more steps, and only this node can be served.
finish() {
    local status=$?
    trap '' USR1 TERM
    if { [[ -z ${ending-} ]] && on_every_node collect_node; } || collect_node; then
        { [[ -z ${ending-} ]] && on_every_node clean_node; } || clean_node
        echo "job: the results are in $results" >&2
    else
        echo "job: cannot copy the results to $results; they are in $work/tmp_log on $SLURMD_NODENAME" >&2
        ((status)) || status=1
    fi
    exit "$status"
}

trap finish EXIT
trap 'ending=yes; wait; exit 143' TERM
# The time limit is near. The command goes on, and what it writes from now on is copied at the end.
trap 'on_every_node collect_node; interrupted=yes' USR1

on_every_node prepare_node || { echo "job: cannot copy the image and the data to $work" >&2 && exit 1; }
prepare_launch
(
    srun=$(command -v srun)
    unset "${host_only[@]}"
    # Open MPI dies without a word if it cannot make the directory that Slurm names, and containers have only /tmp.
    export SLURM_PMIX_TMPDIR=/tmp
    unset -f module ml _module_raw
    exec "$srun" --export=ALL ${mpi:+"--mpi=$mpi"} ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
        "${launch[@]}" "${command[@]}"
) &
step=$!
while interrupted=''; wait "$step"; status=$?; [[ -n $interrupted ]]; do :; done
exit "$status"

# shellcheck shell=bash disable=SC2317,SC2329
# What `submit` does on the login node. One function is called at a time, and prints its answer with `say`.
#
# In the remote directory:
#   images/NAME-DIGEST.KIND, data/NAME-DIGEST   complete, and never changed
#   incoming/NAME-DIGEST.TOKEN/                 a transfer that is running or was cut
#   needs/TOKEN                                 what one submission uses; its last line names the job

say() { printf '\0imgbuild-says\0%s' "$@"; }
fail() { echo "$1" >&2 && exit 1; }

# survey DIRECTORY: gives the home, the remote directory, the processor, the cluster's name and its runtimes.
survey() {
    local directory=${1:-${SCRATCH:-$HOME}/imgbuild} runtimes='' cluster
    command -v sbatch >/dev/null || fail "sbatch: command not found"
    command -v rsync >/dev/null || fail "rsync: command not found"
    cluster=$(scontrol show config) || exit
    if srun --help 2>&1 | grep -e --container-image >/dev/null; then runtimes=pyxis; fi
    found() { command -v apptainer || command -v singularity; }
    if { found || { { module load apptainer || module load singularity; } && found; }; } &>/dev/null; then
        runtimes+=" apptainer"
    fi
    case $directory in \~ | \~/*) directory=$HOME${directory#\~} ;; /*) ;; *) directory=$PWD/$directory ;; esac
    mkdir -p -- "$directory" && cd -- "$directory" && (umask 077 && mkdir -p images data incoming needs) || exit
    cluster=$(sed -n 's/^ClusterName *= //p' <<<"$cluster")
    prune "$cluster"
    say "$HOME" "$directory" "$(uname -m)" "$cluster" "$runtimes"
}

# newest PREFIX SUFFIX: lists the paths with a digest between the two, most recently used first.
newest() {
    # shellcheck disable=SC2010  # These names are plain.
    ls -dt -- "$1"-* 2>/dev/null | grep -x "${1//./\\.}-[0-9a-f]\{64\}$2"
}

# receive DIRECTORY TOKEN PATH SIZE: gives nothing if PATH is there. Otherwise, the directory to send it to,
# and those in which rsync may find parts of it. SIZE is that of a file, and 0 for a directory.
receive() {
    local path=$3 size=$4 name=${3#*/} old target basis part
    cd -- "$1" && echo "$path" >>"needs/$2" || exit
    [[ ! -e $path ]] || { touch -c "$path"; return 0; }
    [[ $name =~ ^(.*)-[0-9a-f]{64}(.*)$ ]] && target=incoming/${name%"${BASH_REMATCH[2]}"}.$2
    old=$(newest "${path%/*}/${BASH_REMATCH[1]}" "${BASH_REMATCH[2]}" | head -n 1)
    local cut=()
    while read -r part; do cut+=("$part"); done < <(newest "incoming/${BASH_REMATCH[1]}" '\..*' | head -n 10)
    mkdir -p "$target/new" "$target/old" || exit
    if ((size == 0)); then
        say "$target/new" "${cut[@]/%//new}" ${old:+"$old"}
        return
    fi
    # The largest piece that has arrived, continued with the rest of the last version.
    basis=$target/old/$name
    part=$( ((${#cut[@]} == 0)) || find "${cut[@]/%//new}" -type f -printf '%s %p\n' 2>/dev/null | sort -rn | head -n 1)
    if [[ -n $part && -n $old ]]; then
        { head -c "${part%% *}" "${part#* }" && tail -c "+$((${part%% *} + 1))" "$old"; } >"$basis" 2>/dev/null
    elif [[ -n $part$old ]]; then
        ln "${part#* }$old" "$basis" 2>/dev/null || ln -s "$PWD/${part#* }$old" "$basis"
    fi
    say "$target/new" "$target/old"
}

# has DIRECTORY PATH
has() { [[ ! -e $1/$2 ]] || say yes; }

# accept DIRECTORY INCOMING PATH: gives what has arrived its final name, once it is on the disk.
accept() {
    local from=$2
    cd -- "$1" || exit
    [[ $3 == data/* ]] || from+=/${3#*/}
    if [[ ! -e $3 ]]; then
        find "$from" -type f -links 1 -exec sync -- {} + && touch "$from" && mv -T "$from" "$3" || [[ -e $3 ]] || exit
    fi
    remove "${2%.*}".*
}

# abandon DIRECTORY TOKEN [everything]: after a failure. What has arrived stays for the next try, unless it must go.
abandon() {
    cd -- "$1" || exit
    rm -rf "needs/$2" incoming/*."$2"/old
    [[ -z ${3-} ]] || remove incoming/*."$2"
}

remove() {
    find "$@" -type d ! -perm -u=w -exec chmod u+w {} + 2>/dev/null
    rm -rf -- "$@"
}

# prune CLUSTER: keeps what a job still needs, and the two versions of each name that were used last, for 30 days.
prune() {
    local records=(needs/*) record jobs last path needed=''
    jobs=$(squeue --all --noheader --format=%F --user="$UID") || return 0
    for record in "${records[@]}"; do
        read -ra last < <(tail -n 1 "$record" 2>/dev/null)
        if [[ ${last[0]-} != job ]]; then # It is being sent, or its sender was killed.
            find "$record" -mtime +1 -delete
        elif [[ ${last[1]} != "$1" || ! -O $record ]]; then # We cannot see that queue.
            find "$record" -mtime +90 -delete
        elif ! grep -qx "${last[2]}" <<<"$jobs"; then
            rm -f "$record"
        fi 2>/dev/null
    done
    needed=$(find needs -type f -exec cat {} +) || return 0
    for path in images/* data/*; do
        [[ -O $path && $path =~ ^(.*)-[0-9a-f]{64}(.*)$ ]] || continue
        ! grep -qxF "$path" <<<"$needed" || continue
        if ! newest "${BASH_REMATCH[@]:1}" | head -n 2 | grep -qxF "$path" || [[ $(find "$path" -prune -mtime +30) ]]; then
            # The rename takes it away whole.
            mv -T "$path" "incoming/old.$$" && remove "incoming/old.$$"
        fi
    done
    for path in incoming/*; do
        [[ ! -O $path || $(find "$path" -ctime -1 -print -quit) ]] || remove "$path"
    done
}

# submit DIRECTORY TOKEN CLUSTER WHERE SCRIPT: submits from WHERE, and gives the job's number and its cluster.
submit() {
    local answer
    answer=$(cd -- "$4" && printf '%s\n' "$5" | sbatch --parsable) || exit
    [[ $answer =~ ^([0-9]+)(\;(.*))?$ || ${answer##*$'\n'} =~ ^([0-9]+)(\;(.*))?$ ]] || fail "$answer"
    local job=${BASH_REMATCH[1]} cluster=${BASH_REMATCH[3]:-$3}
    say "$job" "${BASH_REMATCH[3]}"
    cd -- "$1" && echo "job $cluster $job" >>"needs/$2" && prune "$3"
    return 0
}

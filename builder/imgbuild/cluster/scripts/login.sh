# shellcheck shell=bash disable=SC2317,SC2329
# What `submit` does on the login node. One function is called at a time, and gives its result with `answer`.
#
# In the remote directory, each readable by its owner alone:
#   images/NAME-DIGEST.KIND, data/NAME-DIGEST, projects/NAME-DIGEST
#                                 complete, and never changed. KIND is sif, sqsh, or top for what goes over one of those
#   incoming/NAME-DIGEST.TOKEN/   a transfer that is running or was cut
#   needs/TOKEN                   what one submission uses; its last line names the job
#   variables/TOKEN               the values of its variables

answer() { printf '\0imgbuild-says\0%s' "$@"; }

# survey DIRECTORY RUNTIMES VARIABLES: changes nothing. Gives the home, the remote directory, the processor, the
# cluster's name, those of the runtimes that it has, and those of the variables that it lacks.
survey() {
    local directory=${1:-${SCRATCH:-$HOME}/imgbuild} cluster name runtimes='' unset=''
    command -v rsync >/dev/null || { echo "rsync: command not found" >&2 && exit 1; }
    cluster=$(cluster_name) || exit
    for name in $3; do printenv "$name" >/dev/null || unset+=" $name"; done
    for name in $2; do ! "has_$name" || runtimes+=" $name"; done
    case $directory in \~ | \~/*) directory=$HOME${directory#\~} ;; /*) ;; *) directory=$PWD/$directory ;; esac
    answer "$HOME" "$directory" "$(uname -m)" "$cluster" "$runtimes" "$unset"
}

# open_store DIRECTORY CLUSTER
open_store() {
    mkdir -p -- "$1" && cd -- "$1" && (umask 077 && mkdir -p images data projects incoming needs variables) || exit
    prune "$2"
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
        answer "$target/new" "${cut[@]/%//new}" ${old:+"$old"}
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
    answer "$target/new" "$target/old"
}

# has DIRECTORY PATH
has() { [[ ! -e $1/$2 ]] || answer yes; }

# takes_top RUNTIME LOWER TOP ID REMOVED
takes_top() { ! "$1_takes_top" "${@:2}" || answer yes; }

# can_make DIRECTORY: whether it can be written, or else the nearest one above it.
can_make() {
    local path=$1
    until [[ -e ${path:-/} ]]; do path=${path%/*}; done
    [[ ! -d ${path:-/} || ! -w ${path:-/} ]] || answer yes
}

# accept DIRECTORY INCOMING PATH: gives what has arrived its final name, once it is on the disk.
accept() {
    local from=$2
    cd -- "$1" || exit
    [[ $3 != images/* ]] || from+=/${3#*/}
    if [[ ! -e $3 ]]; then
        find "$from" -type f -links 1 -exec sync -- {} + && touch "$from" && mv -T "$from" "$3" || [[ -e $3 ]] || exit
    fi
    remove "${2%.*}".*
}

# abandon DIRECTORY TOKEN [everything]: after a failure. What has arrived stays for the next try, unless it must go.
abandon() {
    cd -- "$1" || exit
    rm -rf "needs/$2" "variables/$2" incoming/*."$2"/old
    [[ -z ${3-} ]] || remove incoming/*."$2"
}

remove() {
    find "$@" -type d ! -perm -u=w -exec chmod u+w {} + 2>/dev/null
    rm -rf -- "$@"
}

# prune CLUSTER: keeps what a job still needs, and the two versions of each name that were used last, for 30 days.
prune() {
    local record jobs mark cluster job path queued=()
    # The records are read before the queue, which therefore has every job that they name, unless it has ended.
    for record in needs/*; do
        read -r mark cluster job < <(tail -n 1 "$record" 2>/dev/null)
        if [[ $mark != job ]]; then # It is being sent, or its sender was killed.
            find "$record" -mtime +1 -delete
        elif [[ $cluster != "$1" || ! -O $record ]]; then # We cannot see that queue.
            find "$record" -mtime +90 -delete
        else
            queued+=("$job $record")
        fi 2>/dev/null
    done
    jobs=$(queued_jobs) || return 0
    for record in "${queued[@]}"; do grep -qx "${record%% *}" <<<"$jobs" || rm -f "${record#* }"; done
    for path in variables/*; do [[ ! -O $path || -e needs/${path#*/} ]] || rm -f "$path"; done
    for path in images/* data/* projects/*; do
        [[ -O $path && $path =~ ^(.*)-[0-9a-f]{64}(.*)$ ]] || continue
        ! is_needed "$path" || continue
        ! newest "${BASH_REMATCH[@]:1}" | head -n 2 | grep -qxF "$path" || [[ $(find "$path" -prune -mtime +30) ]] || continue
        # The rename takes it away whole. A submission that has found it a moment ago has said so by now.
        mv -T "$path" "incoming/old.$$" || continue
        ! is_needed "$path" || mv -T "incoming/old.$$" "$path"
        remove "incoming/old.$$"
    done
    for path in incoming/*; do
        [[ ! -O $path || $(find "$path" -ctime -1 -print -quit) ]] || remove "$path"
    done
}

# is_needed PATH: also true if the records cannot be read.
is_needed() {
    grep -rqsxF -e "$1" needs
    (($? != 1))
}

# sizes FILE...: gives 0 for one that does not exist.
sizes() {
    local file
    for file; do answer "$(wc -c 2>/dev/null <"$file" || echo 0)"; done
}

# submit DIRECTORY TOKEN CLUSTER WHERE VALUES NAMES SCRIPT OPTION...: submits from WHERE. The variables with these NAMES
# move from the environment to the file of values. Gives the job's number, and its cluster if that is another.
submit() {
    local imgbuild_name imgbuild_values=$5 imgbuild_said
    cd -- "$1" && : >>"needs/$2" || exit
    for imgbuild_name in $6; do
        printenv "$imgbuild_name" >/dev/null || continue
        # shellcheck disable=SC2016
        imgbuild_values+=$(printf '\n[[ -n ${%s+set} ]] || export %s=%q' "$imgbuild_name" "$imgbuild_name" "${!imgbuild_name}")
        export -n "${imgbuild_name?}"
    done
    [[ -z $5$6 ]] || (umask 077 && printf '%s\n' "$imgbuild_values" >"variables/$2" && sync "variables/$2") || exit
    imgbuild_said=$(cd -- "$4" && queue_job "${@:7}") || exit
    local job=${imgbuild_said% *} cluster=${imgbuild_said#* }
    answer "$job" "$cluster"
    echo "job ${cluster:-$3} $job" >>"needs/$2" && prune "$3"
    return 0
}

# shellcheck shell=bash disable=SC2317,SC2329
# What `submit` does on the login node. One function is called at a time, and gives its result with `answer`.
#
# In the remote directory, each readable by its owner alone:
#   images/NAME-DIGEST.KIND, data/NAME-DIGEST, projects/NAME-DIGEST
#                                 complete, and never changed. KIND is sif, sqsh, or top for what goes over one of those
#   incoming/NAME-DIGEST.TOKEN/   a transfer that is running or was cut
#   needs/TOKEN                   what one submission uses; its last line names the job
#   variables/TOKEN               the values of its variables
#   records/TOKEN/                record.json; job, with its number; script.gz and options, to run it again; task-N, with
#                                 what each task has noted; and needs, moved here once the job has ended
#   cache/                        the jobs' ~/.cache
source ./prune.sh

answer() { printf '\0imgbuild-says\0%s' "$@"; }

# Reads calls, each as its size and then that many bytes of gzip. The last two answers are its status and its errors.
serve() {
    local imgbuild_size imgbuild_call imgbuild_errors
    # Without a limit of its own, read would obey a site's TMOUT.
    while read -r -t 9999999 imgbuild_size && imgbuild_call=$(head -c "$imgbuild_size" | gzip -dc); do
        { imgbuild_errors=$(exec 2>&1 >&3 3>&- </dev/null && eval "$imgbuild_call"); } 3>&1
        answer "$?" "$imgbuild_errors"
        printf '\0imgbuild-ends\0'
    done
}

# remote_directory DIRECTORY: prints its absolute path.
remote_directory() {
    local directory=${1:-${SCRATCH:-$HOME}/imgbuild}
    case $directory in \~ | \~/*) directory=$HOME${directory#\~} ;; /*) ;; *) directory=$PWD/$directory ;; esac
    printf %s "$directory"
}

locate() { answer "$(remote_directory "$1")"; }

# survey DIRECTORY RUNTIMES VARIABLES: changes nothing. Gives the home, the remote directory, the processor, the
# cluster's name and its limit for arrays, those of the runtimes that it has, and those of the variables that it lacks.
survey() {
    local settings name runtimes='' unset=''
    command -v rsync >/dev/null || { echo "rsync: command not found" >&2 && exit 1; }
    settings=$(slurm_settings) || exit
    for name in $3; do printenv "$name" >/dev/null || unset+=" $name"; done
    for name in $2; do ! "has_$name" || runtimes+=" $name"; done
    answer "$HOME" "$(remote_directory "$1")" "$(uname -m)" "${settings% *}" "${settings#* }" "$runtimes" "$unset"
}

# open_store DIRECTORY TOKEN CLUSTER KILOBYTES PATH SIZE...: gives for each PATH what `receive` prints.
open_store() {
    local parcels=("${@:5}") places i
    mkdir -p -- "$1" && cd -- "$1" && (umask 077 && mkdir -p images data projects incoming needs variables records) || exit
    for ((i = 0; i < $# - 4; i += 2)); do echo "${parcels[i]}"; done >>"needs/$2" || exit
    for ((i = 0; i < $# - 4; i += 2)); do
        # Room is made before something large arrives, and again afterwards.
        if [[ ! -e ${parcels[i]} ]] && [[ ${parcels[i]} == data/* || ${parcels[i + 1]} -gt 1000000 ]]; then
            prune "$3" "$4" 2
            rm -f pruned
            break
        fi
    done
    for ((i = 0; i < $# - 4; i += 2)); do
        places=$(receive "$2" "${parcels[@]:i:2}") && answer "$places" || exit
    done
}

# receive TOKEN PATH SIZE: prints nothing if PATH is there. Otherwise, the directory to send it to,
# and those in which rsync may find parts of it. SIZE is that of a file, and 0 for a directory.
receive() {
    local path=$2 size=$3 name=${2#*/} old target basis part
    [[ ! -e $path ]] || { touch -c "$path"; return 0; }
    [[ $name =~ ^(.*)-[0-9a-f]{64}(.*)$ ]] && target=incoming/${name%"${BASH_REMATCH[2]}"}.$1
    old=$(newest "${path%/*}/${BASH_REMATCH[1]}" "${BASH_REMATCH[2]}" | head -n 1)
    local cut=()
    while read -r part; do cut+=("$part"); done < <(newest "incoming/${BASH_REMATCH[1]}" '\..*' | head -n 10)
    mkdir -p "$target/new" "$target/old" || exit
    if ((size == 0)); then
        printf '%s\n' "$target/new" "${cut[@]/%//new}" ${old:+"$old"}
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
    printf '%s\n' "$target/new" "$target/old"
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
    rm -rf "needs/$2" "variables/$2" "records/$2" incoming/*."$2"/old
    [[ -z ${3-} ]] || remove incoming/*."$2"
}

# sizes FILE...: gives 0 for one that does not exist.
sizes() {
    local file
    for file; do answer "$(wc -c 2>/dev/null <"$file" || echo 0)"; done
}

# submit DIRECTORY TOKEN CLUSTER KILOBYTES RECORD SCRIPT VALUES WHERE NAMES OPTION...: submits from WHERE. The variables
# with these NAMES move from the environment to the file of values.
submit() {
    local imgbuild_name imgbuild_values=$7
    cd -- "$1" && : >>"needs/$2" || exit
    for imgbuild_name in $9; do
        printenv "$imgbuild_name" >/dev/null || continue
        # shellcheck disable=SC2016
        imgbuild_values+=$(printf '\n[[ -n ${%s+set} ]] || export %s=%q' "$imgbuild_name" "$imgbuild_name" "${!imgbuild_name}")
        export -n "${imgbuild_name?}"
    done
    [[ -z $7$9 ]] || (umask 077 && printf '%s\n' "$imgbuild_values" >"variables/$2" && sync "variables/$2") || exit
    queue_recorded "${@:2:5}" "${@:8}"
}

# queue_recorded TOKEN CLUSTER KILOBYTES RECORD SCRIPT WHERE NAMES OPTION...: gives the job's number, and its cluster if
# that is another.
queue_recorded() {
    local imgbuild_said
    if ! (umask 077 && mkdir "records/$1" && cd "records/$1" && printf '%s\n' "$4" >record.json &&
        printf '%s\n' "$5" | gzip >script.gz && printf '%s\0' "${@:6}" >options) ||
        ! imgbuild_said=$(cd -- "$6" && queue_job "$5" "${@:8}"); then
        rm -rf "needs/$1" "variables/$1" "records/$1"
        exit 1
    fi
    local job=${imgbuild_said% *} cluster=${imgbuild_said#* }
    answer "$job" "$cluster"
    echo "$imgbuild_said" >"records/$1/job"
    echo "job ${cluster:-$2} $job" >>"needs/$1" && prune_in_time "$2" "$3"
    return 0
}

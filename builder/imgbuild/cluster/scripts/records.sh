# shellcheck shell=bash disable=SC2317,SC2329
# What `jobs` does on the login node. login.sh describes the remote directory.
source ./login.sh

# list_records DIRECTORY [TOKEN]: gives the cluster's name, the time, the tokens of jobs that may still be queued, what
# Slurm knows of the user's jobs, and then each line of each record's files, after its path and a NUL.
list_records() {
    local cluster queue='' other
    cluster=$(cluster_name) || exit
    cd -- "$1/records" 2>/dev/null || { answer "$cluster" 0 '' '' '' && return; }
    while read -r other; do
        [[ $other != "$cluster" ]] || other=""
        queue+=$(task_table "$other")$'\n' || exit
    done < <(cat "../needs/${2-}"* 2>/dev/null | sed -n 's/^job \([^ ]*\) .*/\1/p' | sort -u)
    answer "$cluster" "$(date +%s)" "$(ls ../needs)" "$queue" ''
    find "${2:-.}" -type f \( -name record.json -o -name 'task-*' -o -name job -o -name cancelled \) -exec grep -aHZ '' {} + 2>/dev/null
    return 0
}

# accounted CLUSTER JOBS: gives nothing at a site without accounting.
accounted() { answer "$(accounted_tasks "$@" 2>/dev/null)"; }

# add_notes DIRECTORY FILE TEXT...
add_notes() {
    cd -- "$1/records" && shift || exit
    while (($#)); do { echo "$2" >>"$1"; } 2>/dev/null; shift 2; done
}

# cancel DIRECTORY TOKEN CLUSTER JOB: the mark keeps --resume from queuing it again.
cancel() {
    [[ $4 == *_* ]] || { echo yes >"$1/records/$2/cancelled"; } 2>/dev/null
    cancel_job "$3" "$4"
}

# show_logs FILE...: with a line before each, if there are several.
show_logs() {
    local file
    for file; do
        (($# == 1)) || echo "==> $file <=="
        cat -- "$file" || echo "The log has been removed or moved." >&2
    done
}

# list_written DIRECTORY...: gives for each its files and links, as SIZE TIME PATH with a NUL after each.
# Other jobs' directories are left out. A file stands for itself.
list_written() {
    local top
    for top; do
        answer ''
        if [[ -d $top ]]; then
            find "$top/." -mindepth 1 -type d \( -name '.imgbuild-*' -o \( -name 'job-*' -exec test -e {}/.imgbuild-job \; \) \) \
                -prune -o \( \( -type f -o -type l \) -printf '%s %T@ %P\0' \)
        else
            find -H "$top" -type f -printf '%s %T@ \0'
        fi 2>/dev/null
    done
    return 0
}

# write_entry DIRECTORY TOKEN WORD...: gives a script that runs these words once, with Slurm as the login has it.
write_entry() {
    local script
    script=$(mktemp "$1/records/$2/enter.XXXXXX") || exit
    # shellcheck disable=SC2016
    { echo 'rm -f "$0"' && declare -p PATH "${!SLURM@}" "${!LD_@}" "${!KRB5@}" && printf '%q ' exec "${@:3}"; } >"$script" || exit
    answer "$script"
}

# rerun DIRECTORY TOKEN CLUSTER KILOBYTES OLD-TOKEN RECORD ARRAY: gives nothing if what the old job needs is gone.
rerun() {
    local imgbuild_path imgbuild_needs imgbuild_words imgbuild_script
    cd -- "$1" || exit
    imgbuild_needs=$(cat "needs/$5" 2>/dev/null || cat "records/$5/needs" 2>/dev/null) || return 0
    imgbuild_needs=$(grep -v '^job ' <<<"$imgbuild_needs" | tee "needs/$2")
    for imgbuild_path in $imgbuild_needs; do
        [[ -e $imgbuild_path ]] || { rm -f "needs/$2" && return 0; }
        touch -c "$imgbuild_path"
    done
    [[ ! -e variables/$5 ]] || cp -p "variables/$5" "variables/$2" || exit
    imgbuild_script=$(gzip -dc "records/$5/script.gz") && mapfile -d '' imgbuild_words <"records/$5/options" || exit
    # shellcheck disable=SC2086,SC2163
    [[ -z ${imgbuild_words[1]} ]] || export -n ${imgbuild_words[1]}
    queue_recorded "$2" "$3" "$4" "$6" "${imgbuild_script//$5/$2}" "${imgbuild_words[@]}" ${7:+"--array=$7"}
}

# clean DIRECTORY [frees]: gives the kilobytes of each part before and after.
clean() {
    local cluster
    cluster=$(cluster_name) && cd -- "$1" || exit
    stored
    if [[ -n ${2-} ]]; then
        prune "$cluster" 0 0
        remove incoming/*/old
        [[ -n $(ls needs) || ! -d cache ]] || { mv cache "incoming/cache.$$" && remove "incoming/cache.$$"; }
    fi
    stored
}

stored() { answer "$(du -sk images projects data cache incoming 2>/dev/null)"; }

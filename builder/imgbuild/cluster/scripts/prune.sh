# shellcheck shell=bash disable=SC2317,SC2329
# What leaves the remote directory, which is the current one. login.sh describes it.

remove() {
    find "$@" -type d ! -perm -u=w -exec chmod u+w {} + 2>/dev/null
    rm -rf -- "$@"
}

# newest PREFIX SUFFIX: lists the paths with a digest between the two, most recently used first.
newest() {
    # shellcheck disable=SC2010  # These names are plain.
    ls -dt -- "$1"-* 2>/dev/null | grep -x "${1//./\\.}-[0-9a-f]\{64\}$2"
}

# prune CLUSTER KILOBYTES VERSIONS: keeps what queued jobs need; for 30 days what ended ones need, as far as that fits;
# and so many of each name's last versions, until they have been unused for 30 days.
prune() {
    local path
    local -A recorded
    note_ended_jobs "$1" || return 0
    release_records "$2"
    while read -r path; do recorded[$path]=yes; done < <(cat records/*/needs 2>/dev/null)
    for path in variables/*; do [[ ! -O $path || -e needs/${path#*/} || -e records/${path#*/}/needs ]] || rm -f "$path"; done
    for path in images/* data/* projects/*; do
        [[ -O $path && -z ${recorded[$path]-} && $path =~ ^(.*)-[0-9a-f]{64}(.*)$ ]] || continue
        ! is_needed "$path" || continue
        ! newest "${BASH_REMATCH[@]:1}" | head -n "$3" | grep -qxF "$path" || [[ $(find "$path" -prune -mtime +30) ]] || continue
        # The rename takes it away whole. A submission that has found it a moment ago has said so by now.
        mv -T "$path" "incoming/old.$$" || continue
        ! is_needed "$path" || mv -T "incoming/old.$$" "$path"
        remove "incoming/old.$$"
    done
    for path in incoming/*; do
        [[ ! -O $path || $(find "$path" -ctime -1 -print -quit) ]] || remove "$path"
    done
    date +%s >pruned
}

# note_ended_jobs CLUSTER: fails if the queue cannot be read.
note_ended_jobs() {
    local record jobs mark cluster job queued=()
    # The records are read before the queue, which therefore has every job that they name, unless it has ended.
    for record in needs/*; do
        read -r mark cluster job < <(tail -n 1 "$record" 2>/dev/null)
        if [[ $mark != job ]]; then # It is being sent, or its sender was killed.
            find "$record" -mtime +1 -delete
        elif [[ $cluster != "$1" || ! -O $record ]]; then # We cannot see that queue.
            find "$record" -mtime +90 -delete
        else
            queued+=("$job ${record#*/}")
        fi 2>/dev/null
    done
    jobs=$'\n'$(queued_jobs)$'\n' || return
    for record in "${queued[@]}"; do
        [[ $jobs != *$'\n'"${record%% *}"$'\n'* ]] || continue
        record=${record#* }
        { [[ -d records/$record ]] && touch -c "needs/$record" && mv "needs/$record" "records/$record/needs"; } 2>/dev/null ||
            rm -f "needs/$record"
    done
}

# release_records KILOBYTES: the oldest jobs give up what they need. A file that several have counts for the newest.
release_records() {
    local list lists=() path size total=0
    local -A sizes
    find records -mindepth 2 -maxdepth 2 -name needs -mtime +30 -delete
    find records -mindepth 1 -maxdepth 1 -mtime +365 -exec rm -rf {} +
    # shellcheck disable=SC2012  # These names are plain.
    while read -r list; do [[ ! -f ${list%/*}/needs ]] || lists+=("${list%/*}/needs"); done < <(ls -t records/*/job 2>/dev/null)
    ((${#lists[@]})) || return 0
    (($1 == 0)) || while read -r size path; do sizes[$path]=$size; done < <(
        grep -hv '^job ' "${lists[@]}" | tr '\n' '\0' | du -sk --files0-from=- 2>/dev/null
    )
    for list in "${lists[@]}"; do
        while read -r path; do total=$((total + ${sizes[$path]:-0})) && sizes[$path]=0; done <"$list"
        ((total < $1)) || rm -f "$list"
    done
}

# is_needed PATH: by a queued job. Also true if the records cannot be read.
is_needed() {
    grep -rqsxF -e "$1" needs
    (($? != 1))
}

# prune_in_time CLUSTER KILOBYTES: small submissions share one pruning in an hour, since it reads every version's files.
prune_in_time() { [[ $2 != 0 && $(find pruned -mmin -60 2>/dev/null) ]] || prune "$@" 2; }

# shellcheck shell=bash
# Copying a node's /tmp_log to the results, and back to a node when the job is requeued.
#
# Each node of a job appends to a record in RESULTS/.imgbuild-copies, so that its copies can be told from other files.
# An entry is "SOURCE COPY PREFIX PATH": /tmp_log/PATH, in the version SOURCE, was copied to RESULTS/PREFIXPATH, which
# then had the version COPY. A SOURCE of - says that the job has deleted the file. The last entry of a path counts.
source ./launch.sh
source ./files.sh

# source_versions DIRECTORY: prints "VERSION PATH" for each file. A version starts with the size.
source_versions() { list_files "$1" %s:%y:%i:%C@; }

# copy_versions DIRECTORY <PATHS: prints "VERSION PATH" for each that exists.
copy_versions() (cd -- "$1" && each stat --printf "$(copy_version_format) %n\0" -- 2>/dev/null)

# A scheduler that moves the results without their times redefines this.
copy_version_format() { echo %s:%.9Y; }

# entries RECORD: prints the last entry of each path that the job has not deleted.
entries() {
    local entry
    local -A last
    [[ -f $1 ]] || return 0
    while IFS= read -r -d '' entry; do
        [[ $entry != ?*\ ?*\ ?*/\ ?* ]] || last[./${entry#* * * }]=$entry
    done <"$1"
    for entry in "${last[@]}"; do [[ $entry == '- '* ]] || as_list "$entry"; done
}

# append RECORD ENTRY...: the first NUL ends whatever a full disk has cut short.
append() { (($# == 1)) || { mkdir -p -- "${1%/*}" && as_list '' "${@:2}" >>"$1"; }; }

# copies_in RECORD...: prints "VERSION PATH" for every copy that these have ever made, with its path in the results.
copies_in() { cat -- "$@" 2>/dev/null | LC_ALL=C sed -zn 's/^[^ ]* \([^ ]* [^ ]*\) /\1/p'; }

# collect FROM RESULTS RECORD PREFIX ASIDE: copies what is new to RESULTS/PREFIX. If a file that was written there
# directly has the name, the copy goes to RESULTS/ASIDE. That is printed.
# Fails unless every file has a whole copy.
collect() {
    local from=$1 record=$3 usual=$4 entry path prefix is_listed='' changed=() deleted=() batch=() size=0 left
    local -A sources prefixes
    while IFS= read -r -d '' entry; do
        path=./${entry#* * * } prefix=${entry#* * }
        sources[$path]=${entry%% *} prefixes[$path]=${prefix%% *}
    done < <(entries "$record")
    while IFS= read -r -d '' entry; do
        [[ -n $entry ]] || { is_listed=yes && continue; }
        path=./${entry#* }
        [[ ${sources[$path]-} == "${entry%% *}" ]] || changed+=("${entry%% *} ${prefixes[$path]:-$usual} ${entry#* }")
        sources[$path]=present
    done < <(source_versions "$from" && as_list '')
    # Small files come first, since a SIGKILL or a full disk may come before a large one is whole.
    left=${#changed[@]}
    while IFS= read -r -d '' entry; do
        if ((${#batch[@]} && ${entry%%:*} > 1 << 20 && (${entry%%:*} > size || size > 64 << 20))); then
            ! copy_batch "$@" "${batch[@]}" || left=$((left - ${#batch[@]}))
            batch=() size=0
        fi
        batch+=("$entry") size=$((size + ${entry%%:*}))
    done < <(as_list "${changed[@]}" | LC_ALL=C sort -zn)
    ((${#batch[@]} == 0)) || ! copy_batch "$@" "${batch[@]}" || left=$((left - ${#batch[@]}))
    [[ -n $is_listed ]] || return
    for path in "${!sources[@]}"; do [[ ${sources[$path]} == present ]] || deleted+=("- - ./ ${path#./}"); done
    append "$record" "${deleted[@]}" && ((left == 0))
}

# copy_batch FROM RESULTS RECORD PREFIX ASIDE "SOURCE PREFIX PATH"...
copy_batch() {
    local staging=$2/.imgbuild-partial-${3##*/} batch=("${@:6}") status
    as_list "${batch[@]#* * }" | copy_into "$1" "$staging" && sync -f "$staging" && place_batch "$staging" "${@:2}"
    status=$?
    rm -rf -- "$staging"
    return "$status"
}

# place_batch STAGING RESULTS RECORD PREFIX ASIDE "SOURCE PREFIX PATH"...: gives whole copies their names.
place_batch() {
    local staging=$1 results=$2 record=$3 usual=$4 aside=$5 batch=("${@:6}") entry path prefix found other
    local new=() singly=()
    local -A whole present ours others
    while IFS= read -r -d '' entry; do whole[./${entry#* }]=${entry%% *}; done < <(
        as_list "${batch[@]#* * }" | copy_versions "$staging"
    )
    while IFS= read -r -d '' entry; do present[${entry#* }]=$entry; done < <(
        for entry in "${batch[@]#* }"; do as_list "${entry/ /}"; done | copy_versions "$results"
    )
    while IFS= read -r -d '' entry; do ours[$entry]=yes; done < <(copies_in "$record")
    for entry in "${batch[@]}"; do
        path=${entry#* * } prefix=${entry#* } prefix=${prefix%% *}
        found=${present[$prefix$path]:-none}
        if [[ ${entry%% *} == *:d:* && -d $results/$prefix$path ]]; then
            rmdir -- "$staging/$path"
        elif [[ -n ${ours[$found]-} ]]; then
            singly+=("none $prefix $path")
        else
            if [[ $found != none && -z ${others[read]-} ]]; then
                while IFS= read -r -d '' other; do others[$other]=yes; done < <(copies_in "${record%/*}"/* && as_list read)
            fi
            if [[ -z ${others[$found]-} ]] && ! is_vacant "$results/$prefix$path"; then
                echo "job: the results have ${prefix#./}$path already, so /tmp_log/$path is copied to $aside$path"
                prefix=$aside
            fi
            [[ $prefix == "$usual" ]] || singly+=("numbered $prefix $path")
        fi
        new+=("${entry%% *} ${whole[./$path]-} $prefix $path")
    done
    # The record comes first, so that after a SIGKILL no copy is taken for a file that was written directly.
    # Until they are in place, its entries match no version of the source.
    append "$record" "${new[@]/#/unplaced:}" || return
    for entry in "${singly[@]}"; do
        path=${entry#* * } prefix=${entry#* } prefix=${prefix%% *}
        found=$results/$prefix$path
        [[ -d ${found%/*} ]] || mkdir -p -- "${found%/*}" || return
        mv -fT --backup="${entry%% *}" -- "$staging/$path" "$found" || return
        [[ $path != */* ]] || (cd -- "$staging" && rmdir -p -- "${path%/*}") 2>/dev/null
    done
    rmdir -- "$staging" 2>/dev/null || { mkdir -p -- "$results/$usual" && merge "$staging" "$results/$usual"; } || return
    append "$record" "${new[@]}"
}

# restore RESULTS RECORD TO: copies back what the last attempt had in /tmp_log.
restore() {
    local results=$1 record=$2 to=$3 entry path prefix copy new=()
    local -A ours restored versions prefixes
    [[ -f $record ]] || return 0
    while IFS= read -r -d '' entry; do ours[$entry]=yes; done < <(copies_in "$record")
    while IFS= read -r -d '' entry; do versions[${entry#* }]=${entry%% *}; done < <(
        entries "$record" | LC_ALL=C sed -z 's/^[^ ]* [^ ]* \([^ ]*\) /\1/' | copy_versions "$results"
    )
    while IFS= read -r -d '' entry; do
        path=${entry#* * * } prefix=${entry#* * } prefix=${prefix%% *}
        if [[ ${entry%% *} == *:d:* ]]; then
            mkdir -p -- "$to/$path" || return
        elif [[ -n ${ours[${versions[$prefix$path]-} $prefix$path]-} ]]; then
            restored[./$path]=$prefix prefixes[$prefix]=yes
        elif copy=$(displaced_copy "$results" "$prefix$path" "${entry#* }"); then
            install -D -p -T -m "$(stat -c %a "$copy")" -- "$copy" "$to/$path" || return
        else
            say "/tmp_log/$path is not restored, since $results/$prefix$path has been changed or removed"
        fi
    done < <(entries "$record")
    for prefix in "${!prefixes[@]}"; do
        for path in "${!restored[@]}"; do
            [[ ${restored[$path]} != "$prefix" ]] || as_list "$path"
        done | copy_into "$results/$prefix" "$to.partial" && merge "$to.partial" "$to" || return
    done
    # These need not be copied again.
    while IFS= read -r -d '' entry; do
        path=${entry#* } prefix=${restored[./${entry#* }]-}
        [[ -z $prefix ]] || new+=("${entry%% *} ${versions[$prefix$path]} $prefix $path")
    done < <(source_versions "$to")
    append "$record" "${new[@]}"
}

# displaced_copy RESULTS PATH "VERSION ...": prints where a copy is after another job's has taken its name.
displaced_copy() {
    local backup
    for backup in "$1/$2".~*~; do
        [[ $(stat -c "$(copy_version_format)" -- "$backup" 2>/dev/null) != "${3%% *}" ]] || { echo "$backup" && return; }
    done
    return 1
}

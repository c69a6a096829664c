# shellcheck shell=bash
# The submitted project in a job's own directory. The line "copied" in .imgbuild-job says that the copy is in place,
# and while it is not, .imgbuild-deleted lists what an earlier attempt has deleted.
source ./launch.sh
source ./files.sh

members() { find "$1/." -mindepth 1 -printf '%P\0'; }

is_copied() { grep -qsx copied "$1/.imgbuild-job"; }

# copy_project PROJECT TO: what an earlier attempt has changed or deleted stays so.
copy_project() {
    local path staging=$2/.imgbuild-partial-project
    local -A was_deleted
    [[ -d $1 ]] || { say "the submitted project has been removed from $1; submit again" && return 1; }
    ! is_copied "$2" || return 0
    [[ ! -f $2/.imgbuild-deleted ]] || while IFS= read -r -d '' path; do was_deleted[./$path]=yes; done <"$2/.imgbuild-deleted"
    while IFS= read -r -d '' path; do
        [[ -n ${was_deleted[./$path]-} ]] || ! is_vacant "$2/$path" || as_list "$path"
    done < <(members "$1") | copy_into "$1" "$staging" && merge "$staging" "$2" &&
        echo copied >>"$2/.imgbuild-job" && return
    rm -rf -- "$staging"
    say "cannot copy the project to $2"
    return 1
}

# note_deletions PROJECT IN
note_deletions() {
    local path gone=()
    is_copied "$2" || return 0
    while IFS= read -r -d '' path; do exists "$2/$path" || gone+=("$path"); done < <(members "$1")
    rm -f -- "$2/.imgbuild-deleted" && { ((${#gone[@]} == 0)) || as_list "${gone[@]}" >"$2/.imgbuild-deleted"; } &&
        truncate -s "$(head -n 1 "$2/.imgbuild-job" | wc -c)" "$2/.imgbuild-job"
}

# linked_to PROJECT: prints what the job's own links lead to in the current directory, directly and in the end.
linked_to() {
    local link target
    while IFS= read -r -d '' link && IFS= read -r -d '' target; do
        [[ ! -L $1/$link || $(readlink -- "$1/$link") != "$target" ]] || continue
        [[ $target == /* ]] || target=${link%/*}/$target
        realpath -zms --relative-base=. -- "$target" && realpath -zm --relative-base=. -- "$target"
    done < <(find . -path ./home -prune -o -type l -printf '%p\0%l\0' 2>/dev/null) 2>/dev/null | grep -zv '^/' | sort -zu
}

# remove_project PROJECT FROM: removes the copies whose time and content are still as submitted, unless a link
# of the job's leads to them.
remove_project() (
    local entry path above files=() ours=() theirs=() i
    local -A submitted needed
    local format='%s:%Y ./%n\0' # Some filesystems keep only whole seconds.
    cd -- "$1" || exit
    while IFS= read -r -d '' entry; do submitted[$entry]=yes; done < <(find . ! -type d -printf '%P\0' | each stat --printf "$format" --)
    cd -- "$2" || exit
    while IFS= read -r -d '' path; do needed[./$path]=yes; done < <(linked_to "$1")
    while IFS= read -r -d '' entry; do
        path=${entry#* } above=${entry#* }
        while [[ $above == */* && -z ${needed[$above]-} ]]; do above=${above%/*}; done
        if [[ -z ${submitted[$entry]-} || $above != . ]]; then
            continue
        elif [[ -L $path ]]; then
            [[ $(readlink "$path") != "$(readlink "$1/$path")" ]] || rm -f "$path"
        elif [[ -f $path && -r $path && ! -L $1/$path ]]; then
            files+=("$path")
        fi
    done < <(find "$1/." ! -type d -printf '%P\0' | each stat --printf "$format" -- 2>/dev/null)
    if ((${#files[@]})); then
        mapfile -t theirs < <(cd -- "$1" && as_list "${files[@]}" | each sha1sum)
        mapfile -t ours < <(as_list "${files[@]}" | each sha1sum)
        # With a line missing, the others would be taken for the wrong files'.
        ((${#ours[@]} == ${#files[@]})) || exit
        for i in "${!files[@]}"; do
            [[ ${ours[i]} != "${theirs[i]-}" ]] || as_list "${files[i]}"
        done | each rm -f
    fi
    find "$1/." -mindepth 1 -depth -type d -printf '%P\0' | each rmdir -- 2>/dev/null || :
)

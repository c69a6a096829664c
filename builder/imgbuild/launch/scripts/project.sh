# shellcheck shell=bash
# The submitted project in a job's own directory.
source ./launch.sh
source ./files.sh

# copy_project PROJECT TO: what an earlier attempt has left stays as it is.
copy_project() {
    local entry staging=$2/.imgbuild-partial-project
    [[ -d $1 ]] || { say "the submitted project has been removed from $1; submit again" && return 1; }
    while IFS= read -r -d '' entry; do
        ! is_vacant "$2/${entry#* }" || as_list "${entry#* }"
    done < <(list_files "$1" '') | copy_into "$1" "$staging" && merge "$staging" "$2" && return
    rm -rf -- "$staging"
    say "cannot copy the project to $2"
    return 1
}

# remove_project PROJECT FROM: removes the copies whose time and content are still as submitted.
remove_project() (
    local entry path files=() ours=() theirs=() i
    local -A submitted
    local format='%s:%Y ./%n\0' # Some filesystems keep only whole seconds.
    cd -- "$1" || exit
    while IFS= read -r -d '' entry; do submitted[$entry]=yes; done < <(find . ! -type d -printf '%P\0' | each stat --printf "$format" --)
    cd -- "$2" || exit
    while IFS= read -r -d '' entry; do
        path=${entry#* }
        if [[ -z ${submitted[$entry]-} ]]; then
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

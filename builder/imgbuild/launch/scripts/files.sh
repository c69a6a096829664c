# shellcheck shell=bash
# Copying files so that none has its final name before it is whole. Lists of paths are separated by NUL.

# list_files DIRECTORY FORMAT: prints find's FORMAT, a space and the relative path of each file, link and empty directory.
list_files() {
    find "$1/." -mindepth 1 \( -type f -o -type l -o -type d -empty \) -printf "$2 %P\0"
}

as_list() { (($# == 0)) || printf '%s\0' "$@"; }
each() { xargs -0 -r "$@"; }
exists() { [[ -e $1 || -L $1 ]]; }

# copy_into FROM STAGING <PATHS: the staging directory is made anew. A directory is copied without what it holds.
copy_into() (
    local path files=() directories=("$2")
    rm -rf -- "$2" && cd -- "$1" || exit
    while IFS= read -r -d '' path; do
        if [[ -d $path && ! -L $path ]]; then directories+=("$2/$path"); else files+=("$path"); fi
    done
    as_list "${directories[@]}" | each mkdir -p -- &&
        as_list "${files[@]}" | each cp -P --parents --reflink=auto --preserve=timestamps -t "$2" -- &&
        find "$2" -type d ! -perm -u=rwx -exec chmod u+rwx {} +
)

# merge STAGING TO: moves all that the one directory holds into the other, and removes it.
# A file that is in the way becomes NAME.~1~.
merge() {
    local path moved=()
    while IFS= read -r -d '' path; do
        if [[ -d $path && ! -L $path && -d $2/${path##*/} ]]; then
            merge "$path" "$2/${path##*/}" || return
        else
            moved+=("$path")
        fi
    done < <(find "$1" -mindepth 1 -maxdepth 1 -print0)
    as_list "${moved[@]}" | each mv -f --backup=numbered -t "$2" -- && rmdir -- "$1"
}

# is_vacant ABSOLUTE-PATH: whether a file can be made there without replacing anything.
is_vacant() {
    local path=$1
    ! exists "$path" || return
    until exists "${path:-/}"; do path=${path%/*}; done
    [[ -d ${path:-/} ]]
}

remove_tree() { rm -rf -- "$@" 2>/dev/null || { chmod -R u+rwX -- "$@" && rm -rf -- "$@"; }; }

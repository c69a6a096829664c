# shellcheck shell=bash
# The image as a directory on the node. Its lower part is unpacked once and kept, and each job gets hard links to those
# files, with its top over them. A runtime must mount such a tree read-only.
source ./launch.sh
source ./caches.sh
source ./files.sh

find_unsquashfs() { PATH=$PATH:/usr/sbin:/sbin command -v unsquashfs; }

# unpack FILE OFFSET DIRECTORY: only root can make the devices that mark deletions, and nobody needs them.
unpack() {
    local said options=(-no-progress -user-xattrs -d "$3") status
    (($2 == 0)) || options+=(-offset "$2")
    said=$(umask 0 && ulimit -Sn 1024 && LC_ALL=C "$(find_unsquashfs)" "${options[@]}" "$1" 2>&1 >/dev/null)
    status=$?
    if grep -v -e '^$' -e 'could not create .* device' -e xattr <<<"$said" >&2 || ((status % 2)); then return 1; fi
    find "$3" \( -type d ! -perm -u=rwx -o -type f ! -perm -u=r \) -exec chmod u+rwX {} \;
}

# tree_store DIRECTORY...: prints where trees are kept, which is in the first of these that is on the node's own disk.
tree_store() {
    local directory store
    for directory; do
        store=$directory/.imgbuild-trees-$UID
        { [[ -d $directory && $directory != "${SLURM_TMPDIR-}" ]] && ! is_no_disk "$directory"; } || continue
        mkdir -m 700 "$store" 2>/dev/null
        [[ ! -d $store || ! -O $store || -L $store ]] || { echo "$store" && return; }
    done
    return 1
}

# make_tree WORK PLACE STORE...: makes WORK/root. If no STORE will do, the job has a tree of its own in PLACE.
make_tree() {
    local work=$1 store own
    find_unsquashfs >/dev/null || { say "unsquashfs is not on PATH" && return 1; }
    store=$(tree_store "${@:3}")
    own=$(mktemp -d "${store:-$2}/.imgbuild-job.XXXXXXXX") && ln -s "$work" "$own/work" && ln -s "$own" "$work/disk/tree" || return
    if [[ -n $store ]]; then link_lower "$store" "$own"; else unpack "$launch_image" "${launch_offset:-0}" "$own/root"; fi &&
        { [[ -z $launch_top ]] || put_on_top "$own"; } && ln -s "$own/root" "$work/root" && return
    remove_tree "$own"
    return 1
}

# link_lower STORE DIRECTORY: makes DIRECTORY/root. A job's links keep its files, so any kept tree may be removed.
link_lower() (
    local store=$1 own=$2 kept old count=0
    kept=$store/$(image_version "$launch_image" "$launch_immutable") || return
    # Jobs that start together wait for the first one's tree.
    { exec 9>"$store/.lock" && flock -w 3600 9; } 2>/dev/null || { unpack "$launch_image" "${launch_offset:-0}" "$own/root"; return; }
    for old in "$store"/.imgbuild-job.*; do [[ -e $old/work || -z $(find "$old" -prune -mmin +1) ]] || remove_tree "$old"; done
    # A cleaner of temporary files may have been at the tree, so its files are counted.
    if [[ -s $kept/count && $(links_to "$kept/root" "$own/root" 2>/dev/null) == "$(<"$kept/count")" ]]; then
        touch "$kept" "$kept/count"
    else
        remove_tree "$kept" "$own/root"
        while read -r _ old; do
            if [[ $old != *-"${kept##*-}" ]] || ((++count > 1)); then remove_tree "$store/$old"; fi
        done < <(find "$store" -maxdepth 1 -name '[0-9]*' -printf '%T@ %f\n' | sort -rn)
        say "unpacking the image on $HOSTNAME, where later jobs will find it"
        if ! { mkdir "$kept" && unpack "$launch_image" "${launch_offset:-0}" "$kept/root" && count=$(links_to "$kept/root" "$own/root"); }; then
            remove_tree "$store"/[0-9]* # They may be what has filled the disk.
            return 1
        fi
        echo "$count" >"$kept/count"
    fi
    # Runtimes write to the files in /etc before they make the root read-only.
    [[ ! -e $kept/root/etc ]] || { rm -rf "$own/root/etc" && cp -a "$kept/root/etc" "$own/root/"; }
)

# links_to TREE NEW: prints how many there are.
links_to() (
    set -o pipefail
    cp -alv "$1" "$2" | wc -l
)

# put_on_top DIRECTORY: no path leads through a link of the lower part's, since each directory is made one first.
put_on_top() (
    local path
    unpack "$launch_top" 0 "$1/top" && cd "$1/root" && find ../top -type c -delete || return
    while IFS= read -r -d '' path; do
        [[ -d ./$path && ! -L ./$path ]] || { rm -f "./$path" && mkdir "./$path"; } || return
    done < <(find ../top -mindepth 1 -type d -printf '%P\0')
    { as_list "${launch_removed[@]/#/.}" && find ../top ! -type d -printf './%P\0'; } | grep -zv '^$' | each rm -rf &&
        cp -al ../top/. .
)

#!/bin/sh
# mount-points.sh before|after PATH...: fails after a step if the builder has deleted what that step's mounts had hidden.
set -eu
_list=${0%.sh}
if [ "$1" = before ]; then
    shift
    # A deleted working directory comes back empty, so its entries are listed too.
    for _path; do
        for _entry in "$_path" "$_path"/* "$_path"/.[!.]*; do [ ! -e "$_entry" ] || printf '%s\n' "$_entry"; done
    done >"$_list"
    exit 0
fi
while read -r _path; do
    [ -e "$_path" ] || {
        echo "imgbuild: this release of buildah has deleted $_path after mounting over it. Use --engine builtin" >&2
        exit 1
    }
done <"$_list"

#!/bin/sh
# place.sh SOURCE TARGET [MODE]
# Moves a file, or what a directory holds, the way that a Dockerfile's COPY would put it there:
# a link at TARGET is followed, missing parents are made, and directories that exist keep their modes.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin:${PATH-}

merge() (
    mkdir -p "$2"
    for _entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        [ -e "$_entry" ] || [ -L "$_entry" ] || continue
        _target=$2/${_entry##*/}
        if [ -d "$_entry" ] && [ ! -L "$_entry" ] && [ -d "$_target" ]; then
            merge "$_entry" "$_target"
        else
            rm -f "$_target"
            mv "$_entry" "$_target"
        fi
    done
)

[ "$#" -eq 2 ] || chmod -R "$3" "$1"
if _link=$(readlink "${2%/}"); then
    case $_link in /*) ;; *) _link=$(dirname "$2")/$_link ;; esac
    case $2 in */) _link=$_link/ ;; esac
    set -- "$1" "$_link"
fi
if [ -d "$1" ]; then
    merge "$1" "$2"
else
    mkdir -p "${2%/*}/"
    mv -f "$1" "$2"
fi

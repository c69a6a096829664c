#!/bin/sh
# make-command.sh NAME TEXT [SHELL]: writes a real command that does what the alias NAME=TEXT would.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin:${PATH-}
_newline='
'
_first=${2%%[!A-Za-z0-9_.+@/=-]*}
case $2 in *[\;\&\|\(\<\>]* | *"$_newline"*) _start= ;; *) _start='exec ' ;; esac
case $_first in *=*) _start=${_start:+exec env } ;; esac
mkdir -p /opt/imgbuild/bin
printf '#!%s\nimgbuild_first=%s\n. /.imgbuild/alias.sh\n%s%s "$@"\n' \
    "${3-/bin/sh}" "$_first" "$_start" "$2" >"/opt/imgbuild/bin/$1"
chmod 755 "/opt/imgbuild/bin/$1"

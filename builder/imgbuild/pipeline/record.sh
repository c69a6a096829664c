#!/bin/sh
# record.sh FILE: writes each of apt's packages as NAME=VERSION, with " auto" if only another one has asked for it.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin
mkdir -p "${1%/*}"
if ! command -v apt-mark >/dev/null; then
    echo "imgbuild: warning: the base has no apt, and the lock pins no other system package manager's packages"
    exit 0
fi
automatic=" $(apt-mark showauto | tr '\n' ' ')" native=$(dpkg --print-architecture)
# shellcheck disable=SC2016
dpkg-query --show --showformat '${db:Status-Abbrev} ${binary:Package} ${Version}\n' | while read -r state name version; do
    name=${name%:"$native"}
    case $state:$automatic in
        ?i:*" $name "*) echo "$name=$version auto" ;;
        ?i:*) echo "$name=$version" ;;
    esac
done >"$1"

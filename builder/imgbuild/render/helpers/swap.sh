#!/bin/sh
# swap.sh in|out SOURCE TARGET
# A definition file cannot mount. So SOURCE is moved to TARGET before a step, and back after it.
#
# swap.sh secret FILE SOURCE MODE OWNER
# Makes a SOURCE of a secret.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin:${PATH-}

if [ "$1" = secret ]; then
    mkdir -p "${3%/*}" && cp "$2" "$3" && chown "$5" "$3" && chmod "$4" "$3"
elif [ "$1" = in ]; then
    [ -e "$2" ] || { mkdir -p "$2" && chmod 777 "$2"; }
    [ ! -e "$3" ] || mv "$3" "$2.hidden"
    _parent=${3%/*}
    while [ ! -d "${_parent:-/}" ]; do echo "$_parent" && _parent=${_parent%/*}; done >"$2.made"
    mkdir -p "${3%/*}/"
    mv "$2" "$3"
else
    mv "$3" "$2"
    [ ! -e "$2.hidden" ] || mv "$2.hidden" "$3"
    while IFS= read -r _parent; do rmdir "$_parent" 2>/dev/null || :; done <"$2.made"
fi

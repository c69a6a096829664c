# shellcheck shell=sh
# check DIR SECONDS SCRIPT: runs one of a recipe's checks as a `run` step would, with a time limit.
umask 022
_path=${PATH-} _limit=$2
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$_path
cd "$1" || exit
set -- "$(command -v env)" PATH="$_path" "$(command -v bash || echo /bin/sh)" -e -c "$3"
! command -v timeout >/dev/null || set -- timeout -s KILL "$_limit" "$@"
"$@"

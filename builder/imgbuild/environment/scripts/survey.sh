#!/bin/sh
# Reports what baking would find in this container, and changes nothing. It runs from a temporary directory,
# in any image and as any user.
#
#   survey.sh all|entrypoint USER HOME WORKDIR [ENTRYPOINT...]
set -eu
_path=${PATH-}
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$_path
_here=${0%/*}
# shellcheck source-path=SCRIPTDIR source=rules.sh
. "$_here/rules.sh"
# shellcheck source-path=SCRIPTDIR source=observe.sh
. "$_here/observe.sh"
# shellcheck source-path=SCRIPTDIR source=judge.sh
. "$_here/judge.sh"

as_user() { "$(command -v env)" PATH="$_path" "$@"; }

make_command() { :; }

isolate() { :; }

# shellcheck source=/dev/null
[ ! -r /.imgbuild/options.sh ] || . /.imgbuild/options.sh
# Every build asks what a stripped entrypoint set, so it starts no tool and does not wait for a server.
[ "$1" = all ] || _files='' _read_files='' _in_a_hurry=yes
_home=${3:-$(grep -s -e "^$2:" -e "^[^:]*:[^:]*:$2:" /etc/passwd | head -n 1 | cut -d: -f6)}
_home=${_home%/}
_workdir=$4
shift 4

start_work
start_judging
judge "$@"
for _file in /opt/imgbuild/bin/*; do
    [ ! -f "$_file" ] || report present "${_file##*/}"
done
printf '\000imgbuild-begin\000'
cat "$_work/report"
printf 'imgbuild-end\000'

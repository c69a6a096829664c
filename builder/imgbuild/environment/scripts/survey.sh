#!/bin/sh
# Reports what baking would find in this container, and changes nothing. It runs from a temporary folder,
# in any image and as any user.
#
#   survey.sh all|entrypoint USER HOME [ENTRYPOINT...]
set -eu
_path=${PATH-}
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$_path
_here=${0%/*}
# shellcheck source-path=SCRIPTDIR source=observe.sh
. "$_here/observe.sh"
# shellcheck source-path=SCRIPTDIR source=judge.sh
. "$_here/judge.sh"

as_user() { "$(command -v env)" PATH="$_path" "$@"; }

make_command() { :; }

# Only a script that hands over to its arguments is run, never one that starts something of its own.
hands_over() {
    for _word; do
        _file=$(PATH=$_path command -v -- "$_word") || _file=$_word
        if [ -f "$_file" ] && [ "$(head -c 2 "$_file")" = '#!' ]; then _word=$(cat "$_file"); fi
        if printf '%s\n' "$_word" | grep -Eq '(^|[;&[:space:]])exec +"?\$\{?@'; then return 0; fi
    done
    return 1
}

# shellcheck source=/dev/null
[ ! -r /.imgbuild/options.sh ] || . /.imgbuild/options.sh
[ "$1" = all ] || _files='' _read_files=''
_home=${3:-$(grep -s -e "^$2:" -e "^[^:]*:[^:]*:$2:" /etc/passwd | head -n 1 | cut -d: -f6)}
_home=${_home%/}
shift 3
hands_over "$@" || set --

start_work
start_judging
judge "$@"
for _file in /opt/imgbuild/bin/*; do
    [ ! -f "$_file" ] || report present "${_file##*/}"
done
printf '\000imgbuild-begin\000'
cat "$_work/report"
printf 'imgbuild-end\000'

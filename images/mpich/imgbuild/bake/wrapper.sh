#!/bin/sh
# wrapper.sh ENTRYPOINT...: prints the names of the variables that a stripped entrypoint would have set.
# It runs only a script that hands over to its arguments, never one that starts something of its own.
set -eu
_path=${PATH-}
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$_path
_here=/.imgbuild _user=$(id -u):$(id -g) _files='' _wraps=''
# shellcheck source-path=SCRIPTDIR source=observe.sh
. "$_here/observe.sh"

for _word; do
    _file=$(PATH=$_path command -v -- "$_word") || _file=$_word
    if [ -f "$_file" ] && [ "$(head -c 2 "$_file")" = '#!' ]; then _word=$(cat "$_file"); fi
    if printf '%s\n' "$_word" | grep -Eq '(^|[;&[:space:]])exec +"?\$\{?@'; then _wraps=yes; fi
done
[ -n "$_wraps" ] || exit 0

start_work
snapshot "$_work/before"
observe "$_work/after" "${HOME:-/}" "$@" || exit 0
for _file in "$_work"/after/env/*; do
    _name=${_file##*/}
    read_value "$_file" && _new=$_value
    read_value "$_work/before/$_name" && [ "$_value" = "$_new" ] || belongs_to_the_shell "$_name" || echo "$_name"
done

#!/bin/sh
# records.sh [system]: prints the files that say what the image holds, for records.py. Each is its path, a line break,
# its content and a NUL. With an argument, those are only the system's packages.
#
# It runs after many a build, so it looks only where things usually are, and prints no content that nobody reads.
_path=${PATH-}
PATH=/usr/bin:/bin

for _file in /var/lib/dpkg/status /var/lib/apt/extended_states; do
    [ ! -r "$_file" ] || { echo "$_file" && grep -v '^ ' "$_file"; printf '\000'; }
done
if command -v rpm >/dev/null; then
    echo /rpm && rpm --query --all --queryformat '%{NAME} %|EPOCH?{%{EPOCH}:}:{}|%{VERSION}-%{RELEASE}.%{ARCH}\n' 2>/dev/null
    printf '\000'
fi
[ "$#" -eq 0 ] || exit 0
printf '/PATH\n%s\000' "$_path"

IFS=:
# shellcheck disable=SC2086
for _bin in $_path /usr/bin /usr/local/bin /opt/*/bin /opt/mpi/*/bin; do
    _prefix=${_bin%/bin}
    case $_prefix in "$_bin" | '' | *[!A-Za-z0-9/._+-]*) continue ;; esac
    for _file in "$_prefix"/lib/python3*/*-packages/*.dist-info/INSTALLER; do
        [ ! -r "$_file" ] || { read -r _line <"$_file"; printf '%s\n%s\000' "$_file" "$_line"; }
    done
    for _file in "$_bin/python3" "$_prefix"/lib/python3*/*-packages/*.dist-info/direct_url.json \
        "$_prefix"/conda-meta/*.json "$_prefix"/lib/libmpi*.so.?? "$_prefix"/lib/*-linux-gnu/libmpi*.so.??; do
        [ ! -e "$_file" ] || printf '%s\n\000' "$_file"
    done
done
exit 0

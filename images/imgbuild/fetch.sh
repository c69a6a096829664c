#!/bin/sh
# fetch.sh URL SHA256 [STRIP]
# Downloads and checks a file, and leaves it at /.imgbuild/fetched. With STRIP, it unpacks the file there instead,
# and drops that many leading directories. A file that is at /.imgbuild/download already is not downloaded.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin:${PATH-}
_here=${0%/*}
_file=/.imgbuild/download

fail() {
    printf 'imgbuild: %s\n' "$1" >&2
    exit 1
}

# need PROGRAM PACKAGE...
need() { command -v "$1" >/dev/null || { shift && "$_here/install-packages.sh" "$@"; } || exit; }

unpack() {
    case $(od -An -tx1 -N4 "$1" | tr -d ' ') in
        1f8b*) _tool=gzip ;;
        425a68*) _tool=bzip2 ;;
        fd377a58) _tool=xz ;;
        28b52ffd) _tool=zstd ;;
        504b*) _tool=unzip ;;
        *) _tool='cat' ;;
    esac
    need tar tar
    case $_tool in
        xz) need xz --apt xz-utils --dnf xz --apk xz --zypper xz ;;
        *) need "$_tool" "$_tool" ;;
    esac
    case $_tool in
        cat) tar -xof "$1" ;;
        unzip) unzip -q "$1" ;;
        *) { "$_tool" -dc "$1" || : >"$1.broken"; } | tar -xof - && [ ! -e "$1.broken" ] ;;
    esac
}

if [ ! -f "$_file" ]; then
    need curl curl ca-certificates
    curl --fail --location --globoff --silent --show-error --retry 3 --output "$_file" "$1"
fi
_sum=$(sha256sum "$_file")
[ "${_sum%% *}" = "$2" ] || fail "$1 has the sha256 ${_sum%% *}, not $2"
[ "$#" -eq 3 ] || exec mv "$_file" /.imgbuild/fetched

mkdir /.imgbuild/fetched
(cd /.imgbuild/fetched && unpack "$_file") || fail "cannot unpack $1: it is not a whole tar or zip archive"
_left=$3
while [ "$_left" -gt 0 ]; do
    mv /.imgbuild/fetched /.imgbuild/outer
    mkdir /.imgbuild/fetched
    for _top in /.imgbuild/outer/* /.imgbuild/outer/.[!.]*; do
        [ ! -d "$_top" ] || [ -L "$_top" ] || "$_here/place.sh" "$_top" /.imgbuild/fetched
    done
    rm -rf /.imgbuild/outer
    _left=$((_left - 1))
done
[ -n "$(ls -A /.imgbuild/fetched)" ] || fail "nothing is left of $1 after strip: $3"

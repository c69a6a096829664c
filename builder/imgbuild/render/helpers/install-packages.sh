#!/bin/sh
# install-packages.sh [--listed-in FILE | --for-fabric] NAME... [--MANAGER NAME...]...
# Installs packages with whichever manager the base has. Names after --apt, --dnf, --apk or --zypper are for that one.
# FILE has lines of LIBRARY PACKAGE, and adds the packages of the libraries that are missing.
# With --for-fabric, they are installed only if the image has a library that uses verbs, and no verbs of its own.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin:${PATH-}

fail() {
    printf 'imgbuild: %s\n' "$1" >&2
    exit 1
}

# The built-in engine mounts the packages of earlier builds in kept/, by their sha256, and keeps what lands in new/.
_cache=/run/imgbuild-packages

# Docker's bases turn this cache off, and each call would spend a second reading the lists again.
apt_get() { apt-get -o Dir::Cache::pkgcache=pkgcache.bin "$@"; }

link_kept_packages() {
    apt_get install -qq --print-uris -o Acquire::ForceHash=SHA256 --no-install-recommends "$@" 2>/dev/null |
        while read -r _ _name _ _hash; do
            _kept=$_cache/kept/${_hash#*:}
            if [ -f "$_kept" ] && [ "$(sha256sum <"$_kept")" = "${_hash#*:}  -" ]; then
                ln -s "$_kept" "$_cache/new/$_name"
            fi
        done
}

# has NAME...: whether the image has a library whose name matches one of these patterns.
has() {
    for _pattern; do set -- "$@" -o -name "$_pattern" && shift; done
    shift
    [ -n "$(find / -xdev \( "$@" \) 2>/dev/null)" ]
}

_fits=
if [ "${1-}" = --for-fabric ]; then
    shift
    has 'lib[nr]ccl[.-]*so*' 'libucp[.-]*so*' 'libfabric[.-]*so*' libtorch_cuda.so && ! has 'lib*-rdmav*.so' || exit 0
    # Debian packages the library apart from its providers.
    ! has libibverbs.so.1 || dpkg-query --listfiles libibverbs1 >/dev/null 2>&1 || exit 0
    trap '[ "$?" = 0 ] || echo "imgbuild: cannot install the verbs libraries for InfiniBand. The recipe can say: verbs: false" >&2' EXIT
elif [ "${1-}" = --listed-in ]; then
    _fits=yes _listing=$2
    shift 2
    while read -r _library _package; do
        [ -e "$_library" ] || [ -z "$_package" ] || set -- "$_package" "$@"
    done <"$_listing"
    [ "$#" -gt 0 ] || exit 0
fi

for _manager in apt-get dnf microdnf yum apk zypper ''; do
    ! command -v "$_manager" >/dev/null || break
done
case $_manager in
    '') fail "cannot install packages: the base has none of apt, dnf, apk and zypper" ;;
    apt-get) _family=apt ;;
    microdnf | yum) _family=dnf ;;
    *) _family=$_manager ;;
esac

# Keep only the names that are meant for this manager.
_wanted=yes
for _word; do
    shift
    case $_word in
        "--$_family") _wanted=yes _fits=yes ;;
        --*) _wanted= ;;
        *) [ -z "$_wanted" ] || { _fits=yes && set -- "$@" "$_word"; } ;;
    esac
done
[ -n "$_fits" ] || fail "the base uses $_family, and this step names no packages for it"
[ "$#" -gt 0 ] || exit 0

case $_family in
    apt)
        apt_get update
        if [ -d "$_cache" ]; then
            set -- -o "Dir::Cache::archives=$_cache/new" "$@"
            link_kept_packages "$@"
        fi
        export DEBIAN_FRONTEND=noninteractive
        apt_get install -y --no-install-recommends "$@"
        apt_get clean
        rm -rf /var/lib/apt/lists/*
        ;;
    dnf)
        "$_manager" install -y --setopt=install_weak_deps=0 "$@"
        "$_manager" clean all
        ;;
    apk) apk add --no-cache "$@" ;;
    zypper)
        zypper --non-interactive install --no-recommends "$@"
        zypper clean --all
        ;;
esac

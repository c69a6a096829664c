#!/bin/sh
# configure.sh [KIND...]: tells dpkg and apt what not to install, except for these kinds.
set -eu
keep=" $* "
if ! command -v dpkg >/dev/null; then
    echo "imgbuild: warning: the base has no dpkg, so the slim block trims only what blocks build"
    exit 0
fi

drops() { case $keep in *" $1 "*) false ;; esac }

{
    if drops manuals; then
        printf 'path-exclude=/usr/share/%s/*\n' doc doc-base gtk-doc help info lintian man
        printf 'path-include=/usr/share/doc/*/%s\n' copyright '[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*' 'COPYING*' 'NOTICE*'
        # update-alternatives fails without the directories that its manual pages would go to.
        echo 'path-include=/usr/share/man/man[1-9]'
    fi
    if drops translations; then
        printf '%s\n' 'path-exclude=/usr/share/locale/*' 'path-include=/usr/share/locale/locale.alias'
    fi
    if drops static; then
        echo 'path-exclude=/usr/lib/*.a'
        # Every link needs some of these.
        printf 'path-include=/usr/lib/%s\n' 'gcc/*' 'llvm-*/lib/clang/*' '*_nonshared.a' '*/libpthread.a' '*/libdl.a' \
            '*/librt.a' '*/libutil.a' '*/libanl.a' '*/libg.a' '*/libcudadevrt.a'
    fi
} >/etc/dpkg/dpkg.cfg.d/imgbuild-slim

# UCX depends on ROCm, and ROCm on LLVM, for plugins that it loads only on AMD's GPUs. An empty package stands in for
# them. apt removes it when a step asks for one of them, or for anything else of ROCm's.
if drops rocm; then
    directory=$(mktemp -d)
    mkdir -m 755 "$directory/package" "$directory/package/DEBIAN"
    cat >"$directory/package/DEBIAN/control" <<END
Package: imgbuild-without-rocm
Version: 1
Architecture: all
Maintainer: imgbuild
Provides: libamdhip64-5 (= 99), libamdhip64-6 (= 99), libhsa-runtime64-1 (= 99)
Conflicts: libamd-comgr2, libamd-comgr3, libhsakmt1, libamdhip64-dev, rocminfo, rocm-opencl-icd, librocblas0, librccl1
Description: stands in for the ROCm libraries that UCX depends on
END
    dpkg-deb --build "$directory/package" "$directory/package.deb" >/dev/null
    dpkg-query --show libhsa-runtime64-1 2>/dev/null | grep -q '[0-9]\.' || dpkg --install "$directory/package.deb" >/dev/null
    rm -rf "$directory"
fi

#!/bin/sh
# clone.sh URL REF [--submodules]
# Leaves the files of a branch, tag or commit at /.imgbuild/fetched, without git's own.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin:${PATH-}
command -v git >/dev/null || "${0%/*}/install-packages.sh" git ca-certificates

git clone --quiet --no-checkout -- "$1" /.imgbuild/fetched
cd /.imgbuild/fetched
git checkout --quiet "$2" --
[ "$#" -lt 3 ] || git submodule --quiet update --init --recursive
find . -name .git -prune -exec rm -rf {} +

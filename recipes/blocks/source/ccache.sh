#!/bin/sh
# ccache.sh CLEAN cmake|path COMMAND...: runs a build whose compilers go through ccache, if the engine keeps its cache.
# CMake records the compiler's path, so it is told of ccache. Other builds find it on PATH under the compilers' names.
if [ -d /var/cache/imgbuild-ccache ] && command -v ccache >/dev/null; then
    # The direct mode would miss a new header that hides an old one.
    export CCACHE_DIR=/var/cache/imgbuild-ccache CCACHE_NODIRECT=1 CCACHE_COMPILERCHECK=content CCACHE_MAXSIZE=2G
    [ -z "$1" ] || export CCACHE_RECACHE=1
    if [ "$2" = cmake ]; then
        export CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
    else
        PATH=/usr/lib/ccache/bin:/usr/lib/ccache:$PATH
    fi
fi
shift 2
exec "$@"

#!/bin/sh
# autotools.sh PREFIX OPTION...: builds the source in this directory, and installs it under /staged.
set -eu
prefix=$1
shift

if [ -f configure ]; then
    # Copying has lost the files' times, and make would run the maintainer's own release of automake.
    find . -type f -exec touch -r configure {} +
elif [ -f autogen.sh ]; then
    NOCONFIGURE=1 sh ./autogen.sh
else
    autoreconf --install
fi
[ -x configure ] || chmod +x configure
# With this run path, the programs find their libraries with no ldconfig and no LD_LIBRARY_PATH.
LDFLAGS="-Wl,-rpath,$prefix/lib ${LDFLAGS-}" ./configure --prefix="$prefix" "$@"
make -j"$(nproc)"
make install DESTDIR=/staged
[ -d /staged ] || { echo "make install has put nothing under DESTDIR, so there is nothing to bring in." >&2 && exit 1; }

#!/bin/sh
# Makes the MPICH in /opt/mpi/mpich the system's own, under upstream's names and under Debian's.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin
top=/opt/mpi/mpich

# stand_in NAME DEPENDS: an empty package, which apt prefers to Debian's. So what depends on MPICH gets this one.
stand_in() {
    control="Package: $1
Version: 99
Architecture: $(dpkg --print-architecture)
Maintainer: imgbuild
Depends: $2
Description: stands for the MPICH in $top"
    mkdir -p "$1/DEBIAN" && chmod 755 "$1" "$1/DEBIAN" && echo "$control" >"$1/DEBIAN/control"
    SOURCE_DATE_EPOCH=1 dpkg-deb -Zgzip --build "$1" "$1.deb" >/dev/null && rm -r "$1"
    printf '%s\nFilename: ./%s\nSize: %s\nSHA256: %.64s\n\n' "$control" "$1.deb" "$(wc -c <"$1.deb")" "$(sha256sum "$1.deb")" >>Packages
    ! dpkg-query --show "$1" 2>/dev/null | grep -q '[0-9]\.' || dpkg --force-depends --install "$1.deb" >/dev/null
}

libraries=/usr/lib64
if command -v apt-get >/dev/null; then
    libraries=$(dirname /usr/lib/"$(uname -m)"*/libapt-pkg.so.?.?)
    mkdir -p "$top/packages" && cd "$top/packages" && : >Packages
    stand_in libmpich12 libc6
    stand_in mpich libmpich12
    stand_in libmpich-dev 'mpich, g++, gfortran'
    echo "deb [trusted=yes] file:$top/packages ./" >/etc/apt/sources.list.d/imgbuild-mpich.list
    mkdir -p "$libraries/mpich" "/usr/include/${libraries##*/}"
    ln -sfn "$top/include" "$top/lib" "$libraries/mpich/"
    ln -sfn "$top/include" "/usr/include/${libraries##*/}/mpich"
fi

for part in '' fort cxx; do
    ln -sf "$top/lib/libmpi$part.so.12" "$libraries/libmpich$part.so.12"
    ln -sf "$top/lib/libmpi$part.so.12" "$libraries/libmpich$part.so"
done
mkdir -p "$libraries/pkgconfig"
ln -sf "$top/lib/pkgconfig/mpich.pc" "$libraries/pkgconfig/"
[ -e "$libraries/pkgconfig/mpi.pc" ] || ln -sf mpich.pc "$libraries/pkgconfig/mpi.pc"
for program in "$top"/bin/mpi[cefr]* "$top/bin/hydra_pmi_proxy"; do
    name=${program##*/}
    ln -sf "$program" "/usr/bin/${name%.hydra}.mpich"
    [ -e "/usr/bin/$name" ] || ln -sf "$program" /usr/bin/
done
echo "$top/lib" >/etc/ld.so.conf.d/mpich.conf
ldconfig

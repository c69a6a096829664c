#!/bin/bash
# Moves MPICH out of its conda environment, and deletes all that it does not load from there. So a program that is
# linked against it sees none of conda's other libraries.
set -euo pipefail
top=/opt/mpi/mpich
conda=$top/conda
cd "$top"
mkdir -p bin include lib/pkgconfig
mv conda/include/*mpi* include/
mv conda/lib/libmpi* lib/
mv conda/bin/mpi{cc,cxx,c++,fort,f77,f90} bin/
sed -i --follow-symlinks -E "s%$conda%$top%g; s/[a-z0-9_]+-conda-linux-gnu-//" bin/*
version=$(sed -n 's/^Version: //p' conda/lib/pkgconfig/mpich.pc)
printf '%s\n' "prefix=$top" "libdir=$top/lib" "includedir=$top/include" 'Name: mpich' 'Description: MPICH' \
    "Version: $version" "Libs: -L$top/lib -lmpi" "Cflags: -I$top/include" >lib/pkgconfig/mpich.pc

# A run path that is absolute also serves links to these files.
mv conda/bin/{mpiexec.hydra,hydra_pmi_proxy,mpichversion} bin/
ln -s mpiexec.hydra bin/mpiexec
ln -s mpiexec.hydra bin/mpirun
for file in lib/libmpi*.so.*.*.* bin/{mpiexec.hydra,hydra_pmi_proxy,mpichversion}; do
    strip --strip-unneeded "$file"
    conda/bin/patchelf --set-rpath "$top/lib:$conda/lib" "$file"
done
mv conda/bin/ucx_info /src/

# A program's own compiler decides about these.
rm -f conda/lib/lib{gfortran,quadmath,gcc_s,stdc++,gomp,atomic,z}.so* conda/lib/ucx/libucx_perftest*
mapfile -t plugins < <(find conda/lib/{ucx,libibverbs,pmix} -name '*.so*' 2>/dev/null)
{ ldd lib/libmpi.so.12 conda/lib/libpmix.so.2 "${plugins[@]}" 2>/dev/null || :; } |
    sed -n "s%.* => \($conda/[^ ]*\) .*%\1%p" | sort -u >/src/loaded
{ xargs realpath -s </src/loaded && xargs realpath </src/loaded && realpath -s conda/lib/libpmix.so.2* && realpath "${plugins[@]}"; } >/src/kept
find "$conda/lib" -maxdepth 1 ! -type d | grep -vxFf /src/kept | xargs rm
find conda conda/lib conda/share -mindepth 1 -maxdepth 1 -type d \
    ! -regex 'conda/\(conda-meta\|etc\|share\|share/pmix\|lib\|lib/\(ucx\|libibverbs\|pmix\)\)' -prune -exec rm -rf {} +
find conda/lib -type f -name '*.so*' -size +300k -exec strip --strip-unneeded {} +
install -D -t conda/bin /src/ucx_info

# `size` and SBOMs read these records, so those of packages that have gone go too.
for record in conda/conda-meta/*.json; do
    [[ $record == */mpich-* ]] || grep -qFf <(cd conda && find lib -type f) "$record" || rm "$record"
done

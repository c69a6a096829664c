#!/bin/sh
# build-mpich.sh ucx|libfabric true|false: builds /src/mpich into /opt/mpi/mpich, for that device, and with CUDA or not.
set -eu
device=$1 cuda=$2 from=/usr

# Hydra and PMIx exclude each other.
set -- --prefix=/opt/mpi/mpich --disable-static --with-pm=no --with-pmi=pmix \
    --with-pmix="$(pkg-config --variable=prefix pmix)"
if [ "$cuda" = true ]; then
    # The distribution's UCX and libfabric know no CUDA, so MPICH builds the copies that it comes with.
    from=embedded
    set -- "$@" --with-cuda="$CUDA_HOME" --with-cuda-sm="$(echo "$CUDAARCHS" | tr ';' ,)"
    export LIBRARY_PATH="$CUDA_HOME/lib64/stubs"
    # libmpi will need the driver's libcuda.so.1, and mpicc does not name it. ldconfig gives the stubs their sonames,
    # for the linker and for the programs that configure scripts run. None of this leaves the build stage.
    echo "$LIBRARY_PATH" >/etc/ld.so.conf.d/cuda-stubs.conf
    ldconfig
else
    set -- "$@" --without-cuda
fi
case $device in
    ucx) set -- "$@" --with-device=ch4:ucx --with-ucx="$from" ;;
    libfabric) set -- "$@" --with-device=ch4:ofi --with-libfabric="$from" ;;
esac

cd /src/mpich
./configure "$@" --without-hip --without-ze
make -j"$(nproc)"
make install
rm -rf /opt/mpi/mpich/share/doc /opt/mpi/mpich/share/man

# shellcheck shell=sh
# world.sh LIBRARY: one task of a job. It prints its rank with whatever the image has for calling MPI.

if command -v mpi-selftest >/dev/null; then exec mpi-selftest; fi

if command -v mpicc >/dev/null && program=$(mktemp) && mpicc -x c -o "$program" - 2>/dev/null <<'END'; then
#include <mpi.h>
#include <stdio.h>
int main(void) {
    int rank, size;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD);
    printf("rank %d of %d\n", rank, size);
    return MPI_Finalize();
}
END
    trap 'rm -f "$program"' EXIT
    "$program"
    exit
fi

if [ -n "$1" ] && python3 -c 'import ctypes' 2>/dev/null; then
    exec python3 -c '
import ctypes, sys
mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
# MPI_COMM_WORLD is an address in Open MPI, and a constant in MPICH and its relatives.
world = getattr(mpi, "ompi_mpi_comm_world", ctypes.c_int(0x44000000))
rank, size = ctypes.c_int(), ctypes.c_int()
mpi.MPI_Init(None, None)
mpi.MPI_Comm_rank(world, ctypes.byref(rank))
mpi.MPI_Comm_size(world, ctypes.byref(size))
mpi.MPI_Barrier(world)
sys.stdout.write("rank %d of %d\n" % (rank.value, size.value))
sys.exit(mpi.MPI_Finalize())' "$1"
fi

echo imgbuild-has-no-program

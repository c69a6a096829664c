# shellcheck shell=sh
# world.sh LIBRARY SOURCE [--pingpong]: one task of a job. It does what mpi-selftest does, whose SOURCE it gets, with
# whatever the image has for calling MPI. LIBRARY may be empty.

if program=$(command -v mpi-selftest) && { [ -z "${3-}" ] || grep -q pingpong "$program"; }; then exec mpi-selftest ${3:+"$3"}; fi

if command -v mpicc >/dev/null && program=$(mktemp) && printf %s "$2" | mpicc -std=gnu99 -O2 -x c -o "$program" - 2>/dev/null; then
    trap 'rm -f "$program"' EXIT
    "$program" ${3:+"$3"}
    exit
fi

if python3 -c 'import ctypes' 2>/dev/null; then
    exec python3 -c '
import ctypes, sys, time
names = ("libmpi.so.12", "libmpich.so.12", "libmpi.so.40")
for name in filter(None, [sys.argv[1], *(sys.prefix + "/lib/" + name for name in names), *names]):
    try:
        mpi = ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
        break
    except OSError as error:
        if name == sys.argv[1]:
            sys.exit(error)
else:
    sys.exit(print("imgbuild-has-no-program"))
# Handles are addresses in Open MPI, and constants in MPICH and its relatives.
world = getattr(mpi, "ompi_mpi_comm_world", ctypes.c_int(0x44000000))
byte = getattr(mpi, "ompi_mpi_byte", ctypes.c_int(0x4C00010D))
rank, size, message, status = ctypes.c_int(), ctypes.c_int(), (ctypes.c_char * (4 << 20))(), (ctypes.c_char * 64)()
mpi.MPI_Init(None, None)
mpi.MPI_Comm_rank(world, ctypes.byref(rank))
mpi.MPI_Comm_size(world, ctypes.byref(size))
mpi.MPI_Barrier(world)
sys.stdout.write("rank %d of %d\n" % (rank.value, size.value))

def one_way(length, count):
    start, peer = time.perf_counter(), 1 - rank.value
    for _ in range(count):
        peer and mpi.MPI_Send(message, length, byte, peer, 0, world)
        mpi.MPI_Recv(message, length, byte, peer, 0, world, status)
        peer or mpi.MPI_Send(message, length, byte, peer, 0, world)
    return (time.perf_counter() - start) / count / 2

if sys.argv[2:] and size.value == 2:
    _, short, long = one_way(len(message), 5), one_way(8, 500), one_way(len(message), 50)
    mpi.MPI_Get_library_version(message, ctypes.byref(size))
    name = message.value.decode().split("\n")[0].split(",")[0]
    rank.value or print("pingpong %.2f us %.0f MB/s %s, from Python" % (short * 1e6, len(message) / long / 1e6, name))
sys.exit(mpi.MPI_Finalize())' "$1" ${3:+"$3"}
fi

echo imgbuild-has-no-program

/* Prints "rank R of N" on every rank, once all ranks have exchanged a message.
 * With --pingpong, the first rank also times messages to the last one and back.
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

static char message[4 << 20];

/* The seconds for one way. The first round only connects, and the second tells how many fit into half a second. */
static double one_way(int rank, int peer, int bytes)
{
    double seconds = 0;

    for (int round = 0, count = 10; round < 3; round++) {
        double start = MPI_Wtime();

        for (int i = 0; i < count; i++) {
            if (rank == 0)
                MPI_Send(message, bytes, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
            MPI_Recv(message, bytes, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            if (rank != 0)
                MPI_Send(message, bytes, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
        }
        seconds = (MPI_Wtime() - start) / count / 2;
        if (round == 1 && rank == 0) {
            count = (int)(0.25 / seconds) + 1;
            MPI_Send(&count, 1, MPI_INT, peer, 0, MPI_COMM_WORLD);
        } else if (round == 1) {
            MPI_Recv(&count, 1, MPI_INT, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
    }
    return seconds;
}

static void pingpong(int rank, int peer)
{
    double latency = one_way(rank, peer, 8), bandwidth = sizeof message / one_way(rank, peer, sizeof message);
    int length;

    MPI_Get_library_version(message, &length);
    if (rank == 0)
        printf("pingpong %.2f us %.0f MB/s %.*s\n", latency * 1e6, bandwidth / 1e6, (int)strcspn(message, ",\n"), message);
}

int main(int argc, char **argv)
{
    int rank, size, sum;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (sum != (long long)size * (size - 1) / 2) {
        fprintf(stderr, "mpi-selftest: the %d ranks add up to %d\n", size, sum);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    printf("rank %d of %d\n", rank, size);
    if (argc > 1 && !strcmp(argv[1], "--pingpong") && size > 1 && (rank == 0 || rank == size - 1)) {
        memset(message, 1, sizeof message);
        pingpong(rank, size - 1 - rank);
    }
    MPI_Finalize();
    return 0;
}

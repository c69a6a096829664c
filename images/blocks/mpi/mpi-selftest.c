/* Prints "rank R of N" on every rank, once all ranks have exchanged a message. */
#include <mpi.h>
#include <stdio.h>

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
    MPI_Finalize();
    return 0;
}

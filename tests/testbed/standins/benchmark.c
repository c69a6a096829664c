/* Stands in for a benchmark: it says how it was called, and how many ranks it has. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    int rank, size, sum;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0)
        printf("stand-in %s [%s] on %d ranks\n", argv[0], argc > 1 ? argv[1] : "", size);
    return MPI_Finalize();
}

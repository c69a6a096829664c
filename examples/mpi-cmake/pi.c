/* Integrates 4 / (1 + x^2) from 0 to 1. Each rank takes its share of the intervals. */
#include <mpi.h>
#include <stdio.h>

enum { INTERVALS = 1000000 };

int main(int argc, char **argv) {
    int rank, size;
    double share = 0, pi;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int i = rank; i < INTERVALS; i += size) {
        double x = (i + 0.5) / INTERVALS;
        share += 4 / (1 + x * x) / INTERVALS;
    }
    MPI_Reduce(&share, &pi, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("pi is %.6f, from %d ranks\n", pi, size);
    return MPI_Finalize();
}

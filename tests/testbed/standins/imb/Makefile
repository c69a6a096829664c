# Stands in for the makefile of the Intel MPI Benchmarks.
IMB-MPI1: benchmark.c
	$(CC) -o $@ $<

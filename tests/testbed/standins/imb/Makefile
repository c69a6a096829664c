# Stands in for the makefile of the Intel MPI Benchmarks. Its compilers are Intel's unless both are named, and, as in
# releases after 2021.7, a warning is an error whatever CFLAGS says.
CC = mpiicc
CXX = mpiicpc
override CFLAGS += -Wall -Wextra -Wtraditional -Werror

IMB-MPI1: benchmark.c
	$(CC) $(CFLAGS) -c $<
	$(CXX) -o $@ benchmark.o

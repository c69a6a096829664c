cd /src/imb
make CC='mpicc -w' CXX='mpicxx -w' IMB-MPI1
install -D -t /opt/mpi/mpich/benchmarks IMB-MPI1
[ ! -d license ] || cp -r license /opt/mpi/mpich/benchmarks/IMB-licence

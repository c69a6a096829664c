/* Stands in for MPICH: the few calls that mpi-selftest makes, on the real PMIx. */
enum { MPI_COMM_WORLD, MPI_INT, MPI_BYTE, MPI_SUM, MPI_STATUS_IGNORE };
int MPI_Init(int *argc, char ***argv);
int MPI_Comm_rank(int world, int *rank);
int MPI_Comm_size(int world, int *size);
int MPI_Allreduce(const int *own, int *sum, int count, int type, int operation, int world);
int MPI_Abort(int world, int status);
int MPI_Finalize(void);

/* It passes no messages, so --pingpong aborts. */
#define MPI_Send(message, count, type, peer, tag, world) MPI_Abort(world, 1)
#define MPI_Recv(message, count, type, peer, tag, world, status) MPI_Abort(world, 1)
#define MPI_Get_library_version(text, length) (*(length) = 0)
#define MPI_Wtime() 0.0

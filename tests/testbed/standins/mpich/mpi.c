#include "mpi.h"
#include <pmix.h>

static pmix_proc_t self, job;
static unsigned size;

int MPI_Init(int *argc, char ***argv)
{
    pmix_value_t *value;

#ifdef CUDA
    extern int cuInit(unsigned flags);
    cuInit(0);
#endif
    if (PMIx_Init(&self, NULL, 0))
        exit(1);
    PMIX_LOAD_PROCID(&job, self.nspace, PMIX_RANK_WILDCARD);
    if (PMIx_Get(&job, PMIX_JOB_SIZE, NULL, 0, &value))
        exit(1);
    size = value->data.uint32;
    return 0;
}

int MPI_Allreduce(const int *own, int *sum, int count, int type, int operation, int world)
{
    pmix_value_t mine = {.type = PMIX_INT, .data.integer = *own}, *theirs;
    pmix_proc_t peer = self;

    if (PMIx_Put(PMIX_GLOBAL, "term", &mine) || PMIx_Commit() || PMIx_Fence(&job, 1, NULL, 0))
        exit(1);
    for (*sum = peer.rank = 0; peer.rank < size; peer.rank++, *sum += theirs->data.integer)
        if (PMIx_Get(&peer, "term", NULL, 0, &theirs))
            exit(1);
    return 0;
}

int MPI_Comm_rank(int world, int *rank) { return *rank = self.rank, 0; }
int MPI_Comm_size(int world, int *count) { return *count = size, 0; }
int MPI_Abort(int world, int status) { return PMIx_Abort(status, "", NULL, 0); }
int MPI_Finalize(void) { return PMIx_Fence(&job, 1, NULL, 0) || PMIx_Finalize(NULL, 0); }

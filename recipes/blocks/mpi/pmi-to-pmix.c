/* pmi-to-pmix COMMAND...: lets an MPICH that speaks only PMI-1 run under a PMIx server, such as srun --mpi=pmix.
 *
 * The command gets a socket, on which one thread answers PMI-1's lines of text. At each barrier, a rank publishes
 * all its new pairs as one PMIx value and reads every other rank's; asking PMIx for a key that nobody has put would
 * hang. That costs each rank one look-up for every other, so MPICH's own PMIx support suits large jobs better.
 * The main thread passes on signals, and ends as the command ends.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* What this needs of the PMIx Standard's ABI. The macros in libpmix's headers differ between its releases. */
enum { PMIX_SUCCESS = 0, PMIX_BOOL = 1, PMIX_STRING = 3, PMIX_GLOBAL = 3 };
#define PMIX_RANK_WILDCARD (UINT32_MAX - 1)
typedef struct { char nspace[256]; uint32_t rank; } pmix_proc_t;
typedef struct { uint16_t type; union { bool flag; char *string; uint32_t uint32; void *room[3]; } data; } pmix_value_t;
typedef struct { char key[512]; uint32_t flags; pmix_value_t value; } pmix_info_t;
int PMIx_Init(pmix_proc_t *, pmix_info_t *, size_t);
int PMIx_Finalize(const pmix_info_t *, size_t);
int PMIx_Abort(int, const char *, pmix_proc_t *, size_t);
int PMIx_Put(uint8_t, const char *, pmix_value_t *);
int PMIx_Commit(void);
int PMIx_Fence(const pmix_proc_t *, size_t, const pmix_info_t *, size_t);
int PMIx_Get(const pmix_proc_t *, const char *, const pmix_info_t *, size_t, pmix_value_t **);
const char *PMIx_Error_string(int);

static const pmix_info_t collect = {.key = "pmix.collect", .value = {PMIX_BOOL, {.flag = true}}};
static const pmix_info_t optional = {.key = "pmix.optional", .value = {PMIX_BOOL, {.flag = true}}};
static pmix_proc_t self, job;
static unsigned size;
static int channel;
static void *pairs; /* A tree of "KEY=VALUE" strings. */
static char *unpublished;
static size_t unpublished_length;
static FILE *new_pairs;
static atomic_bool inside_mpi;

/* The other ranks would wait for this one for ever. */
static _Noreturn void end_job(int status, const char *why)
{
    fprintf(stderr, "pmi-to-pmix: rank %u: %s\n", self.rank, why);
    PMIx_Abort(status, why, NULL, 0);
    _exit(status);
}

static void check(int status, const char *call)
{
    char why[200];

    if (status == PMIX_SUCCESS)
        return;
    snprintf(why, sizeof why, "%s failed: %s", call, PMIx_Error_string(status));
    end_job(1, why);
}

static int by_key(const void *one, const void *other)
{
    return strncmp(one, other, strcspn(one, "=") + 1);
}

static void remember(const char *pair)
{
    char *copy = strdup(pair), **slot = copy ? tsearch(copy, &pairs, by_key) : NULL;

    if (!slot)
        end_job(1, "out of memory");
    if (*slot != copy) {
        free(*slot);
        *slot = copy;
    }
}

static void barrier(void)
{
    static unsigned round;
    char key[32];

    snprintf(key, sizeof key, "imgbuild.pmi.%u", round++);
    fputc('\n', new_pairs); /* PMIx would turn an empty string into none. */
    fclose(new_pairs);
    pmix_value_t mine = {.type = PMIX_STRING, .data.string = unpublished};
    check(PMIx_Put(PMIX_GLOBAL, key, &mine), "PMIx_Put");
    check(PMIx_Commit(), "PMIx_Commit");
    free(unpublished);
    new_pairs = open_memstream(&unpublished, &unpublished_length);

    check(PMIx_Fence(&job, 1, &collect, 1), "PMIx_Fence");
    for (pmix_proc_t peer = self; (peer.rank = (peer.rank + 1) % size) != self.rank;) {
        pmix_value_t *theirs;
        char *rest;

        check(PMIx_Get(&peer, key, NULL, 0, &theirs), "PMIx_Get");
        if (theirs->type != PMIX_STRING)
            end_job(1, "PMIx changed the type of a value");
        for (char *pair = strtok_r(theirs->data.string, "\n", &rest); pair; pair = strtok_r(NULL, "\n", &rest))
            remember(pair);
        free(theirs->data.string);
        free(theirs);
    }
}

/* The pair "KEY=VALUE" for a line's key, with what follows " value=" if there is any. */
static char *pair_in(const char *line)
{
    const char *key = strstr(line, " key="), *value = strstr(line, " value=");
    char *pair;

    if (!key || asprintf(&pair, "%.*s=%s", (int)strcspn(key + 5, " "), key + 5, value ? value + 7 : "") < 0)
        end_job(1, "a PMI command has no key");
    return pair;
}

static bool is(const char *line, const char *command)
{
    size_t length = strlen(command);

    return !strncmp(line, "cmd=", 4) && !strncmp(line + 4, command, length) && strchr(" ", line[4 + length]);
}

static void answer(const char *line)
{
    if (is(line, "init")) {
        inside_mpi = true;
        dprintf(channel, "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\n");
    } else if (is(line, "get_maxes")) {
        dprintf(channel, "cmd=maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024\n");
    } else if (is(line, "get_appnum")) {
        dprintf(channel, "cmd=appnum rc=0 appnum=0\n");
    } else if (is(line, "get_universe_size")) {
        dprintf(channel, "cmd=universe_size rc=0 size=%u\n", size);
    } else if (is(line, "get_my_kvsname")) {
        dprintf(channel, "cmd=my_kvsname rc=0 kvsname=%s\n", self.nspace);
    } else if (is(line, "put")) {
        char *pair = pair_in(line);

        remember(pair);
        fprintf(new_pairs, "%s\n", pair);
        free(pair);
        dprintf(channel, "cmd=put_result rc=0\n");
    } else if (is(line, "get")) {
        char *pair = pair_in(line), **found = tfind(pair, &pairs, by_key);

        if (found)
            dprintf(channel, "cmd=get_result rc=0 value=%s\n", strchr(*found, '=') + 1);
        else
            dprintf(channel, "cmd=get_result rc=-1 msg=key_not_found value=unknown\n");
        free(pair);
    } else if (is(line, "barrier_in")) {
        barrier();
        dprintf(channel, "cmd=barrier_out rc=0\n");
    } else if (is(line, "finalize")) {
        inside_mpi = false;
        dprintf(channel, "cmd=finalize_ack rc=0\n");
    } else if (is(line, "abort")) {
        const char *code = strstr(line, "exitcode=");

        end_job(code ? atoi(code + 9) : 1, "the program called MPI_Abort");
    } else {
        end_job(1, "the program asked for MPI_Comm_spawn or a name service, which need srun --mpi=pmi2");
    }
}

static void *serve(void *unused)
{
    FILE *requests = fdopen(channel, "r");
    char *line = NULL;
    size_t room = 0;

    while (getline(&line, &room, requests) > 0) {
        line[strcspn(line, "\n")] = '\0';
        answer(line);
    }
    return unused;
}

static void join_job(void)
{
    pmix_value_t *value;
    char *pair;

    if (PMIx_Init(&self, NULL, 0) != PMIX_SUCCESS)
        end_job(1, "cannot reach the PMIx server; under pyxis, try srun --no-container-remap-root");
    job = self;
    job.rank = PMIX_RANK_WILDCARD;
    check(PMIx_Get(&job, "pmix.job.size", NULL, 0, &value), "PMIx_Get");
    size = value->data.uint32;
    /* Which ranks share a node. Without it, MPICH compares host names. */
    if (PMIx_Get(&job, "pmix.anlmap", &optional, 1, &value) == PMIX_SUCCESS && value->type == PMIX_STRING &&
        strlen(value->data.string) < 900 && asprintf(&pair, "PMI_process_mapping=%s", value->data.string) > 0)
        remember(pair);
    new_pairs = open_memstream(&unpublished, &unpublished_length);
}

static void export(const char *name, unsigned number)
{
    char text[16];

    snprintf(text, sizeof text, "%u", number);
    setenv(name, text, 1);
}

static pid_t start(char **command, const sigset_t *mask)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends))
        end_job(1, strerror(errno));
    channel = ends[0];
    fcntl(channel, F_SETFD, FD_CLOEXEC);
    export("PMI_FD", ends[1]);
    export("PMI_RANK", self.rank);
    export("PMI_SIZE", size);
    export("MPIR_CVAR_PMI_VERSION", 1); /* MPICH 5 would see PMIx's variables, and abort. */
    pid_t child = fork();
    if (child < 0)
        end_job(1, strerror(errno));
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        sigprocmask(SIG_SETMASK, mask, NULL);
        execvp(command[0], command);
        dprintf(STDERR_FILENO, "pmi-to-pmix: cannot run %s: %m\n", command[0]);
        _exit(127);
    }
    close(ends[1]);
    return child;
}

int main(int argc, char **argv)
{
    sigset_t all, before;
    pthread_t server;
    int status, number;

    if (argc < 2) {
        fputs("usage: pmi-to-pmix COMMAND...\n", stderr);
        return 2;
    }
    /* Before PMIx starts its threads, so that none of them takes a signal. */
    signal(SIGCHLD, SIG_DFL);
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    join_job();
    pid_t child = start(argv + 1, &before);
    if (pthread_create(&server, NULL, serve, NULL))
        end_job(1, "cannot start a thread");

    while (waitpid(child, &status, WNOHANG) != child)
        if (sigwait(&all, &number) == 0 && number != SIGCHLD && number != SIGPIPE)
            kill(child, number);
    status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    if (inside_mpi)
        end_job(status ? status : 1, "the program ended without MPI_Finalize");
    PMIx_Finalize(NULL, 0);
    _exit(status);
}

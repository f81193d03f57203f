/* A libnccl.so.2 that moves no data. It prints its calls, and is as slow to take each as a non-blocking
 * communicator may be: a call made before the last one was taken aborts. MOCK_NCCL_RESULT is the result of a
 * sum in bf16, and MOCK_NCCL_MISUSE a reason to refuse the connection. */
#include <stdio.h>
#include <stdlib.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

enum { SUCCESS = 0, INVALID_USAGE = 5, IN_PROGRESS = 7, BFLOAT16 = 9, POLLS = 3 };

typedef struct {
    int polls_left, result;
} communicator;

typedef struct {
    char bytes[128];
} unique_id;

typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking;
} configuration;

static int begin(communicator *comm)
{
    if (comm->polls_left > 0 || comm->result != SUCCESS)
        abort();
    comm->polls_left = POLLS;
    return IN_PROGRESS;
}

static int collective(const char *name, const char *from, const char *to, size_t count, int type,
                      communicator *comm)
{
    printf("%s %zu of type %d, %td bytes on\n", name, count, type, to - from);
    int result = begin(comm);
    const char *fault = getenv("MOCK_NCCL_RESULT");
    if (fault && type == BFLOAT16)
        comm->result = (int)strtol(fault, NULL, 10);
    return result;
}

int ncclGetVersion(int *version)
{
    *version = 22809;
    return SUCCESS;
}

int ncclGetUniqueId(unique_id *id)
{
    id->bytes[127] = 42;
    return SUCCESS;
}

int ncclCommInitRankConfig(communicator **comm, int size, unique_id id, int rank, const configuration *config)
{
    if (id.bytes[127] != 42 || rank >= size || config->magic != 0xcafebeef || config->blocking != 0)
        abort();
    printf("connect at run time: %s\n", getenv("NCCL_RUNTIME_CONNECT"));
    if (getenv("MOCK_NCCL_MISUSE"))
        return INVALID_USAGE;
    *comm = calloc(1, sizeof **comm);
    return begin(*comm);
}

int ncclCommGetAsyncError(communicator *comm, int *result)
{
    comm->polls_left -= comm->polls_left > 0;
    *result = comm->polls_left > 0 ? IN_PROGRESS : comm->result;
    return SUCCESS;
}

const char *ncclGetErrorString(int result)
{
    return result == 6 ? "remote error" : "other error";
}

const char *ncclGetLastError(const communicator *comm)
{
    (void)comm;
    return getenv("MOCK_NCCL_MISUSE") ? getenv("MOCK_NCCL_MISUSE") : "as the test asked";
}

int ncclAllReduce(const void *from, void *to, size_t count, int type, int op, communicator *comm,
                  void *stream)
{
    (void)op, (void)stream;
    return collective("all-reduce", from, to, count, type, comm);
}

int ncclReduceScatter(const void *from, void *to, size_t count, int type, int op, communicator *comm,
                      void *stream)
{
    (void)op, (void)stream;
    return collective("reduce-scatter", from, to, count, type, comm);
}

int ncclAllGather(const void *from, void *to, size_t count, int type, communicator *comm, void *stream)
{
    (void)stream;
    return collective("all-gather", from, to, count, type, comm);
}

int ncclCommFinalize(communicator *comm)
{
    puts("finalize");
    return begin(comm);
}

int ncclCommDestroy(communicator *comm)
{
    begin(comm);
    free(comm);
    puts("destroy");
    return SUCCESS;
}

int ncclCommAbort(communicator *comm)
{
    free(comm);
    puts("abort");
    return fflush(stdout);
}

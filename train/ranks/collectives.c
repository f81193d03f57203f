#include "train/ranks/collectives.h"

#include <stdlib.h>

enum { CHUNK_VALUES = 1 << 18 };

/* The CPU: every rank gathers a chunk from all, and sums it in float32 in rank order. */

typedef struct {
    vl_ranks *ranks;
    int rank, size;
    char *gathered;
    float sum[CHUNK_VALUES], term[CHUNK_VALUES];
} host_state;

/* A rank that does not want the sum passes NULL for `to`. */
static void sum_across(host_state *host, char *to, const char *from, vl_dtype dtype, int64_t count)
{
    size_t width = vl_dtype_size(dtype);
    for (size_t done = 0; done < (size_t)count; done += CHUNK_VALUES) {
        size_t chunk = VL_MIN((size_t)count - done, CHUNK_VALUES);
        vl_ranks_gather(host->ranks, host->gathered, from + done * width, chunk * width);
        if (!to)
            continue;
        vl_convert(host->sum, VL_F32, host->gathered, dtype, chunk);
        for (size_t rank = 1; rank < (size_t)host->size; rank++) {
            vl_convert(host->term, VL_F32, host->gathered + rank * chunk * width, dtype, chunk);
            for (size_t i = 0; i < chunk; i++)
                host->sum[i] += host->term[i];
        }
        vl_convert(to + done * width, dtype, host->sum, VL_F32, chunk);
    }
}

static void host_all_reduce(const vl_collectives *c, void *values, vl_dtype dtype, int64_t count)
{
    sum_across(c->state, values, values, dtype, count);
}

static void host_reduce_scatter(const vl_collectives *c, void *shard, const void *whole, vl_dtype dtype,
                                int64_t count)
{
    host_state *host = c->state;
    int64_t bytes = count * (int64_t)vl_dtype_size(dtype);
    for (int rank = 0; rank < host->size && count > 0; rank++)
        sum_across(host, rank == host->rank ? shard : NULL, (const char *)whole + rank * bytes, dtype, count);
}

static void host_all_gather(const vl_collectives *c, void *whole, const void *shard, int64_t bytes)
{
    const host_state *host = c->state;
    vl_ranks_gather(host->ranks, whole, shard, (size_t)bytes);
}

static void destroy_host(vl_collectives *c)
{
    host_state *host = c->state;
    free(host->gathered);
    free(host);
    free(c);
}

vl_status vl_collectives_open(vl_ranks *ranks, const vl_kernels *kernels, vl_collectives **out, vl_error *err)
{
    const vl_launch *launch = vl_ranks_launch(ranks);
    *out = NULL;
    if (launch->size == 1)
        return VL_OK;
    double gpus = kernels->is_gpu;
    vl_ranks_reduce(ranks, VL_SUM, &gpus, 1);
    if (gpus > 0 && gpus < launch->size)
        return vl_fail(err, VL_USAGE, "only %.0f of the %d ranks have a GPU; all need one, or --device cpu",
                       gpus, launch->size);
    if (kernels->is_gpu)
        return vl_nccl_open(ranks, kernels, out, err);

    host_state *host = vl_allocate(1, sizeof *host);
    host->ranks = ranks;
    host->rank = launch->rank;
    host->size = launch->size;
    host->gathered = vl_allocate_raw((size_t)launch->size * CHUNK_VALUES, sizeof(float));
    *out = vl_allocate(1, sizeof **out);
    **out = (vl_collectives){"sockets",           host,           destroy_host, host_all_reduce,
                             host_reduce_scatter, host_all_gather};
    return VL_OK;
}

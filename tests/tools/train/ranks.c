/* ranks FOLDER TIMEOUT_SECONDS WHAT: joins the launcher's other processes, and then
 *
 *   exchange   runs every exchange and collective, and checks each against arithmetic
 *   loop       meets the others again and again; the file FOLDER/hang-RANK makes it hang, and
 *              FOLDER/leave-RANK leave
 *   nccl       makes one call of each kind to whatever libnccl.so.2 is found, with host memory
 *   hung-gpu   as nccl, but rank 1's GPU never comes to its collectives, while its host runs ahead
 *   busy-gpu   as nccl, but the driver answers no question for a while
 *   stray      makes a call that the others do not make
 *   place      prints its place and its GPU among four, without joining */
#include "shared/base/log.h"
#include "shared/files/files.h"
#include "train/ranks/collectives.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { COUNT = 300007 }; /* more than one chunk, and not round */

static void check_exchanges(vl_ranks *ranks, int rank, int size)
{
    int word = rank == 0 ? 42 : 0, *all = vl_allocate((size_t)size, sizeof *all);
    vl_ranks_broadcast(ranks, &word, sizeof word);
    VL_ASSERT(word == 42);
    vl_ranks_gather(ranks, all, &rank, sizeof rank);
    for (int i = 0; i < size; i++)
        VL_ASSERT(all[i] == i);
    free(all);

    vl_buffer joined = {0};
    vl_ranks_concatenate(ranks, &joined, "abc", (size_t)rank);
    VL_ASSERT(joined.size == (size_t)(size * (size - 1) / 2) &&
              strncmp(joined.data, "aababc", joined.size) == 0);
    vl_buffer_free(&joined);

    double sum = rank + 1, least = rank + 1, most[] = {rank + 1, rank == size - 1 ? NAN : 1};
    vl_ranks_reduce(ranks, VL_SUM, &sum, 1);
    vl_ranks_reduce(ranks, VL_SMALLEST, &least, 1);
    vl_ranks_reduce(ranks, VL_LARGEST, most, 2);
    VL_ASSERT(2 * sum == size * (size + 1) && least == 1 && most[0] == size && isnan(most[1]));

    vl_error err;
    VL_ASSERT(vl_ranks_agree(ranks, VL_OK, &err) == VL_OK);
    vl_status mine = rank == size - 1 ? vl_fail(&err, VL_IO, "disk") : vl_fail(&err, VL_STOPPED, "signal");
    VL_ASSERT(vl_ranks_agree(ranks, mine, &err) == VL_IO && strcmp(err.message, "disk") == 0);
}

/* Element i is (i % 7) * (rank + 1), whose sums bf16 holds exactly. */
static void fill(char *values, vl_dtype dtype, int64_t count, int rank)
{
    for (int64_t i = 0; i < count; i++)
        vl_convert(values + i * (int64_t)vl_dtype_size(dtype), dtype, &(float){(float)(i % 7 * (rank + 1))},
                   VL_F32, 1);
}

static void check_sums(const char *values, vl_dtype dtype, int64_t count, int size)
{
    for (int64_t i = 0; i < count; i++) {
        float value;
        vl_convert(&value, VL_F32, values + i * (int64_t)vl_dtype_size(dtype), dtype, 1);
        VL_ASSERT(2 * value == (float)(i % 7 * size * (size + 1)));
    }
}

static void check_collectives(const vl_collectives *c, vl_dtype dtype, int rank, int size)
{
    int64_t count = (int64_t)COUNT * size, shard_bytes = COUNT * (int64_t)vl_dtype_size(dtype);
    char *whole = vl_allocate((size_t)size, (size_t)shard_bytes),
         *shard = vl_allocate(1, (size_t)shard_bytes);
    fill(whole, dtype, count, rank);
    c->all_reduce(c, whole, dtype, count);
    check_sums(whole, dtype, count, size);
    char *places[] = {shard, whole + rank * shard_bytes};
    for (size_t i = 0; i < VL_COUNT(places); i++) {
        fill(whole, dtype, count, rank);
        c->reduce_scatter(c, places[i], whole, dtype, COUNT);
        c->all_gather(c, whole, places[i], shard_bytes);
        check_sums(whole, dtype, count, size);
    }
    c->all_reduce(c, whole, dtype, 0);
    c->all_gather(c, whole, shard, 0);
    free(shard);
    free(whole);
}

static vl_status exchange(vl_ranks *ranks, int rank, int size, vl_error *err)
{
    check_exchanges(ranks, rank, size);
    vl_kernels *k = vl_cpu_kernels(&(vl_kernel_settings){.threads = 1});
    vl_collectives *c;
    vl_status status = vl_collectives_open(ranks, k, &c, err);
    if (status == VL_OK && size > 1) {
        check_collectives(c, VL_F32, rank, size);
        check_collectives(c, VL_BF16, rank, size);
        c->destroy(c);
    }
    if (status == VL_OK)
        printf("rank %d of %d agrees\n", rank, size);
    k->destroy(k);
    return status;
}

static atomic_bool gpu_hangs, driver_is_busy;

static bool event_passed(const vl_kernels *k, vl_event *event)
{
    (void)k, (void)event;
    while (driver_is_busy)
        vl_sleep_ms(10);
    return !gpu_hangs;
}

static void upset_gpu(vl_ranks *ranks, const vl_collectives *c, const char *how)
{
    if (strcmp(how, "busy-gpu") == 0) {
        driver_is_busy = true;
        vl_sleep_ms(2500);
        driver_is_busy = false;
    } else if (strcmp(how, "hung-gpu") == 0 && vl_ranks_launch(ranks)->rank == 1) {
        float value = 0;
        gpu_hangs = true;
        for (int call = 0; call < 10; call++)
            c->all_reduce(c, &value, VL_F32, 1);
        for (;;)
            vl_sleep_ms(100);
    }
}

static vl_status call_nccl(vl_ranks *ranks, const char *how, vl_error *err)
{
    vl_kernels *k = vl_cpu_kernels(&(vl_kernel_settings){.threads = 1});
    k->is_gpu = true;
    k->event_passed = event_passed;
    vl_collectives *c;
    vl_status status = vl_collectives_open(ranks, k, &c, err);
    if (status == VL_OK) {
        char values[64];
        puts(c->name);
        upset_gpu(ranks, c, how);
        c->all_reduce(c, values, VL_BF16, 3);
        c->reduce_scatter(c, values + 8, values, VL_F32, 5);
        c->all_gather(c, values, values + 16, 7);
        vl_ranks_barrier(ranks);
        c->destroy(c);
    }
    k->destroy(k);
    return status;
}

/* The orders are files, since TSan now and then loses a signal. */
static void loop(vl_ranks *ranks, const char *folder, int rank)
{
    char *hang = vl_format("%s/hang-%d", folder, rank), *leave = vl_format("%s/leave-%d", folder, rank);
    vl_ranks_barrier(ranks);
    puts("joined");
    fflush(stdout);
    for (; !vl_is_file(leave); vl_sleep_ms(10))
        if (!vl_is_file(hang))
            vl_ranks_barrier(ranks);
    free(hang);
    free(leave);
}

static vl_status run(char **words, vl_ranks **ranks, vl_error *err)
{
    vl_launch launch;
    VL_TRY(vl_launch_read(&launch, err));
    if (strcmp(words[3], "place") == 0) {
        int gpu;
        VL_TRY(vl_launch_pick_gpu(&launch, 4, &gpu, err));
        printf("%s %d/%d %d/%d gpu %d\n", launch.launcher ? launch.launcher : "alone", launch.rank,
               launch.size, launch.local_rank, launch.local_size, gpu);
        return VL_OK;
    }
    VL_TRY(vl_ranks_join(&launch, words[1], strtod(words[2], NULL), ranks, err));
    if (strcmp(words[3], "exchange") == 0)
        return exchange(*ranks, launch.rank, launch.size, err);
    if (strcmp(words[3], "nccl") == 0 || vl_ends_with(words[3], "-gpu"))
        return call_nccl(*ranks, words[3], err);
    if (strcmp(words[3], "pick-of-2") == 0) {
        int gpu;
        VL_TRY(vl_launch_pick_gpu(vl_ranks_launch(*ranks), 2, &gpu, err));
        printf("%d\n", gpu);
        return VL_OK;
    }
    if (strcmp(words[3], "stray") == 0)
        return vl_ranks_agree(*ranks, VL_OK, err);
    loop(*ranks, words[1], launch.rank);
    return VL_OK;
}

int main(int argc, char **argv)
{
    VL_ASSERT(argc == 4);
    vl_ranks *ranks = NULL;
    vl_error err;
    vl_status status = run(argv, &ranks, &err);
    if (status != VL_OK)
        vl_log_error(&err);
    vl_ranks_leave(ranks);
    return vl_exit_code(status);
}

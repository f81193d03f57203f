#include "train/ranks/ranks.h"

#include "shared/files/files.h"
#include "train/ranks/collectives.h"
#include "train/ranks/link.h"
#include "train/ranks/watch.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const double longest_join_seconds = 300;

struct vl_ranks {
    vl_launch launch;
    vl_link *links;
    vl_watch *watch;
    vl_buffer scratch;
};

typedef enum { BARRIER, BROADCAST, GATHER, CONCATENATE, REDUCE, AGREE } operation;

/* Goes before the bytes of an exchange. All ranks must agree on the first two fields. */
typedef struct {
    uint64_t operation, common_size;
    uint64_t size;
} header;

static void survey_node(vl_ranks *ranks)
{
    vl_launch *launch = &ranks->launch;
    vl_rank_place mine = vl_rank_place_find(), *all = vl_allocate((size_t)launch->size, sizeof *all);
    vl_ranks_gather(ranks, all, &mine, sizeof mine);
    launch->node = vl_node_of(launch->rank, all, launch->size);
    launch->local_size = launch->local_size ? launch->local_size : launch->node.ranks;
    free(all);
}

vl_status vl_ranks_join(const vl_launch *launch, const char *folder, double timeout_seconds, vl_ranks **out,
                        vl_error *err)
{
    vl_ranks *ranks = vl_allocate(1, sizeof *ranks);
    ranks->launch = *launch;
    ranks->links = vl_allocate((size_t)launch->size, sizeof *ranks->links);
    for (int rank = 0; rank < launch->size; rank++)
        ranks->links[rank] = (vl_link){{-1, -1}};
    if (launch->size > 1) {
        vl_nccl_set_defaults();
        char *place = folder ? vl_copy_text(folder) : vl_user_cache_folder("vltune");
        vl_status status =
            vl_rendezvous(launch, place, VL_MIN(timeout_seconds, longest_join_seconds), ranks->links, err);
        free(place);
        if (status != VL_OK) {
            vl_ranks_leave(ranks);
            return status;
        }
        for (int rank = 0; rank < launch->size; rank++)
            if (ranks->links[rank].sockets[VL_DATA_CHANNEL] >= 0)
                vl_link_tune(ranks->links[rank].sockets[VL_DATA_CHANNEL], 0);
        ranks->watch = vl_watch_start(launch, ranks->links, timeout_seconds);
    }
    survey_node(ranks);
    *out = ranks;
    return VL_OK;
}

void vl_ranks_let_rank_0_finish(vl_ranks *ranks)
{
    if (!ranks || !ranks->watch)
        return;
    vl_watch_stop(ranks->watch);
    ranks->watch = NULL;
    if (ranks->launch.rank != 0)
        vl_link_await_end(ranks->links[0].sockets[VL_DATA_CHANNEL]);
}

void vl_ranks_leave(vl_ranks *ranks)
{
    if (!ranks)
        return;
    vl_watch_stop(ranks->watch);
    for (int rank = 0; rank < ranks->launch.size; rank++)
        vl_link_close(&ranks->links[rank]);
    vl_buffer_free(&ranks->scratch);
    free(ranks->links);
    free(ranks);
}

const vl_launch *vl_ranks_launch(const vl_ranks *ranks)
{
    return &ranks->launch;
}

vl_watch *vl_ranks_watch(const vl_ranks *ranks)
{
    return ranks->watch;
}

void vl_ranks_be_patient(vl_ranks *ranks, bool patient)
{
    if (ranks->watch)
        vl_watch_be_patient(ranks->watch, patient);
}

__attribute__((noreturn)) static void give_up(const vl_ranks *ranks, const char *what, int rank)
{
    char cause[128];
    snprintf(cause, sizeof cause, "%s rank %d", what, rank);
    vl_watch_give_up(ranks->watch, cause);
}

static void send_to(const vl_ranks *ranks, int rank, header head, const void *bytes, size_t size)
{
    int socket = ranks->links[rank].sockets[VL_DATA_CHANNEL];
    head.size = size;
    if (!vl_link_send(socket, &head, sizeof head) || !vl_link_send(socket, bytes, size))
        give_up(ranks, "lost the connection to", rank);
}

static void append_from(vl_ranks *ranks, int rank, header expected)
{
    int socket = ranks->links[rank].sockets[VL_DATA_CHANNEL];
    header head;
    if (!vl_link_receive(socket, &head, sizeof head))
        give_up(ranks, "lost the connection to", rank);
    if (head.operation != expected.operation || head.common_size != expected.common_size)
        give_up(ranks, "all ranks need the same flags and version, but this one is out of step with", rank);
    if (!vl_link_receive(socket, vl_buffer_extend(&ranks->scratch, head.size), head.size))
        give_up(ranks, "lost the connection to", rank);
}

/* Returns every rank's bytes in rank order, by way of rank 0. They last until the next exchange. */
static const vl_buffer *exchange(vl_ranks *ranks, header head, const void *mine, size_t size)
{
    vl_buffer *all = &ranks->scratch;
    vl_buffer_truncate(all, 0);
    vl_buffer_extend(all, 0);
    if (ranks->launch.rank == 0 && size > 0)
        vl_buffer_append(all, mine, size);
    if (!ranks->watch)
        return all;
    vl_watch_enter(ranks->watch);
    if (ranks->launch.rank == 0) {
        for (int rank = 1; rank < ranks->launch.size; rank++)
            append_from(ranks, rank, head);
        for (int rank = 1; rank < ranks->launch.size; rank++)
            send_to(ranks, rank, head, all->data, all->size);
    } else {
        send_to(ranks, 0, head, mine, size);
        append_from(ranks, 0, head);
    }
    vl_watch_exit(ranks->watch);
    return all;
}

void vl_ranks_barrier(vl_ranks *ranks)
{
    exchange(ranks, (header){BARRIER}, "", 0);
}

void vl_ranks_broadcast(vl_ranks *ranks, void *bytes, size_t size)
{
    const vl_buffer *sent = exchange(ranks, (header){BROADCAST, size}, bytes, ranks->launch.rank ? 0 : size);
    if (size > 0)
        memcpy(bytes, sent->data, size);
}

void vl_ranks_gather(vl_ranks *ranks, void *all, const void *mine, size_t size)
{
    const vl_buffer *gathered = exchange(ranks, (header){GATHER, size}, mine, size);
    if (size > 0)
        memcpy(all, gathered->data, gathered->size);
}

void vl_ranks_concatenate(vl_ranks *ranks, vl_buffer *all, const void *mine, size_t size)
{
    const vl_buffer *gathered = exchange(ranks, (header){CONCATENATE}, mine, size);
    vl_buffer_append(all, gathered->data, gathered->size);
}

static double combine(vl_reduction reduction, double a, double b)
{
    if (reduction == VL_SUM || isnan(a) || isnan(b))
        return a + b;
    return reduction == VL_SMALLEST ? VL_MIN(a, b) : VL_MAX(a, b);
}

void vl_ranks_reduce(vl_ranks *ranks, vl_reduction reduction, double *values, size_t count)
{
    size_t size = count * sizeof *values;
    const double *all = (const void *)exchange(ranks, (header){REDUCE, size}, values, size)->data;
    for (size_t i = 0; i < count; i++) {
        values[i] = all[i];
        for (size_t rank = 1; rank < (size_t)ranks->launch.size; rank++)
            values[i] = combine(reduction, values[i], all[rank * count + i]);
    }
}

vl_status vl_ranks_agree(vl_ranks *ranks, vl_status status, vl_error *err)
{
    vl_error mine = {VL_OK};
    if (status != VL_OK)
        vl_error_set(&mine, status, "%s", err->message);
    const vl_buffer *all = exchange(ranks, (header){AGREE}, &mine, status == VL_OK ? 0 : sizeof mine);
    const vl_error *failures = (const void *)all->data;
    size_t count = all->size / sizeof mine, chosen = 0;
    if (count == 0)
        return VL_OK;
    while (chosen < count && failures[chosen].status == VL_STOPPED)
        chosen++;
    *err = failures[chosen < count ? chosen : 0];
    return err->status;
}

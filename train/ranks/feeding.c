#include "train/ranks/feeding.h"

#include "shared/base/log.h"

#include <unistd.h>

enum { CPUS_PER_RANK = 2 };

static void concatenate(void *ranks, vl_buffer *all, const void *mine, size_t size)
{
    vl_ranks_concatenate(ranks, all, mine, size);
}

static vl_status agree(void *ranks, vl_status status, vl_error *err)
{
    return vl_ranks_agree(ranks, status, err);
}

static void warn_of_few_cpus(const vl_node *node)
{
    int count = CPU_COUNT(&node->cpus);
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    if (count > 0 && count < CPUS_PER_RANK * node->ranks && count < online)
        vl_warn("this node's %d rank%s and the vltune-prep that feeds them may use only %d of its %ld CPUs; "
                "give mpirun --bind-to none, or srun a larger --cpus-per-task",
                node->ranks, vl_plural(node->ranks), count, online);
}

vl_status vl_ranks_open_feed(vl_ranks *ranks, const vl_settings *settings, const atomic_bool *stop,
                             vl_feed **out, vl_error *err)
{
    const vl_launch *launch = vl_ranks_launch(ranks);
    const vl_node *node = &launch->node;
    if (launch->launcher && launch->rank == node->first_rank && !settings->service.prep.count)
        warn_of_few_cpus(node);
    vl_feed_ranks shared = {launch->rank, launch->size, node->first_rank, node->cpus, ranks,
                            concatenate,  agree};
    return vl_feed_open(settings, &(vl_feed_setup){shared, .stop = stop}, out, err);
}

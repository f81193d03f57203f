#include "train/ranks/node.h"

#include "shared/files/files.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

/* Where a control group hides the other GPUs, the variable counts from 0 in every rank. */
static uint64_t hash_visible_gpus(void)
{
    uint64_t allowed = 0;
    for (int gpu = 0; gpu < 64; gpu++) {
        char path[32];
        snprintf(path, sizeof path, "/dev/nvidia%d", gpu);
        allowed |= (uint64_t)(access(path, R_OK) == 0) << gpu;
    }
    const char *visible = vl_environment("CUDA_VISIBLE_DEVICES", "");
    return XXH3_64bits_withSeed(visible, strlen(visible), allowed);
}

vl_rank_place vl_rank_place_find(void)
{
    vl_rank_place mine = {.node.user = geteuid(), .gpus = hash_visible_gpus()};
    gethostname(mine.node.host, sizeof mine.node.host - 1);
    FILE *boot = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (boot) {
        if (!fgets(mine.node.boot, sizeof mine.node.boot, boot))
            memset(mine.node.boot, 0, sizeof mine.node.boot);
        fclose(boot);
    }
    struct stat network;
    if (stat("/proc/self/ns/net", &network) == 0)
        mine.node.network = network.st_ino;
    sched_getaffinity(0, sizeof mine.cpus, &mine.cpus);
    return mine;
}

vl_node vl_node_of(int rank, const vl_rank_place *all, int count)
{
    const vl_rank_place *mine = &all[rank];
    vl_node node = {0};
    for (const vl_rank_place *other = all; other < all + count; other++) {
        if (memcmp(&other->node, &mine->node, sizeof mine->node) != 0)
            continue;
        if (node.ranks++ == 0)
            node.first_rank = (int)(other - all);
        CPU_OR(&node.cpus, &node.cpus, &other->cpus);
        cpu_set_t common;
        CPU_AND(&common, &mine->cpus, &other->cpus);
        node.cpu_sharers += other == mine || CPU_COUNT(&common) > 0;
        node.gpu_sharers += other->gpus == mine->gpus;
        node.gpu_place += other->gpus == mine->gpus && other < mine;
    }
    return node;
}

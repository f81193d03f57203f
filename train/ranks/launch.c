#include "train/ranks/launch.h"

#include "shared/base/log.h"
#include "shared/base/thread.h"
#include "shared/files/files.h"
#include "shared/options/groups/training.h"

#include <stdio.h>
#include <stdlib.h>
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

enum { PARENT_POLL_MS = 100 };

/* The variables of one launcher. It is in use when `size` is set. */
typedef struct {
    const char *name, *size, *rank, *local_rank, *local_size;
    const char *job[2]; /* the same on every node, which torchrun's count of restarts is not */
} launcher;

// clang-format off
static const launcher launchers[] = {
    {"torchrun", "WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
     {"MASTER_PORT", "TORCHELASTIC_RUN_ID"}},
    {"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", {"PMIX_NAMESPACE"}},
    {"mpirun", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {"SLURM_JOB_ID"}},
    {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", NULL, {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
};
// clang-format on

static const char *variable(const char *name)
{
    return name ? vl_environment(name, "") : "";
}

static bool is_set(const char *name)
{
    return variable(name)[0] != '\0';
}

static bool is_in_use(const launcher *candidate)
{
    /* srun's PMI plug-in sets PMI_SIZE too, and a shell from `srun --pty` is one process whatever the step.
     */
    if (strcmp(candidate->size, "PMI_SIZE") == 0 && !is_set("MPI_LOCALRANKID") && is_set("SLURM_STEP_ID"))
        return false;
    if (strcmp(candidate->name, "srun") == 0 && is_set("SLURM_PTY_PORT"))
        return false;
    return is_set(candidate->size);
}

static vl_status read_number(const launcher *from, const char *name, int least, int most, int *out,
                             vl_error *err)
{
    if (!is_set(name))
        return vl_fail(err, VL_USAGE,
                       "%s is set but %s is not, so this process does not know its place; start it with "
                       "`torchrun --no-python`, mpirun or srun, and do not set %s yourself",
                       from->size, name, from->size);
    char *end;
    long number = strtol(variable(name), &end, 10);
    if (*end || number < least || number > most)
        return vl_fail(err, VL_USAGE, "%s is '%s', but must be a number from %d to %d", name, variable(name),
                       least, most);
    *out = (int)number;
    return VL_OK;
}

/* Slurm writes the tasks on each node as "8(x3),4". */
static int slurm_local_size(void)
{
    long node = strtol(variable("SLURM_NODEID"), NULL, 10);
    const char *counts = variable("SLURM_STEP_TASKS_PER_NODE");
    while (counts && *counts) {
        char *end;
        long tasks = strtol(counts, &end, 10);
        long nodes = vl_starts_with(end, "(x") ? strtol(end + 2, NULL, 10) : 1;
        if (tasks < 1 || tasks > VL_MAX_RANKS || nodes < 1)
            return 0;
        if (node < nodes)
            return (int)tasks;
        node -= nodes;
        counts = strchr(end, ',') ? strchr(end, ',') + 1 : NULL;
    }
    return 0;
}

static vl_status read_launcher(const launcher *from, vl_launch *launch, vl_error *err)
{
    *launch = (vl_launch){.launcher = from->name};
    VL_TRY(read_number(from, from->size, 1, VL_MAX_RANKS, &launch->size, err));
    VL_TRY(read_number(from, from->local_rank, 0, launch->size - 1, &launch->local_rank, err));
    VL_TRY(read_number(from, from->rank, 0, launch->size - 1, &launch->rank, err));
    if (!from->local_size)
        launch->local_size = slurm_local_size();
    else if (is_set(from->local_size))
        VL_TRY(read_number(from, from->local_size, launch->local_rank + 1, launch->size, &launch->local_size,
                           err));
    snprintf(launch->address, sizeof launch->address, "%s", variable("MASTER_ADDR"));
    snprintf(launch->job, sizeof launch->job, "%s %.70s %.70s", from->name, variable(from->job[0]),
             variable(from->job[1]));
    return VL_OK;
}

vl_status vl_launch_read(vl_launch *launch, vl_error *err)
{
    for (size_t i = 0; i < VL_COUNT(launchers); i++)
        if (is_in_use(&launchers[i]))
            return read_launcher(&launchers[i], launch, err);
    if (strtol(variable("SLURM_NTASKS"), NULL, 10) > 1)
        vl_warn("this Slurm job has %s tasks, but srun did not start this process, so it trains alone",
                variable("SLURM_NTASKS"));
    *launch = (vl_launch){.size = 1, .local_size = 1};
    return VL_OK;
}

/* PR_SET_PDEATHSIG would also fire when only the launcher's thread that started this process ends. */
static void *watch_parent(void *first_parent)
{
    while (getppid() == *(pid_t *)first_parent)
        vl_sleep_ms(PARENT_POLL_MS);
    vl_log(
        "error: the launcher died; this rank stops, and the same command resumes from the last checkpoint");
    _exit(vl_exit_code(VL_FAILED));
}

void vl_launch_follow(const vl_launch *launch)
{
    /* Slurm ends a step's tasks itself, and ranks whose variables were set by hand may outlive their shell.
     */
    const char *name = launch->launcher ? launch->launcher : "";
    if (strcmp(name, "mpirun") != 0 && (strcmp(name, "torchrun") != 0 || !is_set("TORCHELASTIC_RUN_ID")))
        return;
    static pid_t parent; /* the thread lasts as long as the process */
    parent = getppid();
    pthread_detach(vl_thread_start(watch_parent, &parent));
}

vl_status vl_launch_pick_gpu(const vl_launch *launch, int visible, int *gpu, vl_error *err)
{
    /* A launcher may show each rank only its own GPU. */
    *gpu = visible == 1 ? 0 : launch->local_rank;
    int wanted = VL_MAX(launch->local_size, launch->local_rank + 1);
    /* Or it may show them to groups of ranks, as Slurm's --gpu-bind=closest does. */
    if (wanted > visible && launch->node.gpu_sharers < launch->node.ranks &&
        launch->node.gpu_sharers <= visible)
        *gpu = launch->node.gpu_place;
    else if (visible != 1 && wanted > visible)
        return vl_fail(err, VL_USAGE,
                       "this node runs %d ranks but has %d visible GPUs; start one rank per GPU", wanted,
                       visible);
    if (launch->local_rank == 0 && launch->local_size > 0 && launch->local_size < visible)
        vl_warn(
            "only %d of the %d visible GPUs will train, and the global batch counts only those; to use all, "
            "start with `torchrun --no-python --nproc_per_node %d vltune-train ...`",
            launch->local_size, visible, visible);
    return VL_OK;
}

/* The CPU table itself: its memory, and streams on which everything has always finished. */
#include "kernels/cpu/operations.h"
#include "shared/base/log.h"
#include "shared/files/files.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Distributions build OpenBLAS with buffers for this many callers at once. */
enum { MOST_THREADS = 64, ALIGNMENT = 256 };

struct vl_event {
    double seconds;
};

static vl_status allocate(const vl_kernels *k, vl_memory kind, int64_t bytes, void **out, vl_error *err)
{
    (void)k, (void)kind;
    *out = NULL;
    if (posix_memalign(out, ALIGNMENT, (size_t)VL_MAX(bytes, 1)) != 0)
        return vl_fail(err, VL_FAILED, "out of memory: the host refused %s", vl_size((double)bytes).text);
    return VL_OK;
}

static void release(const vl_kernels *k, vl_memory kind, void *memory)
{
    (void)k, (void)kind;
    free(memory);
}

static int64_t group_number(const char *mount, const char *group, const char *name, const char *label)
{
    char *path = vl_format("/sys/fs/cgroup%s%s/%s", mount, group, name);
    int64_t number = vl_file_number(path, label);
    free(path);
    return number;
}

/* What the control group and those above it leave. Slurm limits the job, several levels above a task. */
static int64_t room_in_group(char *group, bool version_1)
{
    const char *mount = version_1 ? "/memory" : "";
    for (int64_t room = INT64_MAX;; *strrchr(group, '/') = '\0') {
        int64_t limit = group_number(mount, group, version_1 ? "memory.limit_in_bytes" : "memory.max", "");
        int64_t used = group_number(mount, group, "memory.stat", version_1 ? "total_rss " : "anon ");
        if (limit >= 0 && used >= 0)
            room = VL_MIN(room, VL_MAX(limit - used, 0));
        if (!strchr(group, '/'))
            return room;
    }
}

static int64_t free_bytes(const vl_kernels *k)
{
    (void)k;
    int64_t available = vl_file_number("/proc/meminfo", "MemAvailable:") * VL_KIB;
    if (available < 0)
        available = sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    for (char line[PATH_MAX]; groups && fgets(line, sizeof line, groups);) {
        line[strcspn(line, "\n")] = '\0';
        bool version_1 = strstr(line, ":memory:/");
        if (!version_1 && !vl_starts_with(line, "0::/"))
            continue;
        int64_t room = room_in_group(strchr(line, '/'), version_1);
        available = VL_MIN(available, room);
    }
    if (groups)
        fclose(groups);
    return available;
}

static void copy(const vl_kernels *k, vl_stream stream, void *to, const void *from, int64_t bytes)
{
    (void)k, (void)stream;
    if (bytes > 0)
        memmove(to, from, (size_t)bytes);
}

static vl_event *event_create(const vl_kernels *k)
{
    (void)k;
    return vl_allocate(1, sizeof(vl_event));
}

static void event_destroy(const vl_kernels *k, vl_event *event)
{
    (void)k;
    free(event);
}

static void event_record(const vl_kernels *k, vl_event *event, vl_stream stream)
{
    (void)k, (void)stream;
    event->seconds = vl_seconds();
}

static bool event_passed(const vl_kernels *k, vl_event *event)
{
    (void)k, (void)event;
    return true;
}

static double event_seconds(const vl_kernels *k, vl_event *from, vl_event *to)
{
    (void)k;
    return to->seconds - from->seconds;
}

static void stream_wait(const vl_kernels *k, vl_stream stream, vl_event *event)
{
    (void)k, (void)stream, (void)event;
}

static vl_status host_wait(const vl_kernels *k, vl_event *event, vl_error *err)
{
    (void)k, (void)event, (void)err;
    return VL_OK;
}

static void *stream_handle(const vl_kernels *k, vl_stream stream)
{
    (void)k, (void)stream;
    return NULL;
}

static void range(const vl_kernels *k, const char *name)
{
    (void)k, (void)name;
}

static void destroy(vl_kernels *k)
{
    vl_cpu *cpu = k->state;
    for (int worker = 0; worker < vl_pool_size(cpu->pool); worker++)
        free(cpu->rooms[worker].values);
    free(cpu->rooms);
    vl_pool_destroy(cpu->pool);
    free(cpu);
    free(k);
}

vl_kernels *vl_cpu_kernels(const vl_kernel_settings *settings)
{
    int wanted = settings->threads > 0 ? settings->threads : vl_cpu_count();
    vl_cpu *cpu = vl_allocate(1, sizeof *cpu);
    cpu->pool = vl_pool_create(VL_MIN(wanted, MOST_THREADS));
    int threads = vl_pool_size(cpu->pool);
    cpu->rooms = vl_allocate((size_t)threads, sizeof *cpu->rooms);

    vl_kernels *k = vl_allocate(1, sizeof *k);
    *k = (vl_kernels){
        .dtype = VL_F32,
        .state = cpu,
        .destroy = destroy,
        .allocate = allocate,
        .release = release,
        .free_bytes = free_bytes,
        .copy = copy,
        .event_create = event_create,
        .event_destroy = event_destroy,
        .event_record = event_record,
        .event_passed = event_passed,
        .event_seconds = event_seconds,
        .stream_wait = stream_wait,
        .host_wait = host_wait,
        .stream_handle = stream_handle,
        .range = range,
    };
    snprintf(k->name, sizeof k->name, "CPU, %d thread%s", threads, vl_plural(threads));
    vl_cpu_add_matmuls(k);
    vl_cpu_add_attention(k);
    vl_cpu_add_norms(k);
    vl_cpu_add_layers(k);
    vl_cpu_add_rows(k);
    vl_cpu_add_training(k);
    vl_cpu_add_fp8(k);
    vl_cpu_add_quantisation(k);
    vl_cpu_add_convolution(k);
    vl_cpu_add_delta_rule(k);
    vl_cpu_add_gates(k);
    vl_cpu_add_routing(k);
    vl_cpu_add_kv_cache(k);
    vl_cpu_add_sampling(k);
    return k;
}

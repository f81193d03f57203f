#include "train/session/device.h"

#include "shared/base/log.h"
#include "shared/base/pool.h"
#include "shared/base/thread.h"

#include <stdlib.h>

/* For the kernels that the driver loads on first use, and for NCCL's later connections. */
enum { GPU_RESERVE_BYTES = 640 * VL_MIB };

struct vl_device_opening {
    const vl_settings *settings;
    const vl_launch *launch;
    pthread_t thread;
    vl_kernels *k;
    vl_status status;
    vl_error err;
};

static int ranks_on_node(const vl_launch *launch)
{
    return VL_MAX(VL_MAX(launch->local_size, launch->node.ranks), 1);
}

static vl_status open_device(const vl_settings *settings, const vl_launch *launch, vl_kernels **out,
                             vl_error *err)
{
    const vl_training_options *options = &settings->training;
    vl_kernel_settings wanted = {.threads = (int)settings->data.threads,
                                 .deterministic = options->full_determinism};
    int gpus = options->device == VL_DEVICE_CPU ? 0 : vl_gpu_count();
    if (gpus || options->device == VL_DEVICE_CUDA) {
        if (gpus)
            VL_TRY(vl_launch_pick_gpu(launch, gpus, &wanted.gpu, err));
        return vl_cuda_kernels(&wanted, out, err);
    }
    if (options->device == VL_DEVICE_AUTO && launch->rank == 0)
        vl_log("note: running on the CPU, since %s",
               vl_cuda_built() ? "no GPU is visible" : "this build has no CUDA");
    if (!wanted.threads)
        wanted.threads = VL_MAX(vl_cpu_count() / VL_MAX(launch->node.cpu_sharers, 1), 1);
    *out = vl_cpu_kernels(&wanted);
    return VL_OK;
}

static void *open_in_thread(void *context)
{
    vl_device_opening *opening = context;
    opening->status = open_device(opening->settings, opening->launch, &opening->k, &opening->err);
    return NULL;
}

vl_device_opening *vl_device_start(const vl_settings *settings, const vl_launch *launch)
{
    vl_device_opening *opening = vl_allocate(1, sizeof *opening);
    opening->settings = settings;
    opening->launch = launch;
    opening->thread = vl_thread_start(open_in_thread, opening);
    return opening;
}

vl_status vl_device_finish(vl_device_opening *opening, vl_kernels **out, vl_error *err)
{
    pthread_join(opening->thread, NULL);
    vl_status status = opening->status;
    if (status == VL_OK)
        *out = opening->k;
    else
        *err = opening->err;
    free(opening);
    return status;
}

int64_t vl_device_budget(const vl_kernels *k, const vl_launch *launch)
{
    if (!k->is_gpu)
        return vl_host_free_bytes(k, launch) / 10 * 9;
    int64_t room = k->free_bytes(k) + VL_CUDA_WORKSPACE_BYTES - GPU_RESERVE_BYTES;
    return VL_MAX(room, 0);
}

int64_t vl_host_free_bytes(const vl_kernels *k, const vl_launch *launch)
{
    if (!k->is_gpu)
        return k->free_bytes(k) / ranks_on_node(launch);
    vl_kernels *host = vl_cpu_kernels(&(vl_kernel_settings){.threads = 1});
    int64_t bytes = host->free_bytes(host);
    host->destroy(host);
    return bytes / ranks_on_node(launch);
}

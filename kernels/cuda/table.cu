/* The CUDA table itself: the card, its memory, streams and events, and the failure that stays. */
#include "kernels/cuda/operations.cuh"

extern "C" {
#include "shared/base/log.h"
}

#include <malloc.h>
#include <nvtx3/nvToolsExt.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { NO_FAILURE, FAILURE_BEING_WRITTEN, FAILURE_WRITTEN };

void vl_cuda_fail(const vl_kernels *k, const char *operation, const char *cause)
{
    vl_cuda *cuda = vl_cuda_state(k);
    int expected = NO_FAILURE;
    if (!__atomic_compare_exchange_n(&cuda->failure_state, &expected, FAILURE_BEING_WRITTEN, false,
                                     __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
        return;
    snprintf(cuda->failure, sizeof cuda->failure, "%s: %s", operation, cause);
    __atomic_store_n(&cuda->failure_state, FAILURE_WRITTEN, __ATOMIC_RELEASE);
}

void vl_cuda_warn_if_slow(const vl_kernels *k, vl_slow_kernel kind, double flops, const char *cause, ...)
{
    constexpr double LARGE_FLOPS = 1e10; /* some milliseconds without tensor cores */
    bool &warned = vl_cuda_state(k)->warned_of_slow[kind];
    if (warned || flops < LARGE_FLOPS)
        return;
    warned = true;
    vl_buffer text = {};
    va_list arguments;
    va_start(arguments, cause);
    vl_buffer_vprintf(&text, cause, arguments);
    va_end(arguments);
    vl_warn("%s, so it runs without tensor cores, about 100 times slower", text.data);
    vl_buffer_free(&text);
}

static vl_status failure(const vl_kernels *k, vl_error *err)
{
    vl_cuda *cuda = vl_cuda_state(k);
    int state;
    while ((state = __atomic_load_n(&cuda->failure_state, __ATOMIC_ACQUIRE)) == FAILURE_BEING_WRITTEN)
        sched_yield();
    return state == NO_FAILURE ? VL_OK
                               : vl_fail(err, VL_FAILED, "GPU %d failed in %s", cuda->device, cuda->failure);
}

/* CUDA keeps the current card for each thread. */
static vl_cuda *enter(const vl_kernels *k)
{
    vl_cuda *cuda = vl_cuda_state(k);
    vl_cuda_check(k, "choosing the card", cudaSetDevice(cuda->device));
    return cuda;
}

static int64_t free_bytes(const vl_kernels *k)
{
    size_t available = 0, total = 0;
    enter(k);
    vl_cuda_check(k, "measuring memory", cudaMemGetInfo(&available, &total));
    return int64_t(available);
}

constexpr size_t PAGE = 4 * VL_KIB, HUGE_PAGE = 2 * VL_MIB;

static void free_pages(void *memory)
{
    madvise(memory, malloc_usable_size(memory) / PAGE * PAGE, MADV_DOFORK);
    free(memory);
}

/* The driver holds up other threads' launches while it pins. Huge pages that are already mapped make that
 * short; where it will not register memory, it allocates its own. A fork would copy pinned pages at once. */
static cudaError_t allocate_pinned(void **out, size_t size)
{
    size = size_t(vl_round_up(int64_t(size), PAGE));
    if (posix_memalign(out, size < HUGE_PAGE ? PAGE : HUGE_PAGE, size) != 0)
        return cudaErrorMemoryAllocation;
    madvise(*out, size, MADV_DONTFORK);
    if (size >= HUGE_PAGE)
        madvise(*out, size, MADV_HUGEPAGE);
    for (size_t at = 0; at < size; at += PAGE)
        static_cast<volatile char *>(*out)[at] = 0;
    if (cudaHostRegister(*out, size, cudaHostRegisterMapped) == cudaSuccess) {
        void *for_kernels = NULL; /* they read an embedding in host memory by the host's address */
        if (cudaHostGetDevicePointer(&for_kernels, *out, 0) == cudaSuccess && for_kernels == *out)
            return cudaSuccess;
        cudaHostUnregister(*out);
    }
    cudaGetLastError();
    free_pages(*out);
    return cudaMallocHost(out, size);
}

static vl_status allocate(const vl_kernels *k, vl_memory kind, int64_t bytes, void **out, vl_error *err)
{
    vl_cuda *cuda = enter(k);
    size_t size = size_t(VL_MAX(bytes, 1));
    cudaError_t result = kind == VL_DEVICE_MEMORY ? cudaMalloc(out, size) : allocate_pinned(out, size);
    if (result == cudaSuccess)
        return VL_OK;
    cudaGetLastError();
    *out = NULL;
    if (kind == VL_PINNED_MEMORY)
        return vl_fail(err, VL_FAILED, "cannot pin %s of host memory: %s", vl_size(double(bytes)).text,
                       cudaGetErrorString(result));
    return vl_fail(err, VL_FAILED, "cannot allocate %s on GPU %d, which has %s free: %s",
                   vl_size(double(bytes)).text, cuda->device, vl_size(double(free_bytes(k))).text,
                   cudaGetErrorString(result));
}

static void release(const vl_kernels *k, vl_memory kind, void *memory)
{
    if (!memory)
        return;
    enter(k);
    if (kind == VL_DEVICE_MEMORY) {
        vl_cuda_check(k, "releasing memory", cudaFree(memory));
        return;
    }
    if (!vl_cuda_check(k, "releasing memory", cudaDeviceSynchronize()))
        return;
    if (cudaHostUnregister(memory) == cudaSuccess) {
        free_pages(memory);
        return;
    }
    cudaGetLastError();
    vl_cuda_check(k, "releasing memory", cudaFreeHost(memory));
}

static void copy(const vl_kernels *k, vl_stream stream, void *to, const void *from, int64_t bytes)
{
    if (bytes > 0)
        vl_cuda_check(k, "a copy",
                      cudaMemcpyAsync(to, from, size_t(bytes), cudaMemcpyDefault, enter(k)->streams[stream]));
}

static cudaEvent_t handle_of(vl_event *event)
{
    return reinterpret_cast<cudaEvent_t>(event);
}

static vl_event *event_create(const vl_kernels *k)
{
    cudaEvent_t event = NULL;
    enter(k);
    vl_cuda_check(k, "making an event", cudaEventCreate(&event));
    return reinterpret_cast<vl_event *>(event);
}

static void event_destroy(const vl_kernels *k, vl_event *event)
{
    enter(k);
    if (event)
        vl_cuda_check(k, "destroying an event", cudaEventDestroy(handle_of(event)));
}

static void event_record(const vl_kernels *k, vl_event *event, vl_stream stream)
{
    vl_cuda_check(k, "recording an event", cudaEventRecord(handle_of(event), enter(k)->streams[stream]));
}

/* After a failure everything counts as passed, so that nobody polls for ever. */
static bool event_passed(const vl_kernels *k, vl_event *event)
{
    enter(k);
    cudaError_t result = cudaEventQuery(handle_of(event));
    if (result != cudaErrorNotReady)
        vl_cuda_check(k, "queued work", result);
    return result != cudaErrorNotReady;
}

static double event_seconds(const vl_kernels *k, vl_event *from, vl_event *to)
{
    float ms = 0;
    vl_cuda_check(k, "timing", cudaEventElapsedTime(&ms, handle_of(from), handle_of(to)));
    return ms * 1e-3;
}

static void stream_wait(const vl_kernels *k, vl_stream stream, vl_event *event)
{
    if (stream != VL_COMPUTE_STREAM || !vl_cuda_state(k)->records_graph)
        vl_cuda_check(k, "ordering streams",
                      cudaStreamWaitEvent(enter(k)->streams[stream], handle_of(event), 0));
}

static vl_status host_wait(const vl_kernels *k, vl_event *event, vl_error *err)
{
    vl_cuda *cuda = enter(k);
    if (event)
        vl_cuda_check(k, "queued work", cudaEventSynchronize(handle_of(event)));
    for (int stream = 0; !event && stream < VL_STREAMS; stream++)
        vl_cuda_check(k, "queued work", cudaStreamSynchronize(cuda->streams[stream]));
    return failure(k, err);
}

static void *stream_handle(const vl_kernels *k, vl_stream stream)
{
    return enter(k)->streams[stream];
}

/* Relaxed, since other threads go on copying checkpoints meanwhile. */
static void graph_begin(const vl_kernels *k)
{
    enter(k)->records_graph = true;
    vl_cuda_check(k, "recording a graph",
                  cudaStreamBeginCapture(vl_cuda_stream(k), cudaStreamCaptureModeRelaxed));
}

static vl_graph *graph_end(const vl_kernels *k)
{
    cudaGraph_t graph = NULL;
    cudaGraphExec_t ready = NULL;
    enter(k)->records_graph = false;
    if (vl_cuda_check(k, "recording a graph", cudaStreamEndCapture(vl_cuda_stream(k), &graph))) {
        vl_cuda_check(k, "recording a graph", cudaGraphInstantiate(&ready, graph));
        cudaGraphDestroy(graph);
    }
    return reinterpret_cast<vl_graph *>(ready);
}

static void graph_replay(const vl_kernels *k, vl_graph *graph)
{
    vl_cuda_check(k, "a graph", cudaGraphLaunch(reinterpret_cast<cudaGraphExec_t>(graph), vl_cuda_stream(k)));
}

static void graph_destroy(const vl_kernels *k, vl_graph *graph)
{
    if (graph)
        vl_cuda_check(k, "destroying a graph",
                      cudaGraphExecDestroy(reinterpret_cast<cudaGraphExec_t>(graph)));
}

static void range(const vl_kernels *, const char *name)
{
    if (name)
        nvtxRangePushA(name);
    else
        nvtxRangePop();
}

static void destroy(vl_kernels *k)
{
    vl_cuda *cuda = enter(k);
    cudaDeviceSynchronize();
    vl_cuda_destroy_matmuls(cuda->matmuls);
    cudaFree(cuda->scratch);
    for (cudaStream_t stream : cuda->streams)
        if (stream)
            cudaStreamDestroy(stream);
    free(cuda);
    free(k);
}

/* Dense bf16 with float32 sums, from NVIDIA's data sheets. The first name that matches counts. */
static double peak_flops(const char *name)
{
    static const struct {
        const char *name;
        double teraflops;
    } cards[] = {{"H100 PCIe", 756}, {"H100 NVL", 835}, {"H200 NVL", 835}, {"H100", 989},
                 {"H200", 989},      {"A100-", 312},    {"A100 ", 312},    {"L40S", 362}};
    for (const auto &card : cards)
        if (strstr(name, card.name) && !strstr(name, "MIG"))
            return card.teraflops * 1e12;
    return 0;
}

static vl_status find_card(int gpu, cudaDeviceProp *card, vl_error *err)
{
    int count = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result == cudaErrorInsufficientDriver)
        return vl_fail(err, VL_FAILED,
                       "no NVIDIA driver for CUDA %d is loaded; install one, or pass --device cpu",
                       CUDART_VERSION / 1000);
    if (result == cudaSuccess && (gpu < 0 || gpu >= count))
        return vl_fail(err, VL_FAILED,
                       "there is no GPU %d among the %d that are visible; check CUDA_VISIBLE_DEVICES", gpu,
                       count);
    if (result == cudaSuccess)
        result = cudaGetDeviceProperties(card, gpu);
    if (result != cudaSuccess)
        return vl_fail(err, VL_FAILED, "cannot use GPU %d: %s; pass --device cpu to do without", gpu,
                       cudaGetErrorString(result));
    if (card->major < 8)
        return vl_fail(err, VL_FAILED,
                       "GPU %d (%s) has compute capability %d.%d, and bf16 needs 8.0 or newer", gpu,
                       card->name, card->major, card->minor);
    return VL_OK;
}

/* Collectives go first when blocks compete, as other ranks wait for them. */
static void create_streams(const vl_kernels *k)
{
    vl_cuda *cuda = enter(k);
    int lowest = 0, highest = 0;
    vl_cuda_check(k, "starting", cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    for (int stream = 0; stream < VL_STREAMS; stream++)
        vl_cuda_check(k, "starting",
                      cudaStreamCreateWithPriority(&cuda->streams[stream], cudaStreamNonBlocking,
                                                   stream == VL_COLLECTIVE_STREAM ? highest : lowest));
}

static void create_workspace(const vl_kernels *k)
{
    vl_cuda *cuda = vl_cuda_state(k);
    if (!vl_cuda_check(k, "allocating its workspace", cudaMalloc(&cuda->scratch, VL_CUDA_WORKSPACE_BYTES)))
        return;
    cuda->draws = static_cast<unsigned *>(cuda->scratch) + VL_CUDA_WORKSPACE_BYTES / sizeof(unsigned) - 1;
    vl_cuda_check(k, "starting", cudaMemsetAsync(cuda->draws, 0, sizeof(unsigned), vl_cuda_stream(k)));
}

static __global__ void empty_kernel()
{
}

int vl_cuda_code_capability(const vl_kernels *k)
{
    cudaFuncAttributes compiled = {};
    vl_cuda_check(
        k, "loading its kernels (a card that CUDA_ARCHS does not name needs a driver as new as the toolkit)",
        cudaFuncGetAttributes(&compiled, empty_kernel));
    return compiled.ptxVersion;
}

static void fill_table(vl_kernels *k)
{
    k->destroy = destroy;
    k->allocate = allocate;
    k->release = release;
    k->free_bytes = free_bytes;
    k->copy = copy;
    k->event_create = event_create;
    k->event_destroy = event_destroy;
    k->event_record = event_record;
    k->event_passed = event_passed;
    k->event_seconds = event_seconds;
    k->stream_wait = stream_wait;
    k->host_wait = host_wait;
    k->stream_handle = stream_handle;
    k->range = range;
    static const vl_graph_calls graph_calls = {graph_begin, graph_end, graph_replay, graph_destroy};
    k->graphs = &graph_calls;
    static const vl_attention_kernels attention_kernels = {.forward = vl_cuda_attention,
                                                           .backward = vl_cuda_attention_backward};
    k->attention = &attention_kernels;
    vl_cuda_add_matmuls(k);
    vl_cuda_add_prefix_attention(k);
    vl_cuda_add_norms(k);
    vl_cuda_add_layers(k);
    vl_cuda_add_dropped_matmuls(k);
    vl_cuda_add_rows(k);
    vl_cuda_add_training(k);
    vl_cuda_add_fp8(k);
    vl_cuda_add_quantisation(k);
    vl_cuda_add_kv_cache(k);
    vl_cuda_add_sampling(k);
    vl_cuda_add_routing(k);
    vl_cuda_add_gates(k);
    vl_cuda_add_convolution(k);
    vl_cuda_add_delta_rule(k);
    vl_cuda_add_grouped_matmuls(k);
}

vl_status vl_cuda_kernels(const vl_kernel_settings *settings, vl_kernels **out, vl_error *err)
{
    cudaDeviceProp card;
    *out = NULL;
    VL_TRY(find_card(settings->gpu, &card, err));
    vl_cuda *cuda = static_cast<vl_cuda *>(vl_allocate(1, sizeof *cuda));
    cuda->device = settings->gpu;
    cuda->processors = card.multiProcessorCount;
    cuda->deterministic = settings->deterministic;

    vl_kernels *k = static_cast<vl_kernels *>(vl_allocate(1, sizeof *k));
    snprintf(k->name, sizeof k->name, "%.127s", card.name);
    k->is_gpu = true;
    k->dtype = VL_BF16;
    k->peak_flops = peak_flops(card.name);
    k->state = cuda;
    create_streams(k);
    create_workspace(k);
    int code = vl_cuda_code_capability(k);
    cuda->capability = settings->portable ? 80 : code < 90 ? code : card.major * 10 + card.minor;
    cuda->launches_early = cuda->capability >= 90;
    fill_table(k);
    if (failure(k, err) != VL_OK) {
        destroy(k);
        return err->status;
    }
    *out = k;
    return VL_OK;
}

bool vl_cuda_built(void)
{
    return true;
}

int vl_gpu_count(void)
{
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

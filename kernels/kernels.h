/* The kernel table: one back end's memory, streams and operations. cpu/ fills it in float32 and is the
 * reference; cuda/ fills it in bf16, and accumulates in float32. Each operation has a header in operations/,
 * and is called through the vl_op_ function there.
 *
 * Operations queue on the compute stream and return at once; the CPU's have finished by then. They allocate
 * nothing on a GPU, take any number of rows, zero included, and report no error: a failure stays with the
 * table, and the next wait returns it. Pointers are to device memory unless a comment says otherwise. */
#pragma once

#include "kernels/tensor.h"
#include "shared/base/error.h"

typedef struct vl_kernels vl_kernels;
typedef struct vl_event vl_event;

typedef enum { VL_DEVICE_MEMORY, VL_PINNED_MEMORY } vl_memory;
typedef enum {
    VL_COMPUTE_STREAM,
    VL_UPLOAD_STREAM,
    VL_DOWNLOAD_STREAM,
    VL_COLLECTIVE_STREAM,
    VL_STREAMS
} vl_stream;

/* A CUDA graph: what is queued on the compute stream between begin() and end() does not run, and each
 * replay() queues all of it, with the same addresses, at the cost of one launch. Copies must be from or to
 * pinned memory. Waits for other streams are left out, so the same work must have been queued directly
 * before. */
typedef struct vl_graph vl_graph;
typedef struct {
    void (*begin)(const vl_kernels *k);
    vl_graph *(*end)(const vl_kernels *k);
    void (*replay)(const vl_kernels *k, vl_graph *graph);
    void (*destroy)(const vl_kernels *k, vl_graph *graph);
} vl_graph_calls;

struct vl_kernels {
    char name[128]; /* "NVIDIA H100 80GB HBM3" */
    bool is_gpu;
    vl_dtype dtype;    /* of activations, and of the weights that operations read */
    double peak_flops; /* dense, at that dtype; 0 if unknown */
    bool has_fp8;      /* the CPU emulates it */
    void *state;
    void (*destroy)(vl_kernels *k);

    /* Memory and order. These may be called from any thread. */
    vl_status (*allocate)(const vl_kernels *k, vl_memory kind, int64_t bytes, void **out, vl_error *err);
    void (*release)(const vl_kernels *k, vl_memory kind, void *memory);
    int64_t (*free_bytes)(const vl_kernels *k);
    /* Between any two kinds of memory. Host memory must stay until the stream has passed the copy. */
    void (*copy)(const vl_kernels *k, vl_stream stream, void *to, const void *from, int64_t bytes);
    vl_event *(*event_create)(const vl_kernels *k); /* counts as passed until it is recorded */
    void (*event_destroy)(const vl_kernels *k, vl_event *event);
    void (*event_record)(const vl_kernels *k, vl_event *event, vl_stream stream);
    bool (*event_passed)(const vl_kernels *k, vl_event *event);
    void (*stream_wait)(const vl_kernels *k, vl_stream stream, vl_event *event);
    vl_status (*host_wait)(const vl_kernels *k, vl_event *event, vl_error *err); /* NULL: for every stream */
    void *(*stream_handle)(const vl_kernels *k, vl_stream stream);               /* for NCCL */
    const vl_graph_calls *graphs;                                                /* NULL on the CPU */

    const struct vl_activation_kernels *activation;
    const struct vl_add_kernels *add;
    const struct vl_attention_kernels *attention;
    const struct vl_convolution_kernels *convolution;
    const struct vl_cross_entropy_kernels *cross_entropy;
    const struct vl_delta_rule_kernels *delta_rule;
    const struct vl_dropout_kernels *dropout;
    const struct vl_dropped_matmul_kernels *dropped_matmul;
    const struct vl_fp8_kernels *fp8;
    const struct vl_gate_kernels *gate;
    const struct vl_gather_kernels *gather;
    const struct vl_grouped_matmul_kernels *grouped_matmul;
    const struct vl_kv_cache_kernels *kv_cache;
    const struct vl_matmul_kernels *matmul;
    const struct vl_norm_kernels *norm;
    const struct vl_optimizer_kernels *optimizer;
    const struct vl_patches_kernels *patches;
    const struct vl_prefix_attention_kernels *prefix_attention;
    const struct vl_quantise_kernels *quantise;
    const struct vl_rotary_kernels *rotary;
    const struct vl_routing_kernels *routing;
    const struct vl_sample_kernels *sample;

    /* What becomes of an operation; see profile.h. Back ends leave these zero. */
    bool rehearses;             /* it is not run, so the table needs nothing but `dtype` */
    double *flops;              /* optional, on the host: its FLOPs are added */
    struct vl_profile *profile; /* optional: it is timed */

    /* For profiles. Both events must have passed. A range shows in NVIDIA's profilers; NULL ends the last. */
    double (*event_seconds)(const vl_kernels *k, vl_event *from, vl_event *to);
    void (*range)(const vl_kernels *k, const char *name);
};

typedef struct {
    int gpu;            /* which one, among those visible */
    int threads;        /* for the CPU; 0 means all */
    bool deterministic; /* repeat bit for bit, at a cost in speed; the CPU always does */
    bool portable;      /* use only the kernels that every supported card runs */
} vl_kernel_settings;

vl_kernels *vl_cpu_kernels(const vl_kernel_settings *settings);
/* Whether the CPU's matmuls over so many rows give each row the bits that it would get in any other place,
 * and among any other count of rows for which this holds. For 0, whether there is such a count. */
bool vl_cpu_rows_round_alike(int64_t rows);
vl_status vl_cuda_kernels(const vl_kernel_settings *settings, vl_kernels **out, vl_error *err);
bool vl_cuda_built(void);
int vl_gpu_count(void); /* 0 without a driver, a card or a CUDA build */

/* What the CUDA table allocates for itself when it is made: workspace for matmuls and reductions. */
enum { VL_CUDA_WORKSPACE_BYTES = 192 << 20 };

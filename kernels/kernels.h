/* The table of operations that a model is written against. cpu/ fills it in float32 and is the
 * reference; cuda/ fills it in bf16, and accumulates in float32.
 *
 * Operations queue on the compute stream and return at once; the CPU's have finished by then. They
 * allocate nothing, take any sizes, zero rows included, and report no error: a failure stays with the
 * table, and the next wait returns it. Pointers are to device memory unless a comment says otherwise. */
#pragma once

#include "kernels/attention.h"
#include "kernels/quantised.h"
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

/* out = scale * a * b + bias + addend */
typedef struct {
    vl_tensor out, a, b;
    bool transpose_a, transpose_b;
    float scale;      /* 0 means 1 */
    vl_tensor bias;   /* optional; one row */
    vl_tensor addend; /* optional; of out's dtype, and may be `out` itself */
} vl_product;

typedef enum { VL_RMS_NORM, VL_LAYER_NORM } vl_norm_kind;

/* A row that is n times as wide as `weight` is n groups, each normalised alone: a norm for each head. */
typedef struct {
    vl_norm_kind kind;
    float epsilon;
    vl_tensor weight, bias; /* one row each; `bias` is optional */
    float *statistics;      /* 2 for each group of each row, kept for the backward pass; or NULL */
} vl_norm;

typedef struct {
    vl_tensor out;               /* given */
    vl_tensor skip;              /* optional: the gradient that went round the branch; may be `x` itself */
    vl_tensor x;                 /* becomes the norm's gradient plus `skip`; may be `out` itself */
    vl_accumulator weight, bias; /* optional; float32 */
} vl_norm_gradients;

typedef enum { VL_GELU, VL_GELU_TANH, VL_QUICK_GELU, VL_SILU } vl_activation;

/* One picture or clip, 8-bit RGB, to rows of channel x time x y x x values. Rows go by time, then by blocks
 * of merge x merge patches. A last frame repeats to fill its patch. */
typedef struct {
    const uint8_t *pixels;
    int frames, height, width;
    int patch_size, temporal_patch_size, merge_size;
    float mean[3], deviation[3]; /* of values in 0..1 */
} vl_patching;

/* For each row, with p its target's probability: loss = -(1 - p)^focal_gamma * ln p. */
typedef struct {
    vl_tensor logits;       /* with `weights`, overwritten by the gradient of the sum of weight * loss */
    const int32_t *targets; /* one for each row */
    const float *weights;   /* one for each row; NULL for the losses alone */
    float *losses;          /* one for each row, unweighted */
    float label_smoothing, focal_gamma;
} vl_cross_entropy;

/* Element (row, column) is dropped by vl_random(row_keys[row] + key, column), so not by its place in a pack.
 */
typedef struct {
    float probability;
    uint64_t key;
    const uint64_t *row_keys;
} vl_dropout;

/* One update of a flat range, as torch.optim.AdamW makes it. All tensors are one row of the same length. */
typedef struct {
    vl_tensor master;  /* float32, or bf16 rounded stochastically, as are the moments */
    vl_tensor weights; /* optional: gets the master, rounded to nearest */
    vl_tensor gradient, first_moment, second_moment;
    double learning_rate, beta1, beta2, epsilon, weight_decay;
    int64_t update; /* counted from 1 */
    float gradient_scale;
    uint64_t rounding_key;
    int64_t first_element; /* the range's place in its unsharded tensor, for the rounding */
} vl_adamw;

struct vl_kernels {
    char name[128]; /* "NVIDIA H100 80GB HBM3" */
    bool is_gpu;
    vl_dtype dtype;    /* of activations, and of the weights that operations read */
    double peak_flops; /* dense, at that dtype; 0 if unknown */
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

    /* Products. The second makes a weight's gradient: sum += scale * transpose(a) * b. */
    void (*product)(const vl_kernels *k, const vl_product *product);
    void (*accumulate_product)(const vl_kernels *k, vl_accumulator sum, vl_tensor a, vl_tensor b,
                               float scale);

    /* With a `branch`, writes x + branch to `sum`, which may be x, and normalises that. */
    void (*norm)(const vl_kernels *k, const vl_norm *norm, vl_tensor out, vl_tensor x, vl_tensor branch,
                 vl_tensor sum);
    void (*norm_backward)(const vl_kernels *k, const vl_norm *norm, vl_tensor x,
                          const vl_norm_gradients *gradients);

    /* `angles` is float32, rows x head_size: the cosines, then the sines, of
     * positions[axes[i]][row] * frequencies[i]. `positions` is float32, axes x rows. */
    void (*rotary_angles)(const vl_kernels *k, vl_tensor angles, vl_tensor positions, const int32_t *axes,
                          const float *frequencies);
    /* Turns the two halves of every head of x, in place. The inverse is the backward pass. */
    void (*rotary)(const vl_kernels *k, vl_tensor x, vl_tensor angles, bool inverse);

    void (*attention)(const vl_kernels *k, const vl_attention *attention);
    void (*attention_backward)(const vl_kernels *k, const vl_attention *attention,
                               const vl_attention_gradients *gradients);

    /* `out` may be x. Backward turns `gradient` from the output's into x's. */
    void (*activate)(const vl_kernels *k, vl_activation kind, vl_tensor out, vl_tensor x);
    void (*activate_backward)(const vl_kernels *k, vl_activation kind, vl_tensor gradient, vl_tensor x);
    /* out = silu(left half) * right half. Backward overwrites `gate_up` with its gradient. It can also write
     * the output again, to `out`, which may be `out_gradient`, so that the forward pass need not keep it. */
    void (*swiglu)(const vl_kernels *k, vl_tensor out, vl_tensor gate_up);
    void (*swiglu_backward)(const vl_kernels *k, vl_tensor gate_up, vl_tensor out_gradient, vl_tensor out);

    void (*patches)(const vl_kernels *k, vl_tensor out,
                    const vl_patching *patching); /* zeroes spare columns */
    void (*cross_entropy)(const vl_kernels *k, const vl_cross_entropy *loss);
    void (*dropout)(const vl_kernels *k, const vl_dropout *dropout, vl_accumulator out, vl_tensor x);

    /* Moving rows. Tensors may differ in dtype. Row i gets scales[i] * from[indices[i]], or nothing (zeros if
     * `to` is empty) where the index is negative. `scales` may be NULL. */
    void (*gather_rows)(const vl_kernels *k, vl_accumulator to, vl_tensor from, const int32_t *indices,
                        const float *scales);
    /* Its backward pass: to[indices[i]] += scales[i] * from[i]. Indices may repeat; the sum's order is fixed.
     */
    void (*scatter_rows)(const vl_kernels *k, vl_accumulator to, vl_tensor from, const int32_t *indices,
                         const float *scales);
    void (*zero)(const vl_kernels *k, vl_tensor x);
    void (*add)(const vl_kernels *k, vl_accumulator sum, vl_tensor x,
                float scale);                                                  /* also copies and converts */
    void (*transpose)(const vl_kernels *k, vl_accumulator to, vl_tensor from); /* for small matrices */
    void (*sum_rows)(const vl_kernels *k, vl_accumulator sum, vl_tensor x);    /* a bias's gradient */

    void (*sum_squares)(const vl_kernels *k, double *sum, vl_tensor x); /* adds to *sum, in a fixed order */
    void (*adamw)(const vl_kernels *k, const vl_adamw *update);

    /* A product and what follows it, in one pass where the card allows. `activated` gets activate(out), and
     * may be `out`; if it is half as wide, it gets swiglu(out). Unless `keep`, `out` is only scratch. */
    void (*product_activate)(const vl_kernels *k, const vl_product *product, vl_activation kind,
                             vl_tensor activated, bool keep);
    /* The way back: the product is the gradient of the activation of `inner`, and goes on through
     * activate_backward(out, inner); or, if `inner` is twice as wide, through swiglu_backward(inner, out),
     * and `out` is only scratch. The optional `activated` gets the activation again; it may be whichever of
     * `out` and `inner` does not get the gradient. */
    void (*product_activate_backward)(const vl_kernels *k, const vl_product *product, vl_activation kind,
                                      vl_tensor inner, vl_tensor activated);
    /* A product, then rotary() on the first `columns` of its result: the queries and the keys. */
    void (*product_rotary)(const vl_kernels *k, const vl_product *product, vl_tensor angles, int64_t columns);
    /* A product, and accumulate_product(sum, product->a, x, 1). For a layer with few inputs, such as an
     * adapter's second, these are the two gradients, and `a` is read once for both. */
    void (*product_and_gradient)(const vl_kernels *k, const vl_product *product, vl_accumulator sum,
                                 vl_tensor x);

    /* Frozen weights. The tensor has the rows and columns of the quantised one, and is float32 or bf16. */
    void (*quantise)(const vl_kernels *k, const vl_quantised *out, vl_tensor weights);
    void (*dequantise)(const vl_kernels *k, vl_tensor out, const vl_quantised *weights);

    /* Rounds x to FP8, as it is and transposed; each is optional. The two share one `largest`, which this
     * sets and which scales their codes. `transposed` may have spare columns, which are zeroed.
     *
     * If x has a `largest`, that saves a pass; it must be right but for a rounding. These operations fill it
     * in, where the tensor has one: norm, activate and swiglu for `out`; product_activate for `activated`;
     * norm_backward for `gradients->x`; activate_backward for `gradient`; swiglu_backward for `gate_up` and
     * `out`; product_activate_backward as the operations that it stands for. If spans cover every row, so do
     * attention for `out`, and attention_backward for its three results, which then share one. rotary only
     * raises x's, which may thus cover other tensors too.
     *
     * Products take two FP8 operands whose rows run along the sum: `product` with transpose_b alone, and
     * `accumulate_product` with both operands already transposed. Their strides, the length of the sum and
     * the result's width must be multiples of 16, and at most one may be VL_F8_E5M2. */
    void (*to_fp8)(const vl_kernels *k, vl_tensor out, vl_tensor transposed, vl_tensor x);
    bool has_fp8; /* the CPU emulates it */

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
vl_status vl_cuda_kernels(const vl_kernel_settings *settings, vl_kernels **out, vl_error *err);
bool vl_cuda_built(void);
int vl_gpu_count(void); /* 0 without a driver, a card or a CUDA build */

/* What the CUDA table allocates for itself when it is made: workspace for products and reductions. */
enum { VL_CUDA_WORKSPACE_BYTES = 192 << 20 };

#include "train/model/run/rehearsal.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static void count_product(const vl_kernels *k, const vl_product *product)
{
    vl_rehearsal *rehearsal = k->state;
    int64_t terms = product->transpose_a ? product->a.rows : product->a.columns;
    rehearsal->flops += 2.0 * (double)(product->out.rows * product->out.columns) * (double)terms;
}

static void count_product_activate(const vl_kernels *k, const vl_product *product, vl_activation kind,
                                   vl_tensor activated, bool keep)
{
    count_product(k, product);
}

static void count_product_activate_backward(const vl_kernels *k, const vl_product *product,
                                            vl_activation kind, vl_tensor inner, vl_tensor activated)
{
    count_product(k, product);
}

static void count_accumulate_product(const vl_kernels *k, vl_accumulator sum, vl_tensor a, vl_tensor b,
                                     float scale)
{
    count_product(k, &(vl_product){sum.tensor, a, b, .transpose_a = true});
}

static void count_product_rotary(const vl_kernels *k, const vl_product *product, vl_tensor angles,
                                 int64_t columns)
{
    count_product(k, product);
}

static void count_product_and_gradient(const vl_kernels *k, const vl_product *product, vl_accumulator sum,
                                       vl_tensor x)
{
    count_product(k, product);
    count_accumulate_product(k, sum, product->a, x, 1);
}

static void count_attention(const vl_kernels *k, const vl_attention *attention)
{
    vl_rehearsal *rehearsal = k->state;
    for (int i = 0; rehearsal->has_spans && i < attention->span_count; i++) {
        double queries = attention->host_spans[i].queries, keys = attention->host_spans[i].keys;
        double pairs = queries * (attention->causal ? keys - queries / 2 : keys);
        rehearsal->flops += 4 * pairs * attention->heads * attention->head_size;
    }
}

static void count_attention_backward(const vl_kernels *k, const vl_attention *attention,
                                     const vl_attention_gradients *gradients)
{
    count_attention(k, attention);
    count_attention(k, attention);
}

static void skip_norm(const vl_kernels *k, const vl_norm *norm, vl_tensor out, vl_tensor x, vl_tensor branch,
                      vl_tensor sum)
{
}

static void skip_norm_backward(const vl_kernels *k, const vl_norm *norm, vl_tensor x,
                               const vl_norm_gradients *gradients)
{
}

static void skip_rotary_angles(const vl_kernels *k, vl_tensor angles, vl_tensor positions,
                               const int32_t *axes, const float *frequencies)
{
}

static void skip_rotary(const vl_kernels *k, vl_tensor x, vl_tensor angles, bool inverse)
{
}

static void skip_activation(const vl_kernels *k, vl_activation kind, vl_tensor out, vl_tensor x)
{
}

static void skip_three_tensors(const vl_kernels *k, vl_tensor a, vl_tensor b, vl_tensor c)
{
}

static void skip_two_tensors(const vl_kernels *k, vl_tensor a, vl_tensor b)
{
}

static void skip_patches(const vl_kernels *k, vl_tensor out, const vl_patching *patching)
{
}

static void skip_cross_entropy(const vl_kernels *k, const vl_cross_entropy *loss)
{
}

static void skip_dropout(const vl_kernels *k, const vl_dropout *dropout, vl_accumulator out, vl_tensor x)
{
}

static void skip_moving_rows(const vl_kernels *k, vl_accumulator to, vl_tensor from, const int32_t *indices,
                             const float *scales)
{
}

static void skip_zero(const vl_kernels *k, vl_tensor x)
{
}

static void skip_add(const vl_kernels *k, vl_accumulator sum, vl_tensor x, float scale)
{
}

static void skip_accumulation(const vl_kernels *k, vl_accumulator sum, vl_tensor x)
{
}

void vl_rehearsal_start(vl_rehearsal *rehearsal, vl_dtype dtype)
{
    rehearsal->k = (vl_kernels){
        .dtype = dtype,
        .state = rehearsal,
        .product = count_product,
        .product_activate = count_product_activate,
        .product_activate_backward = count_product_activate_backward,
        .product_rotary = count_product_rotary,
        .product_and_gradient = count_product_and_gradient,
        .accumulate_product = count_accumulate_product,
        .attention = count_attention,
        .attention_backward = count_attention_backward,
        .norm = skip_norm,
        .norm_backward = skip_norm_backward,
        .rotary_angles = skip_rotary_angles,
        .rotary = skip_rotary,
        .activate = skip_activation,
        .activate_backward = skip_activation,
        .swiglu_backward = skip_three_tensors,
        .to_fp8 = skip_three_tensors,
        .swiglu = skip_two_tensors,
        .patches = skip_patches,
        .cross_entropy = skip_cross_entropy,
        .dropout = skip_dropout,
        .gather_rows = skip_moving_rows,
        .scatter_rows = skip_moving_rows,
        .zero = skip_zero,
        .add = skip_add,
        .sum_rows = skip_accumulation,
        .transpose = skip_accumulation,
    };
    /* Any address serves as the arena's, since nothing reads or writes it. */
    rehearsal->run.arena = (char *)rehearsal;
    rehearsal->run.size = INT64_C(1) << 60;
    rehearsal->run.k = &rehearsal->k;
    rehearsal->run.rehearsal = true;
}

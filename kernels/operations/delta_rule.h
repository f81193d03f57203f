/* The gated delta rule of Gated DeltaNet, a linear attention. Each value head has a state S of key_size x
 * value_size, which every token changes and then reads:
 *
 *     S = exp(log_decay) S
 *     S = S + strength k (v - S^T k)^T
 *     out = scale S^T q
 *
 * Neighbouring value heads share a head of queries and keys. A slot holds the heads' states in turn, each row
 * by row. */
#pragma once

#include "kernels/operations/recurrence.h"

/* Back ends take a span in chunks of so many rows, and keep a state for each chunk, not for each token. A GPU
 * pads heads to the second size. */
enum { VL_DELTA_CHUNK = 64, VL_DELTA_HEAD = 128 };

typedef struct {
    int key_heads, value_heads, key_size, value_size;
} vl_delta_heads;

typedef struct {
    vl_delta_heads heads;
    vl_tensor queries, keys;         /* rows x (key_heads * key_size), of length 1 at most; any stride */
    vl_tensor values, out;           /* rows x (value_heads * value_size) */
    vl_tensor log_decays, strengths; /* float32, rows x value_heads; at most 0, and from 0 to 1 */
    float scale;
    vl_recurrence recurrence;
    void *kept;    /* vl_delta_rule_kept_bytes(), for the backward pass; NULL if none follows */
    void *scratch; /* vl_delta_rule_scratch_bytes() for that direction; both from a multiple of 256 */
} vl_delta_rule;

typedef struct {
    vl_tensor out;                   /* given */
    vl_tensor queries, keys, values; /* overwritten; they overlap nothing else */
    vl_tensor log_decays, strengths; /* overwritten; float32 */
    vl_state_gradients states;
} vl_delta_rule_gradients;

/* Room for the chunks of all value heads. A span's last chunk may be partly empty. */
static inline int64_t vl_delta_slots(vl_delta_heads heads, int64_t rows, int64_t spans)
{
    return (rows / VL_DELTA_CHUNK + spans) * heads.value_heads;
}

/* Enough for any back end, so that memory can be planned without a device. `rows` are the tensors'. */
int64_t vl_delta_rule_kept_bytes(vl_delta_heads heads, int64_t rows, int64_t spans);
int64_t vl_delta_rule_scratch_bytes(vl_delta_heads heads, int64_t rows, int64_t spans, bool backward);

static inline int64_t vl_delta_state_elements(vl_delta_heads heads)
{
    return (int64_t)heads.value_heads * heads.key_size * heads.value_size;
}

/* The rule's two rates, from the layer's projections b and a:
 *
 *     strength = sigmoid(b)
 *     log_decay = -exp(log_rate) softplus(a + bias) */
typedef struct {
    vl_tensor log_decays, strengths; /* float32, rows x value_heads */
    vl_tensor b, a;                  /* the same shape */
    vl_tensor log_rate, bias;        /* one row each: A_log and dt_bias */
} vl_delta_rates;

typedef struct {
    vl_tensor log_decays, strengths; /* given; float32 */
    vl_tensor b, a;                  /* overwritten; they overlap nothing else */
    vl_accumulator log_rate, bias;   /* optional; float32 */
} vl_delta_rates_gradients;

typedef struct vl_delta_rule_kernels {
    void (*forward)(const vl_kernels *k, const vl_delta_rule *rule);
    void (*backward)(const vl_kernels *k, const vl_delta_rule *rule,
                     const vl_delta_rule_gradients *gradients);
    void (*rates)(const vl_kernels *k, const vl_delta_rates *rates);
    void (*rates_backward)(const vl_kernels *k, const vl_delta_rates *rates,
                           const vl_delta_rates_gradients *gradients);
} vl_delta_rule_kernels;

/* The model's FLOPs are those of the three lines above. What chunks add to them is not counted. */
static inline bool vl_begin_delta_rule(const vl_kernels *k, const vl_delta_rule *rule, bool backward)
{
    double elements = vl_recurrent_rows(k, &rule->recurrence) * (double)vl_delta_state_elements(rule->heads);
    return vl_begin(k, (backward ? 12 : 6) * elements, 0, "delta_rule%s %d x %d", backward ? "_backward" : "",
                    rule->heads.value_heads, rule->heads.value_size);
}

static inline void vl_op_delta_rule(const vl_kernels *k, const vl_delta_rule *rule)
{
    if (!vl_begin_delta_rule(k, rule, false))
        return;
    k->delta_rule->forward(k, rule);
    vl_end(k);
}

/* It does not read `rule->out`. */
static inline void vl_op_delta_rule_backward(const vl_kernels *k, const vl_delta_rule *rule,
                                             const vl_delta_rule_gradients *gradients)
{
    if (!vl_begin_delta_rule(k, rule, true))
        return;
    k->delta_rule->backward(k, rule, gradients);
    vl_end(k);
}

static inline void vl_op_delta_rates(const vl_kernels *k, const vl_delta_rates *rates)
{
    if (!vl_begin_pass(k, "delta_rates", rates->a,
                       2 * (vl_bytes_of(rates->a) + vl_bytes_of(rates->strengths))))
        return;
    k->delta_rule->rates(k, rates);
    vl_end(k);
}

static inline void vl_op_delta_rates_backward(const vl_kernels *k, const vl_delta_rates *rates,
                                              const vl_delta_rates_gradients *gradients)
{
    if (!vl_begin_pass(k, "delta_rates_backward", rates->a,
                       4 * (vl_bytes_of(rates->a) + vl_bytes_of(rates->strengths))))
        return;
    k->delta_rule->rates_backward(k, rates, gradients);
    vl_end(k);
}

/* Cases for Gated DeltaNet's convolution, rates and delta rule. */
#include "tests/kernels/trial.h"

#include "kernels/operations/convolution.h"
#include "kernels/operations/delta_rule.h"

#include <math.h>

/* The rule's operands are rounded to bf16 between its several matmuls. A decay's gradient is a difference of
 * such results. */
#define RULE_ERROR 8e-3
#define DECAY_ERROR 2e-2

typedef enum { EDGES, SHORT, LONG, PACK, TOKENS, NONE } pack_kind;

enum {
    STATES = 1 << 0,   /* every second span starts from slot 0, and two in three end in a slot of their own */
    IN_PLACE = 1 << 1, /* each span goes on from its own slot, as in generation; forward only */
    GAPS = 1 << 2,     /* rows between the spans */
    FROZEN = 1 << 3,
    STRONG_DECAY = 1 << 4,
    NO_DECAY = 1 << 5,
};

typedef struct {
    vl_recurrence recurrence;
    vl_state_gradients gradients;
    int64_t rows, flags;
} pack;

static int32_t span_rows(pack_kind kind, int span)
{
    static const int32_t lengths[][9] = {[EDGES] = {63, 1, 64, 2, 65, 130},
                                         [SHORT] = {5, 1, 2, 70, 3},
                                         [LONG] = {4099, 700},
                                         [PACK] = {1024, 1024, 1024, 1024, 1024, 1024, 1024, 1024},
                                         [NONE] = {0}};
    return kind == TOKENS ? span < 37 : lengths[kind][span];
}

static pack make_pack(trial *t, pack_kind kind, int64_t flags, int64_t state_elements)
{
    pack p = {.flags = flags};
    vl_recurrent_span *spans = trial_host(t, 64 * sizeof *spans);
    int count = 0;
    for (; span_rows(kind, count); count++) {
        p.rows += flags & GAPS ? count % 3 : 0;
        spans[count] = (vl_recurrent_span){(int32_t)p.rows, span_rows(kind, count), VL_NO_SLOT, VL_NO_SLOT};
        if (flags & STATES && count % 2)
            spans[count].initial = 0;
        if (flags & STATES && count % 3 != 2)
            spans[count].final = count + 1;
        if (flags & IN_PLACE)
            spans[count].initial = spans[count].final = count + 1;
        p.rows += spans[count].rows;
    }
    p.recurrence = (vl_recurrence){count, trial_upload(t, spans, count * (int64_t)sizeof *spans), spans};
    if (flags & (STATES | IN_PLACE)) {
        p.recurrence.states = trial_input(t, VL_F32, count + 1, state_elements, 0.5f);
        trial_changes(t, "states", p.recurrence.states, RULE_ERROR);
    }
    if (flags & STATES) {
        p.gradients.final = trial_input(t, VL_F32, count + 1, state_elements, 0.2f);
        p.gradients.initial =
            trial_output(t, "the initial states' gradient", VL_F32, count, state_elements, RULE_ERROR);
    }
    return p;
}

/* Rows between spans are not written, so they must start with something. */
static vl_tensor result(trial *t, const pack *p, const char *name, vl_dtype dtype, int64_t columns,
                        double tolerance)
{
    if (!(p->flags & GAPS))
        return trial_output(t, name, dtype, p->rows, columns, tolerance);
    vl_tensor x = trial_input(t, dtype, p->rows, columns, 1);
    trial_changes(t, name, x, tolerance);
    return x;
}

static void claim(trial *t, const pack *p, vl_tensor input, vl_tensor gradient)
{
    if (!(p->flags & GAPS))
        trial_gradient(t, input, gradient);
}

/* A slot's gradient is that of the spans that start from it, and its own unless a span overwrites it. */
static void claim_states(trial *t, const vl_kernels *k, const pack *p)
{
    if (!(p->flags & STATES))
        return;
    vl_tensor states = p->recurrence.states;
    int32_t *kept = trial_host(t, states.rows * 4), *initial = trial_host(t, states.rows * 4);
    for (int span = 0; span < p->recurrence.count; span++) {
        initial[span] = p->recurrence.host_spans[span].initial;
        kept[span + 1] = p->recurrence.host_spans[span].final == VL_NO_SLOT ? span + 1 : -1;
    }
    vl_tensor sum = trial_output(t, "the slots' gradient", VL_F32, states.rows, states.columns, RULE_ERROR);
    vl_op_gather_rows(k, (vl_accumulator){sum, true}, p->gradients.final,
                      trial_upload(t, kept, states.rows * 4), NULL);
    vl_op_scatter_rows(k, (vl_accumulator){sum}, p->gradients.initial,
                       trial_upload(t, initial, states.rows * 4), NULL);
    trial_objective(t, states, p->gradients.final);
    trial_gradient(t, states, sum);
}

/* the pack, flags, channels, unit columns, head size, taps */
static void convolution(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t channels = sizes[2], taps = sizes[5];
    pack p = make_pack(t, (pack_kind)sizes[0], sizes[1], vl_convolution_state_elements(channels, taps));
    vl_convolution c = {.unit_columns = sizes[3], .head_size = (int)sizes[4], .recurrence = p.recurrence};
    c.out = result(t, &p, "out", k->dtype, channels, BF16_ERROR);
    c.x = trial_input(t, k->dtype, p.rows, channels, 1);
    c.weight = trial_input(t, k->dtype, channels, taps, 0.5f);
    while (trial_repeat(t, "forward", 0, 2 * vl_bytes_of(c.x)))
        vl_op_convolution(k, &c);
    if (p.flags & IN_PLACE)
        return;

    vl_convolution_gradients g = {trial_input(t, k->dtype, p.rows, channels, 1), .states = p.gradients};
    g.x = result(t, &p, "x's gradient", k->dtype, channels, BF16_ERROR);
    if (!(p.flags & FROZEN)) {
        g.weight = (vl_accumulator){
            trial_output(t, "the weight's gradient", VL_F32, channels, taps, BF16_ERROR), true};
        trial_gradient(t, c.weight, g.weight.tensor);
    }
    while (trial_repeat(t, "backward", 0, 3 * vl_bytes_of(c.x)))
        vl_op_convolution_backward(k, &c, &g);
    trial_objective(t, c.out, g.out);
    claim(t, &p, c.x, g.x);
    claim_states(t, k, &p);
}

/* From `low` to `high`, evenly in the logarithm. */
static vl_tensor spread_rates(trial *t, int64_t rows, int64_t heads, float low, float high)
{
    float *values = trial_host(t, rows * heads * 4);
    for (int64_t i = 0; i < rows * heads; i++)
        values[i] = low * powf(high / low, (float)vl_random_unit(5, (uint64_t)i));
    return trial_values(t, VL_F32, rows, heads, values);
}

static vl_tensor make_log_decays(trial *t, const pack *p, int64_t heads)
{
    if (p->flags & STRONG_DECAY)
        return spread_rates(t, p->rows, heads, -0.1f, -100);
    return p->flags & NO_DECAY ? spread_rates(t, p->rows, heads, -1e-3f, -2e-3f)
                               : spread_rates(t, p->rows, heads, -0.01f, -0.5f);
}

static vl_delta_rule_gradients rule_gradients(trial *t, const pack *p, const vl_delta_rule *rule)
{
    vl_dtype dtype = rule->out.dtype;
    vl_delta_rule_gradients g = {trial_input(t, dtype, p->rows, rule->out.columns, 1),
                                 .states = p->gradients};
    g.queries = result(t, p, "the queries' gradient", dtype, rule->keys.columns, RULE_ERROR);
    g.keys = result(t, p, "the keys' gradient", dtype, rule->keys.columns, RULE_ERROR);
    g.values = result(t, p, "the values' gradient", dtype, rule->values.columns, RULE_ERROR);
    g.log_decays = result(t, p, "the decays' gradient", VL_F32, rule->heads.value_heads, DECAY_ERROR);
    g.strengths = result(t, p, "the strengths' gradient", VL_F32, rule->heads.value_heads, RULE_ERROR);
    return g;
}

/* the pack, flags, key heads, value heads, key size, value size */
static void delta_rule(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_delta_heads heads = {(int)sizes[2], (int)sizes[3], (int)sizes[4], (int)sizes[5]};
    pack p = make_pack(t, (pack_kind)sizes[0], sizes[1], vl_delta_state_elements(heads));
    bool backward = !(p.flags & IN_PLACE);
    vl_delta_rule rule = {heads, .scale = 1 / sqrtf((float)heads.key_size), .recurrence = p.recurrence};
    rule.queries = trial_input(t, k->dtype, p.rows, sizes[2] * sizes[4], 0.8f * rule.scale);
    rule.keys = trial_input(t, k->dtype, p.rows, sizes[2] * sizes[4], 0.8f * rule.scale);
    rule.values = trial_input(t, k->dtype, p.rows, sizes[3] * sizes[5], 1);
    rule.out = result(t, &p, "out", k->dtype, sizes[3] * sizes[5], RULE_ERROR);
    rule.log_decays = make_log_decays(t, &p, heads.value_heads);
    rule.strengths = spread_rates(t, p.rows, heads.value_heads, 0.98f, 0.1f);
    rule.kept =
        backward ? trial_scratch(t, vl_delta_rule_kept_bytes(heads, p.rows, p.recurrence.count)) : NULL;
    rule.scratch = trial_scratch(t, vl_delta_rule_scratch_bytes(heads, p.rows, p.recurrence.count, false));
    double flops = 6 * (double)p.rows * (double)vl_delta_state_elements(heads);
    while (trial_repeat(t, "forward", flops, 0))
        vl_op_delta_rule(k, &rule);
    if (!backward)
        return;

    vl_delta_rule_gradients g = rule_gradients(t, &p, &rule);
    rule.scratch = trial_scratch(t, vl_delta_rule_scratch_bytes(heads, p.rows, p.recurrence.count, true));
    while (trial_repeat(t, "backward", 2 * flops, 0))
        vl_op_delta_rule_backward(k, &rule, &g);
    trial_objective(t, rule.out, g.out);
    claim(t, &p, rule.queries, g.queries);
    claim(t, &p, rule.keys, g.keys);
    claim(t, &p, rule.values, g.values);
    claim(t, &p, rule.strengths, g.strengths);
    if (!(p.flags & STRONG_DECAY)) /* there, a step would be larger than the small decays */
        claim(t, &p, rule.log_decays, g.log_decays);
    claim_states(t, k, &p);
}

/* rows, heads, the spread of a, flags */
static void rates(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], heads = sizes[1];
    vl_delta_rates r = {trial_output(t, "log decays", VL_F32, rows, heads, FLOAT_ERROR)};
    r.strengths = trial_output(t, "strengths", VL_F32, rows, heads, FLOAT_ERROR);
    r.b = trial_input(t, k->dtype, rows, heads, 2);
    r.a = trial_input(t, k->dtype, rows, heads, (float)sizes[2]);
    r.log_rate = trial_input(t, k->dtype, 1, heads, 1);
    r.bias = trial_input(t, k->dtype, 1, heads, 1);
    vl_delta_rates_gradients g = {trial_input(t, VL_F32, rows, heads, 1)};
    g.strengths = trial_input(t, VL_F32, rows, heads, 1);
    g.b = trial_output(t, "b's gradient", k->dtype, rows, heads, BF16_ERROR);
    g.a = trial_output(t, "a's gradient", k->dtype, rows, heads, BF16_ERROR);
    if (!(sizes[3] & FROZEN)) {
        g.log_rate =
            (vl_accumulator){trial_output(t, "A_log's gradient", VL_F32, 1, heads, FLOAT_ERROR), true};
        g.bias = (vl_accumulator){trial_output(t, "dt_bias's gradient", VL_F32, 1, heads, FLOAT_ERROR), true};
        trial_gradient(t, r.log_rate, g.log_rate.tensor);
        trial_gradient(t, r.bias, g.bias.tensor);
        trial_gradient(t, r.a, g.a);
        trial_gradient(t, r.b, g.b);
    }
    vl_op_delta_rates(k, &r);
    vl_op_delta_rates_backward(k, &r, &g);
    trial_objective(t, r.log_decays, g.log_decays);
    trial_objective(t, r.strengths, g.strengths);
}

const kernel_case recurrent_cases[] = {
    {"convolution/edges", QUICK, convolution, {EDGES, 0, 48, 32, 16, 4}},
    {"convolution/heads of 128, states", QUICK, convolution, {SHORT, STATES, 384, 256, 128, 4}},
    {"convolution/ragged, states", QUICK, convolution, {SHORT, STATES, 37, 22, 11, 3}},
    {"convolution/gaps, frozen", FULL, convolution, {SHORT, GAPS | FROZEN, 40, 16, 8, 4}},
    {"convolution/one token each", QUICK, convolution, {TOKENS, IN_PLACE, 384, 256, 128, 4}},
    {"convolution/no rows", QUICK, convolution, {NONE, 0, 48, 32, 16, 4}},
    {"convolution/2B", LARGE, convolution, {EDGES, STATES, 6144, 4096, 128, 4}},
    {"convolution/long", LARGE, convolution, {LONG, 0, 384, 256, 128, 4}},
    {"delta_rule/edges", QUICK, delta_rule, {EDGES, 0, 2, 2, 8, 8}},
    {"delta_rule/ragged, states", QUICK, delta_rule, {SHORT, STATES, 2, 4, 7, 10}},
    {"delta_rule/strong decay", FULL, delta_rule, {SHORT, STRONG_DECAY, 1, 3, 16, 8}},
    {"delta_rule/gaps", FULL, delta_rule, {SHORT, GAPS, 1, 2, 8, 8}},
    {"delta_rule/heads of 128, gaps", QUICK, delta_rule, {SHORT, GAPS, 1, 2, 128, 128}},
    {"delta_rule/one token each", QUICK, delta_rule, {TOKENS, IN_PLACE, 1, 1, 128, 128}},
    {"delta_rule/no rows", QUICK, delta_rule, {NONE, 0, 1, 2, 128, 128}},
    {"delta_rule/2B, edges", LARGE, delta_rule, {EDGES, 0, 16, 16, 128, 128}},
    {"delta_rule/27B, states", LARGE, delta_rule, {EDGES, STATES, 16, 48, 128, 128}},
    {"delta_rule/long, no decay", LARGE, delta_rule, {LONG, NO_DECAY, 2, 4, 128, 128}},
    {"delta_rule/long, strong decay", LARGE, delta_rule, {LONG, STRONG_DECAY, 2, 4, 128, 128}},
    {"delta_rule/going on in place", LARGE, delta_rule, {EDGES, IN_PLACE, 2, 4, 128, 128}},
    {"delta_rates/plain", QUICK, rates, {150, 16, 2}},
    {"delta_rates/ragged", QUICK, rates, {19, 3, 2}},
    {"delta_rates/outliers, frozen", FULL, rates, {40, 48, 100, FROZEN}},
    {"delta_rates/no rows", QUICK, rates, {0, 16, 2}},

    {"convolution/2B", TIMED, convolution, {PACK, 0, 6144, 4096, 128, 4}},
    {"delta_rule/16 value heads", TIMED, delta_rule, {PACK, 0, 16, 16, 128, 128}},
    {"delta_rule/32 value heads", TIMED, delta_rule, {PACK, 0, 16, 32, 128, 128}},
    {0},
};

/* The gated delta rule, token by token as its formula reads, so that it is no copy of the GPU's algebra. The
 * backward pass keeps each chunk's first state, and makes the others again. An item of work is one span's key
 * head with its value heads. */
#include "kernels/operations/delta_rule.h"
#include "kernels/cpu/operations.h"

typedef struct {
    const vl_kernels *k;
    const vl_delta_rule *rule;
    const vl_delta_rule_gradients *gradients;
} rule_pass;

/* One value head in one span. */
typedef struct {
    const vl_delta_rule *rule;
    vl_recurrent_span span;
    int key_head, value_head;
    int64_t key_size, value_size, elements;
} head;

static head head_of(const vl_delta_rule *rule, int64_t item, int member)
{
    vl_delta_heads heads = rule->heads;
    int key_head = (int)(item % heads.key_heads);
    return (head){rule,
                  rule->recurrence.spans[item / heads.key_heads],
                  key_head,
                  key_head * (heads.value_heads / heads.key_heads) + member,
                  heads.key_size,
                  heads.value_size,
                  (int64_t)heads.key_size * heads.value_size};
}

static float *key_row(const head *h, vl_tensor x, int64_t row)
{
    return vl_cpu_row(x, h->span.first + row) + h->key_head * h->key_size;
}

static float *value_row(const head *h, vl_tensor x, int64_t row)
{
    return vl_cpu_row(x, h->span.first + row) + h->value_head * h->value_size;
}

static float *rate(const head *h, vl_tensor x, int64_t row)
{
    return vl_cpu_row(x, h->span.first + row) + h->value_head;
}

/* Zeros if there is no such slot. */
static void load_state(const head *h, float *state, vl_tensor states, int64_t slot)
{
    if (states.data && slot != VL_NO_SLOT)
        memcpy(state, vl_cpu_row(states, slot) + h->value_head * h->elements,
               (size_t)h->elements * sizeof(float));
    else
        memset(state, 0, (size_t)h->elements * sizeof(float));
}

static void store_state(const head *h, vl_tensor states, int64_t slot, const float *state)
{
    if (states.data && slot != VL_NO_SLOT)
        memcpy(vl_cpu_row(states, slot) + h->value_head * h->elements, state,
               (size_t)h->elements * sizeof(float));
}

/* out = factor * S^T x */
static void read_state(const head *h, float *restrict out, const float *state, const float *x, float factor)
{
    memset(out, 0, (size_t)h->value_size * sizeof(float));
    for (int64_t i = 0; i < h->key_size; i++) {
        float weight = factor * x[i];
        const float *line = state + i * h->value_size;
        for (int64_t j = 0; j < h->value_size; j++)
            out[j] += weight * line[j];
    }
}

/* out += factor * S y */
static void add_product(const head *h, float *out, const float *state, const float *y, float factor)
{
    for (int64_t i = 0; i < h->key_size; i++) {
        float sum = 0;
        for (int64_t j = 0; j < h->value_size; j++)
            sum += state[i * h->value_size + j] * y[j];
        out[i] += factor * sum;
    }
}

/* to = keep * from + factor * x y^T */
static void write_state(const head *h, float *to, const float *from, float keep, const float *x,
                        const float *restrict y, float factor)
{
    for (int64_t i = 0; i < h->key_size; i++, to += h->value_size, from += h->value_size) {
        float weight = factor * x[i];
        for (int64_t j = 0; j < h->value_size; j++)
            to[j] = keep * from[j] + weight * y[j];
    }
}

/* One token's change of the state. `error` gets v - S^T k, of the decayed state. */
static void advance(const head *h, int64_t row, float *to, const float *from, float *error)
{
    const vl_delta_rule *rule = h->rule;
    const float *key = key_row(h, rule->keys, row), *value = value_row(h, rule->values, row);
    float decay = expf(*rate(h, rule->log_decays, row));
    read_state(h, error, from, key, -decay);
    for (int64_t j = 0; j < h->value_size; j++)
        error[j] += value[j];
    write_state(h, to, from, decay, key, error, *rate(h, rule->strengths, row));
}

static void forward_item(void *context, int64_t item, int worker)
{
    const rule_pass *pass = context;
    const vl_delta_rule *rule = pass->rule;
    for (int member = 0; member < rule->heads.value_heads / rule->heads.key_heads; member++) {
        head h = head_of(rule, item, member);
        float *state = vl_cpu_scratch(pass->k, worker, h.elements + h.value_size),
              *error = state + h.elements;
        load_state(&h, state, rule->recurrence.states, h.span.initial);
        for (int64_t row = 0; row < h.span.rows; row++) {
            advance(&h, row, state, state, error);
            read_state(&h, value_row(&h, rule->out, row), state, key_row(&h, rule->queries, row),
                       rule->scale);
        }
        store_state(&h, rule->recurrence.states, h.span.final, state);
    }
}

/* Turns `d_state` from the gradient of the state after the token into that of the state before it. */
static void step_back(const head *h, const vl_delta_rule_gradients *g, int64_t row, const float *before,
                      const float *error, float *d_state)
{
    const vl_delta_rule *rule = h->rule;
    const float *key = key_row(h, rule->keys, row), *d_out = value_row(h, g->out, row);
    float decay = expf(*rate(h, rule->log_decays, row)), strength = *rate(h, rule->strengths, row);
    float *d_key = key_row(h, g->keys, row), *d_value = value_row(h, g->values, row);
    add_product(h, key_row(h, g->queries, row), before + h->elements, d_out, rule->scale);
    write_state(h, d_state, d_state, 1, key_row(h, rule->queries, row), d_out, rule->scale);

    add_product(h, d_key, d_state, error, strength);
    read_state(h, d_value, d_state, key, 1);
    double d_strength = 0, d_log_decay = 0;
    for (int64_t j = 0; j < h->value_size; j++) {
        d_strength += (double)d_value[j] * error[j];
        d_value[j] *= strength;
    }
    add_product(h, d_key, before, d_value, -decay);
    write_state(h, d_state, d_state, decay, key, d_value, -decay);
    for (int64_t i = 0; i < h->elements; i++)
        d_log_decay += (double)d_state[i] * before[i];
    *rate(h, g->strengths, row) = (float)d_strength;
    *rate(h, g->log_decays, row) = (float)d_log_decay;
}

static void backward_head(const rule_pass *pass, const head *h, int64_t span, int worker)
{
    const vl_delta_rule_gradients *g = pass->gradients;
    int64_t chunks = vl_divide_up(h->span.rows, VL_DELTA_CHUNK), size = h->elements;
    float *d_state = vl_cpu_scratch(pass->k, worker,
                                    (chunks + VL_DELTA_CHUNK + 2) * size + VL_DELTA_CHUNK * h->value_size);
    float *starts = d_state + size, *states = starts + chunks * size;
    float *errors = states + (VL_DELTA_CHUNK + 1) * size;
    load_state(h, starts, h->rule->recurrence.states, h->span.initial);
    for (int64_t row = 0; row < (chunks - 1) * VL_DELTA_CHUNK; row++) {
        float *next = starts + (row / VL_DELTA_CHUNK + 1) * size;
        advance(h, row, next, row % VL_DELTA_CHUNK ? next : next - size, errors);
    }

    load_state(h, d_state, g->states.final, h->span.final);
    for (int64_t chunk = chunks - 1; chunk >= 0; chunk--) {
        int64_t first = chunk * VL_DELTA_CHUNK, rows = VL_MIN(VL_DELTA_CHUNK, h->span.rows - first);
        memcpy(states, starts + chunk * size, (size_t)size * sizeof(float));
        for (int64_t i = 0; i < rows; i++)
            advance(h, first + i, states + (i + 1) * size, states + i * size, errors + i * h->value_size);
        for (int64_t i = rows - 1; i >= 0; i--)
            step_back(h, g, first + i, states + i * size, errors + i * h->value_size, d_state);
    }
    if (h->span.initial == VL_NO_SLOT)
        memset(d_state, 0, (size_t)size * sizeof(float));
    store_state(h, g->states.initial, span, d_state);
}

static void backward_item(void *context, int64_t item, int worker)
{
    const rule_pass *pass = context;
    vl_delta_heads heads = pass->rule->heads;
    head h = head_of(pass->rule, item, 0);
    for (int64_t row = 0; row < h.span.rows; row++) {
        memset(key_row(&h, pass->gradients->queries, row), 0, (size_t)h.key_size * sizeof(float));
        memset(key_row(&h, pass->gradients->keys, row), 0, (size_t)h.key_size * sizeof(float));
    }
    for (int member = 0; member < heads.value_heads / heads.key_heads; member++) {
        h = head_of(pass->rule, item, member);
        backward_head(pass, &h, item / heads.key_heads, worker);
    }
}

static int64_t count_items(const vl_delta_rule *rule)
{
    vl_delta_heads heads = rule->heads;
    VL_ASSERT(heads.value_heads % heads.key_heads == 0 && vl_same_shape(rule->queries, rule->keys));
    VL_ASSERT(rule->keys.columns == (int64_t)heads.key_heads * heads.key_size);
    VL_ASSERT(rule->values.columns == (int64_t)heads.value_heads * heads.value_size);
    return (int64_t)rule->recurrence.count * heads.key_heads;
}

static void forward(const vl_kernels *k, const vl_delta_rule *rule)
{
    vl_pool_run(vl_cpu_pool(k), count_items(rule), forward_item, &(rule_pass){k, rule});
}

static void backward(const vl_kernels *k, const vl_delta_rule *rule, const vl_delta_rule_gradients *gradients)
{
    vl_pool_run(vl_cpu_pool(k), count_items(rule), backward_item, &(rule_pass){k, rule, gradients});
}

/* The rates */

static float softplus(float x)
{
    return x > 20 ? x : log1pf(expf(x));
}

static void rates_row(const void *context, int64_t row)
{
    const vl_delta_rates *r = context;
    const float *log_rate = vl_cpu_row(r->log_rate, 0), *bias = vl_cpu_row(r->bias, 0);
    for (int64_t i = 0; i < r->a.columns; i++) {
        vl_cpu_row(r->strengths, row)[i] = vl_sigmoid(1, vl_cpu_row(r->b, row)[i]);
        vl_cpu_row(r->log_decays, row)[i] = -expf(log_rate[i]) * softplus(vl_cpu_row(r->a, row)[i] + bias[i]);
    }
}

static void rates(const vl_kernels *k, const vl_delta_rates *r)
{
    VL_ASSERT(vl_same_shape(r->a, r->b) && vl_same_shape(r->a, r->strengths));
    vl_cpu_each_row(k, r->a, rates_row, r);
}

typedef struct {
    const vl_delta_rates *rates;
    const vl_delta_rates_gradients *gradients;
} rates_pass;

static void rates_backward_strip(const void *context, vl_cpu_run strip)
{
    const vl_delta_rates *r = ((const rates_pass *)context)->rates;
    const vl_delta_rates_gradients *g = ((const rates_pass *)context)->gradients;
    float d_log_rate[VL_RUN] = {0}, d_bias[VL_RUN] = {0};
    for (int64_t row = 0; row < r->a.rows; row++)
        for (int64_t i = strip.column; i < strip.column + strip.count; i++) {
            float strength = vl_cpu_row(r->strengths, row)[i],
                  d_log_decay = vl_cpu_row(g->log_decays, row)[i];
            float slope = vl_sigmoid(1, vl_cpu_row(r->a, row)[i] + vl_cpu_row(r->bias, 0)[i]);
            float d_a = -d_log_decay * expf(vl_cpu_row(r->log_rate, 0)[i]) * slope;
            vl_cpu_row(g->b, row)[i] = vl_cpu_row(g->strengths, row)[i] * strength * (1 - strength);
            vl_cpu_row(g->a, row)[i] = d_a;
            d_bias[i - strip.column] += d_a;
            d_log_rate[i - strip.column] += d_log_decay * vl_cpu_row(r->log_decays, row)[i];
        }
    if (g->log_rate.tensor.data)
        vl_cpu_accumulate(&g->log_rate, strip, d_log_rate);
    if (g->bias.tensor.data)
        vl_cpu_accumulate(&g->bias, strip, d_bias);
}

static void rates_backward(const vl_kernels *k, const vl_delta_rates *r, const vl_delta_rates_gradients *g)
{
    vl_cpu_each_strip(k, r->a.rows, r->a.columns, rates_backward_strip, &(rates_pass){r, g});
}

void vl_cpu_add_delta_rule(vl_kernels *k)
{
    static const vl_delta_rule_kernels delta_rule_kernels = {
        .forward = forward, .backward = backward, .rates = rates, .rates_backward = rates_backward};
    k->delta_rule = &delta_rule_kernels;
}

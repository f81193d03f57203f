#include "train/model/mixers/attention.h"

#include "kernels/operations/gate.h"
#include "kernels/operations/prefix_attention.h"
#include "kernels/operations/rotary.h"

#include <math.h>

typedef struct {
    vl_mixer base;
    vl_attention_design design;
    vl_norm_layer norm, query_norm, key_norm;
    vl_linear qkv;
    struct {
        vl_tensor attended; /* each is none unless it was kept */
        vl_heads heads;
        vl_tensor gates; /* as long as the heads */
        float *log_sums;
    } saved;
} self_attention;

vl_attention vl_describe_attention(vl_heads heads, vl_tensor out, int head_size, vl_spans spans)
{
    return (vl_attention){
        .queries = heads.queries,
        .keys = heads.keys,
        .values = heads.values,
        .out = out,
        .heads = (int)(heads.queries.columns / head_size),
        .key_heads = (int)(heads.keys.columns / head_size),
        .head_size = head_size,
        .scale = 1 / sqrtf((float)head_size),
        .span_count = spans.count,
        .spans = spans.items.device,
        .host_spans = spans.items.host,
    };
}

static vl_prefixes take_prefixes(vl_runner *run, const vl_attention *attention, vl_spans spans,
                                 vl_direction direction)
{
    int64_t bytes = vl_prefix_attention_scratch_bytes(attention, direction == VL_BACKWARD);
    return (vl_prefixes){spans.count, spans.items.device, spans.items.host,
                         vl_take_bytes(run, bytes, VL_SCRATCH)};
}

void vl_attention_backward(vl_runner *run, const vl_attention *attention, const vl_block_context *context,
                           vl_heads gradients, vl_tensor d_out)
{
    vl_mark mark = vl_mark_arena(run);
    void *scratch = vl_take_bytes(run, vl_attention_scratch_bytes(attention), VL_SCRATCH);
    bool partial = context->angles.data && context->angles.columns < attention->head_size;
    vl_attention_gradients all = {d_out,          gradients.queries,
                                  gradients.keys, gradients.values,
                                  scratch,        partial ? VL_NONE : context->angles};
    if (context->prefixes.count > 0) {
        vl_prefixes prefixes = take_prefixes(run, attention, context->prefixes, VL_BACKWARD);
        vl_op_prefix_attention_backward(run->k, attention, &prefixes, &all);
    } else {
        vl_op_attention_backward(run->k, attention, &all);
    }
    if (partial) {
        vl_op_rotary(run->k, gradients.queries, attention->head_size, context->angles, true);
        vl_op_rotary(run->k, gradients.keys, attention->head_size, context->angles, true);
    }
    vl_drop_scratch(run, mark);
}

static vl_heads split(const vl_attention_design *design, vl_tensor qkv)
{
    int64_t queries = (int64_t)design->heads * design->head_size,
            keys = (int64_t)design->key_heads * design->head_size;
    return (vl_heads){vl_columns(qkv, 0, queries), vl_columns(qkv, queries, keys),
                      vl_columns(qkv, queries + keys, keys)};
}

static int64_t gate_columns(const vl_attention_design *design)
{
    return design->gated ? (int64_t)design->heads * design->head_size : 0;
}

/* The heads of a fused matmul, in which any gates have been moved to the front. */
static vl_heads split_after_gates(const vl_attention_design *design, vl_tensor qkv)
{
    return split(design, vl_columns(qkv, gate_columns(design), qkv.columns - gate_columns(design)));
}

static void part_gates(const vl_runner *run, const vl_attention_design *design, vl_tensor qkv,
                       vl_direction direction)
{
    if (design->gated)
        vl_op_part_gates(run->k, vl_columns(qkv, 0, 2 * gate_columns(design)), design->head_size,
                         direction == VL_BACKWARD);
}

/* Memory for the heads of an interleaved matmul. */
static vl_heads take_sorted(vl_runner *run, vl_tensor qkv, vl_life life)
{
    vl_tensor all = vl_take_reordered(run, qkv, qkv.columns / 3, life);
    return (vl_heads){vl_rows(all, 0, qkv.rows), vl_rows(all, qkv.rows, qkv.rows),
                      vl_rows(all, 2 * qkv.rows, qkv.rows)};
}

/* Copies an interleaved matmul to its sorted heads or, going backward, from them. */
static void sort_heads(const vl_runner *run, vl_heads sorted, vl_tensor qkv, int head_size,
                       vl_direction direction)
{
    vl_tensor parts[] = {sorted.queries, sorted.keys, sorted.values};
    for (int64_t i = 0; i < 3; i++) {
        vl_tensor apart = vl_reshape(parts[i], head_size);
        vl_tensor mixed = vl_columns(vl_reshape(qkv, 3 * (int64_t)head_size), i * head_size, head_size);
        if (direction == VL_FORWARD)
            vl_copy(run, apart, mixed);
        else
            vl_copy(run, mixed, apart);
    }
}

static vl_heads project(vl_runner *run, self_attention *self, vl_tensor normed, vl_tensor angles)
{
    const vl_attention_design *design = &self->design;
    vl_life life = vl_kept_until(run, VL_KEEP_ATTENTION);
    vl_tensor qkv = vl_take(run, normed.rows, self->qkv.outputs, design->interleaved ? VL_SCRATCH : life);
    vl_heads heads = split_after_gates(design, qkv);
    int64_t rotated = heads.queries.columns + heads.keys.columns;
    if (angles.data && !self->query_norm.weight)
        vl_linear_rotate(run, &self->qkv, qkv, normed, angles, rotated);
    else
        vl_linear_forward(run, &self->qkv, qkv, normed, VL_NONE);
    part_gates(run, design, qkv, VL_FORWARD);
    self->saved.gates = vl_columns(qkv, 0, gate_columns(design));

    if (design->interleaved) {
        heads = take_sorted(run, qkv, life);
        sort_heads(run, heads, qkv, design->head_size, VL_FORWARD);
    } else if (self->query_norm.weight) {
        vl_tensor both = vl_take(run, qkv.rows, rotated, life);
        vl_heads out = split(design, both);
        vl_norm_forward(run, &self->query_norm, out.queries, heads.queries);
        vl_norm_forward(run, &self->key_norm, out.keys, heads.keys);
        vl_op_rotary(run->k, both, design->head_size, angles, false);
        heads = (vl_heads){out.queries, out.keys, heads.values};
    }
    return heads;
}

/* In generation, the keys and values also go to the cache, and a new token attends to what is there. */
static void attend(vl_runner *run, const vl_mixer *mixer, const vl_block_context *context,
                   const vl_attention *a)
{
    const vl_cache_access *cache = context->cache;
    if (context->prefixes.count > 0) {
        vl_prefixes prefixes = take_prefixes(run, a, context->prefixes, VL_FORWARD);
        vl_op_prefix_attention(run->k, a, &prefixes);
        return;
    }
    if (cache)
        vl_op_store_keys(run->k, mixer->pages, a->keys, a->values, cache->rows);
    if (cache && cache->sequences)
        vl_op_paged_attention(run->k,
                              &(vl_paged_attention){a->queries, a->out, mixer->pages, a->heads, a->key_heads,
                                                    a->head_size, a->scale, cache->sequences,
                                                    cache->page_table, cache->slot_pages, cache->tokens});
    else
        vl_op_attention(run->k, a);
}

static vl_attention describe(const self_attention *self, const vl_block_context *context, vl_heads heads,
                             vl_tensor attended)
{
    vl_attention attention = vl_describe_attention(heads, attended, self->design.head_size, context->spans);
    attention.causal = context->causal;
    attention.log_sums = self->saved.log_sums;
    return attention;
}

/* Memory for the mixer's result, if that is not the attention's. */
static vl_tensor take_gated(vl_runner *run, const self_attention *self, int64_t rows)
{
    return self->design.gated ? vl_piecemeal(vl_linear_take_input(run, &self->base.out, rows, VL_SCRATCH))
                              : VL_NONE;
}

static vl_tensor apply_gates(const vl_runner *run, const self_attention *self, vl_tensor gated,
                             vl_tensor attended)
{
    if (!self->design.gated)
        return attended;
    vl_op_gate(run->k, vl_into(gated), &(vl_gated){attended, self->saved.gates});
    return gated;
}

static vl_tensor forward(vl_runner *run, vl_mixer *mixer, const vl_block_context *context, vl_tensor x)
{
    self_attention *self = (self_attention *)mixer;
    vl_life life = vl_kept_until(run, VL_KEEP_ATTENDED);
    self->saved.log_sums =
        life == VL_KEPT ? vl_take_as(run, VL_F32, self->design.heads, x.rows, life).data : NULL;
    vl_tensor attended = vl_linear_take_input(run, &mixer->out, x.rows, life);
    if (context->prefixes.count > 0)
        attended = vl_piecemeal(attended);
    vl_tensor gated = take_gated(run, self, x.rows);

    vl_mark mark = vl_mark_arena(run);
    vl_heads heads = project(run, self, vl_prenorm_forward(run, &self->norm, &self->qkv, x), context->angles);
    vl_attention attention = describe(self, context, heads, attended);
    attend(run, mixer, context, &attention);

    vl_tensor mixed = apply_gates(run, self, gated, attended);

    self->saved.heads = heads.queries.kept ? heads : (vl_heads){0};
    self->saved.attended = vl_if_kept(attended);
    vl_drop_scratch(run, mark);
    return mixed;
}

static vl_tensor restore(vl_runner *run, vl_mixer *mixer, const vl_block_context *context, vl_tensor x)
{
    self_attention *self = (self_attention *)mixer;
    if (!self->saved.attended.data)
        return forward(run, mixer, context, x);
    bool lacks_heads = !self->saved.heads.queries.data;
    vl_tensor normed = vl_prenorm_restore(run, &self->norm, &self->qkv, x, lacks_heads);
    if (lacks_heads)
        self->saved.heads = project(run, self, normed, context->angles);
    return apply_gates(run, self, take_gated(run, self, x.rows), self->saved.attended);
}

static void backward(vl_runner *run, vl_mixer *mixer, const vl_block_context *context, vl_tensor dx,
                     vl_tensor d_attended)
{
    self_attention *self = (self_attention *)mixer;
    const vl_attention_design *design = &self->design;
    vl_mark mark = vl_mark_arena(run);
    vl_tensor d_qkv = design->interleaved ? vl_take_gradient(run, d_attended.rows, self->qkv.outputs)
                                          : vl_linear_take_gradient(run, &self->qkv, d_attended.rows);
    if (self->query_norm.weight || context->prefixes.count > 0)
        d_qkv = vl_piecemeal(d_qkv);
    vl_heads gradients =
        design->interleaved ? take_sorted(run, d_qkv, VL_SCRATCH) : split_after_gates(design, d_qkv);
    if (design->gated)
        vl_op_gate_backward(
            run->k, &(vl_gated){self->saved.attended, self->saved.gates},
            &(vl_gate_gradients){d_attended, d_attended, vl_columns(d_qkv, 0, gate_columns(design))});
    vl_attention attention = describe(self, context, self->saved.heads, self->saved.attended);
    vl_attention_backward(run, &attention, context, gradients, d_attended);

    if (design->interleaved) {
        sort_heads(run, gradients, d_qkv, design->head_size, VL_BACKWARD);
    } else if (self->query_norm.weight) {
        vl_norm_backward(run, &self->query_norm, gradients.queries, gradients.queries, VL_NONE);
        vl_norm_backward(run, &self->key_norm, gradients.keys, gradients.keys, VL_NONE);
    }
    part_gates(run, design, d_qkv, VL_BACKWARD);
    vl_prenorm_backward(run, &self->norm, &self->qkv, dx, d_qkv, dx);
    vl_drop_scratch(run, mark);
}

vl_mixer *vl_attention_declare(vl_inventory *inventory, const vl_attention_design *design)
{
    int64_t queries = (int64_t)design->heads * design->head_size,
            keys = (int64_t)design->key_heads * design->head_size;
    const char *const *names = design->qkv_names, *const *norm_names = design->head_norm_names;
    self_attention *self = vl_inventory_allocate(inventory, 1, sizeof *self);
    self->base = (vl_mixer){.token_state = 2 * keys, .forward = forward, restore, backward};
    self->design = *design;
    vl_norm_declare(&self->norm, inventory, design->norm_name, design->width, design->norm);
    vl_linear_declare(
        &self->qkv, inventory,
        &(vl_linear_design){{names[0], names[1], names[2]},
                            {names[1] ? gate_columns(design) + queries : queries + 2 * keys, keys, keys},
                            design->width,
                            design->bias,
                            .place = VL_INTO_MIXER});
    vl_linear_declare(
        &self->base.out, inventory,
        &(vl_linear_design){
            {design->out_name}, {design->width}, queries, design->out_bias, .place = VL_OUT_OF_MIXER});
    if (norm_names[0]) {
        vl_norm_declare(&self->query_norm, inventory, norm_names[0], design->head_size, design->norm);
        vl_norm_declare(&self->key_norm, inventory, norm_names[1], design->head_size, design->norm);
    }
    return &self->base;
}

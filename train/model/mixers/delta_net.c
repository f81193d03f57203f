#include "train/model/mixers/delta_net.h"

#include "kernels/operations/convolution.h"
#include "kernels/operations/delta_rule.h"
#include "kernels/operations/gate.h"
#include "kernels/operations/gather.h"

#include <math.h>

enum { QKV, Z, B, A }; /* the pieces of the input's projection */

/* What lies between the projection and the rule. It is cheap to make again. */
typedef struct {
    vl_tensor qkv, log_decays, strengths;
} rule_inputs;

typedef struct {
    vl_mixer base;
    vl_delta_heads heads;
    vl_norm_layer norm;
    vl_linear in;
    vl_parameter *filter, *log_rate, *rate_bias, *head_norm;
    struct {
        vl_tensor projected, read, mixed; /* each is none unless it was kept; `read` is the rule's result */
        rule_inputs inputs;
        /* These last as long as `read`. */
        void *kept[VL_WAVES]; /* the rule's own */
        vl_tensor states;     /* after each group's prompt, or the cache's */
    } saved;
} delta_net;

static vl_tensor piece_of(const delta_net *self, vl_tensor projected, int piece)
{
    const vl_piece *rows = &self->in.weight->pieces[piece];
    return vl_piecemeal(vl_columns(projected, rows->first_row, rows->rows));
}

static int64_t key_width(const delta_net *self)
{
    return (int64_t)self->heads.key_heads * self->heads.key_size;
}

static int64_t value_width(const delta_net *self)
{
    return (int64_t)self->heads.value_heads * self->heads.value_size;
}

typedef enum { OF_RULE, OF_CONVOLUTION } state_part;

static vl_tensor part_of(const delta_net *self, vl_tensor states, state_part part)
{
    int64_t rule = vl_delta_state_elements(self->heads);
    return part == OF_RULE ? vl_columns(states, 0, rule)
                           : vl_columns(states, rule, self->base.sequence_state - rule);
}

static int last_wave(const vl_block_context *context)
{
    return context->sequences.waves[VL_ANSWER_WAVE].count > 0 ? VL_ANSWER_WAVE : VL_FIRST_WAVE;
}

static vl_recurrence recurrence_of(const delta_net *self, vl_spans wave, state_part part)
{
    return (vl_recurrence){wave.count, wave.items.device, wave.items.host,
                           part_of(self, self->saved.states, part)};
}

static vl_convolution describe_convolution(const vl_runner *run, const delta_net *self, vl_spans wave)
{
    return (vl_convolution){self->saved.inputs.qkv,
                            piece_of(self, self->saved.projected, QKV),
                            vl_weights_in(run, self->filter),
                            2 * key_width(self),
                            self->heads.key_size,
                            recurrence_of(self, wave, OF_CONVOLUTION)};
}

static vl_delta_rates describe_rates(const vl_runner *run, const delta_net *self)
{
    return (vl_delta_rates){self->saved.inputs.log_decays,
                            self->saved.inputs.strengths,
                            piece_of(self, self->saved.projected, B),
                            piece_of(self, self->saved.projected, A),
                            vl_weights_in(run, self->log_rate),
                            vl_weights_in(run, self->rate_bias)};
}

/* Takes the rule's scratch too. */
static vl_delta_rule describe_rule(vl_runner *run, const delta_net *self, const vl_block_context *context,
                                   int wave, bool backward)
{
    rule_inputs in = self->saved.inputs;
    vl_spans spans = context->sequences.waves[wave];
    int64_t keys = key_width(self);
    int64_t scratch = vl_delta_rule_scratch_bytes(self->heads, in.qkv.rows, spans.count, backward);
    return (vl_delta_rule){
        .heads = self->heads,
        .queries = vl_columns(in.qkv, 0, keys),
        .keys = vl_columns(in.qkv, keys, keys),
        .values = vl_columns(in.qkv, 2 * keys, value_width(self)),
        .out = self->saved.read,
        .log_decays = in.log_decays,
        .strengths = in.strengths,
        .scale = 1 / sqrtf((float)self->heads.key_size),
        .recurrence = recurrence_of(self, spans, OF_RULE),
        .kept = self->saved.kept[wave],
        .scratch = vl_take_bytes(run, scratch, VL_SCRATCH),
    };
}

static vl_gated_norm describe_norm(const vl_runner *run, const delta_net *self)
{
    return (vl_gated_norm){self->saved.read, piece_of(self, self->saved.projected, Z),
                           vl_weights_in(run, self->head_norm), (float)self->norm.design.epsilon};
}

static rule_inputs take_inputs(vl_runner *run, const delta_net *self, int64_t rows, vl_life life)
{
    rule_inputs inputs = {vl_take(run, rows, self->filter->rows, life)};
    inputs.log_decays = vl_take_as(run, VL_F32, rows, self->heads.value_heads, life);
    inputs.strengths = vl_take_as(run, VL_F32, rows, self->heads.value_heads, life);
    return inputs;
}

static void project(vl_runner *run, delta_net *self, vl_tensor normed)
{
    self->saved.projected =
        vl_take(run, normed.rows, self->in.outputs, vl_kept_until(run, VL_KEEP_ATTENTION));
    vl_linear_forward(run, &self->in, self->saved.projected, normed, VL_NONE);
}

static void make_inputs(vl_runner *run, delta_net *self, const vl_block_context *context)
{
    self->saved.inputs = take_inputs(run, self, self->saved.projected.rows, vl_kept_until(run, VL_KEEP_ALL));
    for (int wave = 0; wave <= last_wave(context); wave++) {
        vl_convolution convolution = describe_convolution(run, self, context->sequences.waves[wave]);
        vl_op_convolution(run->k, &convolution);
    }
    vl_delta_rates rates = describe_rates(run, self);
    vl_op_delta_rates(run->k, &rates);
}

static void apply_rule(vl_runner *run, delta_net *self, const vl_block_context *context)
{
    for (int wave = 0; wave <= last_wave(context); wave++) {
        vl_mark mark = vl_mark_arena(run);
        int64_t bytes = vl_delta_rule_kept_bytes(self->heads, self->saved.read.rows,
                                                 context->sequences.waves[wave].count);
        self->saved.kept[wave] = self->saved.read.kept ? vl_take_bytes(run, bytes, VL_KEPT) : NULL;
        vl_delta_rule rule = describe_rule(run, self, context, wave, false);
        vl_op_delta_rule(run->k, &rule);
        vl_drop_scratch(run, mark);
    }
}

static vl_tensor forward(vl_runner *run, vl_mixer *mixer, const vl_block_context *context, vl_tensor x)
{
    delta_net *self = (delta_net *)mixer;
    vl_tensor mixed =
        vl_piecemeal(vl_linear_take_input(run, &mixer->out, x.rows, vl_kept_until(run, VL_KEEP_ALL)));

    vl_mark mark = vl_mark_arena(run);
    vl_life life = vl_kept_until(run, VL_KEEP_ATTENDED);
    self->saved.states = context->cache
                             ? mixer->states
                             : vl_take_as(run, VL_F32, context->prefixes.count, mixer->sequence_state, life);
    self->saved.read = vl_take(run, x.rows, value_width(self), life);
    project(run, self, vl_prenorm_forward(run, &self->norm, &self->in, x));
    make_inputs(run, self, context);
    apply_rule(run, self, context);
    vl_gated_norm norm = describe_norm(run, self);
    vl_op_gated_norm(run->k, mixed, &norm);

    self->saved.projected = vl_if_kept(self->saved.projected);
    self->saved.inputs.qkv = vl_if_kept(self->saved.inputs.qkv);
    self->saved.read = vl_if_kept(self->saved.read);
    self->saved.mixed = vl_if_kept(mixed);
    vl_drop_scratch(run, mark);
    return mixed;
}

static vl_tensor restore(vl_runner *run, vl_mixer *mixer, const vl_block_context *context, vl_tensor x)
{
    delta_net *self = (delta_net *)mixer;
    if (!self->saved.read.data)
        return forward(run, mixer, context, x);
    vl_tensor normed = vl_prenorm_restore(run, &self->norm, &self->in, x, !self->saved.projected.data);
    if (!self->saved.projected.data)
        project(run, self, normed);
    if (self->saved.mixed.data)
        return self->saved.mixed;
    make_inputs(run, self, context);
    vl_tensor mixed = vl_piecemeal(vl_linear_take_input(run, &mixer->out, x.rows, VL_SCRATCH));
    vl_gated_norm norm = describe_norm(run, self);
    vl_op_gated_norm(run->k, mixed, &norm);
    return mixed;
}

/* The projection's padding must get no gradient. */
static vl_tensor take_projected_gradient(vl_runner *run, const delta_net *self, int64_t rows)
{
    vl_tensor gradient = vl_piecemeal(vl_linear_take_gradient(run, &self->in, rows));
    const vl_piece *pieces = self->in.weight->pieces;
    int first = QKV;
    while (first < A && pieces[first].first_row + pieces[first].rows == pieces[first + 1].first_row)
        first++;
    int64_t padding = pieces[first].first_row + pieces[first].rows;
    vl_op_zero(run->k, vl_columns(gradient, padding, gradient.columns - padding));
    return gradient;
}

/* Going backward, the answers' wave comes first, and writes the gradients of the states that it started from.
 * Their sums are then those of the prompts' last states. `earlier` is what this gave the wave before. */
static vl_state_gradients pass_states_back(vl_runner *run, const delta_net *self,
                                           const vl_block_context *context, int wave, state_part part,
                                           vl_state_gradients earlier)
{
    int64_t columns = part_of(self, self->saved.states, part).columns;
    if (wave == VL_ANSWER_WAVE)
        return (vl_state_gradients){
            .initial = vl_take_as(run, VL_F32, context->sequences.waves[wave].count, columns, VL_SCRATCH)};
    if (!earlier.initial.data)
        return earlier;
    vl_tensor final = vl_take_as(run, VL_F32, context->prefixes.count, columns, VL_SCRATCH);
    vl_op_scatter_rows(run->k, vl_into(final), earlier.initial, context->sequences.answer_slots.device, NULL);
    return (vl_state_gradients){final};
}

static void rule_backward(vl_runner *run, const delta_net *self, const vl_block_context *context,
                          rule_inputs d, vl_tensor d_read)
{
    vl_mark mark = vl_mark_arena(run);
    int64_t keys = key_width(self);
    vl_delta_rule_gradients gradients = {d_read,
                                         vl_columns(d.qkv, 0, keys),
                                         vl_columns(d.qkv, keys, keys),
                                         vl_columns(d.qkv, 2 * keys, value_width(self)),
                                         d.log_decays,
                                         d.strengths};
    for (int wave = last_wave(context); wave >= 0; wave--) {
        gradients.states = pass_states_back(run, self, context, wave, OF_RULE, gradients.states);
        vl_mark before_scratch = vl_mark_arena(run);
        vl_delta_rule rule = describe_rule(run, self, context, wave, true);
        vl_op_delta_rule_backward(run->k, &rule, &gradients);
        vl_drop_scratch(run, before_scratch);
    }
    vl_drop_scratch(run, mark);
}

static void inputs_backward(vl_runner *run, const delta_net *self, const vl_block_context *context,
                            vl_tensor d_projected, rule_inputs d)
{
    vl_delta_rates rates = describe_rates(run, self);
    vl_delta_rates_gradients of_rates = {d.log_decays, d.strengths, piece_of(self, d_projected, B),
                                         piece_of(self, d_projected, A)};
    of_rates.log_rate = vl_gradient_in(run, self->log_rate);
    of_rates.bias = vl_gradient_in(run, self->rate_bias);
    vl_op_delta_rates_backward(run->k, &rates, &of_rates);

    vl_convolution_gradients gradients = {d.qkv, piece_of(self, d_projected, QKV)};
    for (int wave = last_wave(context); wave >= 0; wave--) {
        gradients.states = pass_states_back(run, self, context, wave, OF_CONVOLUTION, gradients.states);
        gradients.weight = vl_gradient_in(run, self->filter);
        vl_convolution convolution = describe_convolution(run, self, context->sequences.waves[wave]);
        vl_op_convolution_backward(run->k, &convolution, &gradients);
    }
}

static void backward(vl_runner *run, vl_mixer *mixer, const vl_block_context *context, vl_tensor dx,
                     vl_tensor d_mixed)
{
    delta_net *self = (delta_net *)mixer;
    vl_mark mark = vl_mark_arena(run);
    vl_tensor d_projected = take_projected_gradient(run, self, d_mixed.rows), d_read = d_mixed;
    vl_gated_norm norm = describe_norm(run, self);
    vl_op_gated_norm_backward(run->k, &norm,
                              &(vl_gate_gradients){d_mixed, d_read, piece_of(self, d_projected, Z),
                                                   vl_gradient_in(run, self->head_norm)});

    vl_mark before_rule = vl_mark_arena(run);
    rule_inputs d = take_inputs(run, self, d_mixed.rows, VL_SCRATCH);
    rule_backward(run, self, context, d, d_read);
    inputs_backward(run, self, context, d_projected, d);
    vl_drop_scratch(run, before_rule);

    vl_prenorm_backward(run, &self->norm, &self->in, dx, d_projected, dx);
    vl_drop_scratch(run, mark);
}

static vl_parameter *declare_vector(vl_inventory *inventory, const char *name, const char *suffix,
                                    vl_parameter_kind kind, int64_t length)
{
    vl_module *module = vl_inventory_add_module(inventory, name);
    module->weight = vl_layer_add_parameter(module->layer, kind, 1, length);
    vl_parameter_add_vector(module->weight, module->name, suffix, length);
    return module->weight;
}

static vl_parameter *declare_filter(vl_inventory *inventory, int64_t channels, int64_t taps)
{
    vl_module *module = vl_inventory_add_module(inventory, ".linear_attn.conv1d");
    module->weight = vl_layer_add_parameter(module->layer, VL_FILTER, channels, taps);
    vl_piece *piece = vl_parameter_add_matrix(module->weight, module->name, ".weight", channels, taps);
    *piece = (vl_piece){piece->name, 3, {channels, 1, taps}, .rows = channels, .columns = taps};
    return module->weight;
}

vl_mixer *vl_delta_net_declare(vl_inventory *inventory, int64_t width, vl_delta_net_config sizes,
                               vl_norm_design norm)
{
    delta_net *self = vl_inventory_allocate(inventory, 1, sizeof *self);
    self->heads = (vl_delta_heads){sizes.key_heads, sizes.value_heads, sizes.key_size, sizes.value_size};
    int64_t values = value_width(self), channels = 2 * key_width(self) + values;
    self->base = (vl_mixer){
        .sequence_state =
            vl_delta_state_elements(self->heads) + vl_convolution_state_elements(channels, sizes.taps),
        .forward = forward,
        .restore = restore,
        .backward = backward,
    };
    vl_norm_declare(&self->norm, inventory, ".input_layernorm", width, norm);
    self->rate_bias = declare_vector(inventory, ".linear_attn.dt_bias", "", VL_BIAS, sizes.value_heads);
    self->log_rate = declare_vector(inventory, ".linear_attn.A_log", "", VL_BIAS, sizes.value_heads);
    self->filter = declare_filter(inventory, channels, sizes.taps);
    self->head_norm =
        declare_vector(inventory, ".linear_attn.norm", ".weight", VL_NORM_WEIGHT, sizes.value_size);
    vl_linear_declare(
        &self->base.out, inventory,
        &(vl_linear_design){{".linear_attn.out_proj"}, {width}, values, .place = VL_OUT_OF_MIXER});
    vl_linear_declare(&self->in, inventory,
                      &(vl_linear_design){{".linear_attn.in_proj_qkv", ".linear_attn.in_proj_z",
                                           ".linear_attn.in_proj_b", ".linear_attn.in_proj_a"},
                                          {channels, values, sizes.value_heads, sizes.value_heads},
                                          width,
                                          .pad_outputs = true,
                                          .place = VL_INTO_MIXER});
    return &self->base;
}

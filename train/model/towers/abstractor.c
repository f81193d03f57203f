#include "train/model/towers/abstractor.h"

#include "train/model/towers/vit.h"

#define TORCH_NORM ((vl_norm_design){VL_LAYER_NORM, 1e-5})

typedef struct {
    vl_layer *layer;
    vl_norm_layer query_norm, picture_norm, middle_norm, hidden_norm;
    vl_linear query, key_value, out, gate_up, down;
    vl_parameter *last_key, *last_value; /* the first release's */
    vl_staged dropout_keys;              /* uint64 for each picture */
    struct {
        vl_tensor q, memory, normed, inner, normed_hidden;
        vl_attention attention;
    } saved;
} abstractor_layer;

struct vl_abstractor {
    const vl_model_config *config;
    vl_layer *start, *end;
    vl_parameter *queries, *end_row;
    abstractor_layer *layers;
    vl_linear projection;

    int64_t pictures;
    vl_spans spans;
    vl_staged query_keys, memory_keys;
    vl_row_map learned_queries, queries_in_memory, picture_in_memory, memory_in_keys, last_in_keys;
    vl_row_map queries_in_features, end_in_features;
    vl_tensor saved_x;
};

static void declare_layer(vl_abstractor *abstractor, vl_inventory *inventory, int index)
{
    const vl_abstractor_config *config = &abstractor->config->abstractor;
    abstractor_layer *layer = &abstractor->layers[index];
    int64_t width = config->width, hidden = config->mlp_width;
    layer->layer = vl_inventory_add_layer(inventory, VL_MERGER, NULL,
                                          "abstractor.encoder.layers.%d.crossattention", index);
    layer->layer->row_keys = &abstractor->query_keys;
    vl_linear_declare(&layer->query, inventory,
                      &(vl_linear_design){{".attention.query"}, {width}, width, true});
    vl_linear_declare(&layer->key_value, inventory,
                      &(vl_linear_design){{".attention.key", ".attention.value"},
                                          {width, width},
                                          width,
                                          true,
                                          .row_keys = &abstractor->memory_keys});
    if (config->key_value_bias_rows) {
        layer->last_key = vl_inventory_add_rows(inventory, ".attention.bias_k", 1, width);
        layer->last_value = vl_inventory_add_rows(inventory, ".attention.bias_v", 1, width);
    }
    vl_linear_declare(&layer->out, inventory,
                      &(vl_linear_design){{".output.out_proj"}, {width}, width, true});
    vl_norm_declare(&layer->middle_norm, inventory, ".output.norm2", width, TORCH_NORM);
    vl_linear_declare(
        &layer->gate_up, inventory,
        &(vl_linear_design){{".output.mlp.w1", ".output.mlp.w3"}, {hidden, hidden}, width, true});
    vl_linear_declare(&layer->down, inventory,
                      &(vl_linear_design){{".output.mlp.w2"}, {width}, hidden, true});
    vl_norm_declare(&layer->hidden_norm, inventory, ".output.mlp.ffn_ln", hidden,
                    (vl_norm_design){VL_LAYER_NORM, config->norm_epsilon});
    vl_norm_declare(&layer->query_norm, inventory, ".norm1", width, TORCH_NORM);
    vl_norm_declare(&layer->picture_norm, inventory, ".normk", width, TORCH_NORM);
}

vl_abstractor *vl_abstractor_declare(vl_inventory *inventory, const vl_model_config *config)
{
    const vl_abstractor_config *sizes = &config->abstractor;
    vl_abstractor *abstractor = vl_inventory_allocate(inventory, 1, sizeof *abstractor);
    abstractor->config = config;
    abstractor->start = vl_inventory_add_layer(inventory, VL_MERGER, NULL, "query_tokens");
    abstractor->queries = vl_inventory_add_rows(inventory, "query_tokens", sizes->queries, sizes->width);
    abstractor->layers = vl_inventory_allocate(inventory, (size_t)sizes->layers, sizeof *abstractor->layers);
    for (int i = 0; i < sizes->layers; i++)
        declare_layer(abstractor, inventory, i);
    abstractor->end = vl_inventory_add_layer(inventory, VL_MERGER, NULL, "abstractor");
    abstractor->end->row_keys = &abstractor->query_keys;
    vl_linear_declare(&abstractor->projection, inventory,
                      &(vl_linear_design){{".visual_fc"}, {config->decoder.width}, sizes->width, true});
    abstractor->end_row = vl_inventory_add_rows(inventory, ".vit_eos", 1, config->decoder.width);
    return abstractor;
}

void vl_abstractor_reserve(vl_abstractor *abstractor, vl_staging *stage, int64_t pictures)
{
    const vl_abstractor_config *config = &abstractor->config->abstractor;
    int32_t queries = config->queries, picture = abstractor->config->tower.position_rows;
    int32_t memory = queries + picture, keys = memory + config->key_value_bias_rows;
    abstractor->pictures = pictures;
    abstractor->spans = vl_stage_spans(stage, pictures);
    abstractor->query_keys = vl_stage_take(stage, pictures * queries, sizeof(uint64_t));
    abstractor->memory_keys = vl_stage_take(stage, pictures * memory, sizeof(uint64_t));
    abstractor->learned_queries =
        vl_row_map_reserve(stage, pictures, (vl_row_map){queries, queries, 0, true});
    abstractor->queries_in_memory = vl_row_map_reserve(stage, pictures, (vl_row_map){queries, memory, 0});
    abstractor->picture_in_memory =
        vl_row_map_reserve(stage, pictures, (vl_row_map){picture, memory, queries});
    abstractor->memory_in_keys = vl_row_map_reserve(stage, pictures, (vl_row_map){memory, keys, 0});
    abstractor->last_in_keys = vl_row_map_reserve(stage, pictures, (vl_row_map){1, keys, memory, true});
    abstractor->queries_in_features =
        vl_row_map_reserve(stage, pictures, (vl_row_map){queries, queries + 1, 0});
    abstractor->end_in_features =
        vl_row_map_reserve(stage, pictures, (vl_row_map){1, queries + 1, queries, true});
    for (int i = 0; i < config->layers; i++)
        abstractor->layers[i].dropout_keys = vl_stage_take(stage, pictures, sizeof(uint64_t));
}

void vl_abstractor_arrange(vl_abstractor *abstractor, int32_t picture, uint64_t key)
{
    const vl_row_map *maps[] = {&abstractor->learned_queries,   &abstractor->queries_in_memory,
                                &abstractor->picture_in_memory, &abstractor->memory_in_keys,
                                &abstractor->last_in_keys,      &abstractor->queries_in_features,
                                &abstractor->end_in_features};
    for (size_t i = 0; i < VL_COUNT(maps); i++)
        vl_row_map_fill(maps[i], picture);
    int32_t queries = abstractor->learned_queries.rows, keys = abstractor->memory_in_keys.stride;
    ((vl_attention_span *)abstractor->spans.items.host)[picture] =
        (vl_attention_span){picture * queries, queries, picture * keys, keys};
    vl_fill_row_keys(abstractor->query_keys, picture, queries, key);
    vl_fill_row_keys(abstractor->memory_keys, picture, abstractor->memory_in_keys.rows, key);
    for (int i = 0; i < abstractor->config->abstractor.layers; i++)
        ((uint64_t *)abstractor->layers[i].dropout_keys.host)[picture] = vl_random(~key, (uint64_t)i);
}

static vl_heads split(vl_tensor queries, vl_tensor key_values)
{
    return (vl_heads){queries, vl_columns(key_values, 0, queries.columns),
                      vl_columns(key_values, queries.columns, queries.columns)};
}

static vl_heads heads_forward(vl_runner *run, vl_abstractor *abstractor, abstractor_layer *layer, vl_tensor q,
                              vl_tensor pictures)
{
    vl_life life = vl_kept_until(run, VL_KEEP_INPUT);
    int64_t width = q.columns;
    vl_tensor memory = layer->saved.memory =
        vl_take(run, abstractor->pictures * abstractor->memory_in_keys.rows, width, life);
    vl_tensor key_values =
        vl_take(run, abstractor->pictures * abstractor->memory_in_keys.stride, 2 * width, life);
    vl_tensor projected = layer->last_key ? vl_take(run, memory.rows, 2 * width, VL_SCRATCH) : key_values;
    vl_tensor normed = vl_take(run, pictures.rows, width, VL_SCRATCH);
    vl_heads heads = split(vl_take(run, q.rows, width, life), key_values);

    vl_norm_forward(run, &layer->picture_norm, normed, pictures);
    vl_row_map_forward(run, &abstractor->queries_in_memory, vl_into(memory), q);
    vl_row_map_forward(run, &abstractor->picture_in_memory, vl_onto(memory), normed);
    vl_linear_forward(run, &layer->key_value, projected, memory, VL_NONE);
    if (layer->last_key) {
        vl_row_map_forward(run, &abstractor->memory_in_keys, vl_into(key_values), projected);
        vl_row_map_forward(run, &abstractor->last_in_keys, vl_onto(heads.keys),
                           vl_weights_in(run, layer->last_key));
        vl_row_map_forward(run, &abstractor->last_in_keys, vl_onto(heads.values),
                           vl_weights_in(run, layer->last_value));
    }
    vl_linear_forward(run, &layer->query, heads.queries, q, VL_NONE);
    return heads;
}

/* Adds to dq, and to d_pictures if there is one. */
static void heads_backward(vl_runner *run, vl_abstractor *abstractor, abstractor_layer *layer, vl_tensor dq,
                           vl_tensor d_pictures, vl_tensor d_attended)
{
    vl_tensor memory = layer->saved.memory;
    int64_t width = dq.columns;
    vl_tensor d_key_values = vl_take(run, layer->saved.attention.keys.rows, 2 * width, VL_SCRATCH);
    vl_tensor d_projected = layer->last_key ? vl_take(run, memory.rows, 2 * width, VL_SCRATCH) : d_key_values;
    vl_tensor d_memory = vl_take(run, memory.rows, width, VL_SCRATCH);
    vl_tensor d_normed = vl_take(run, layer->picture_norm.saved.x.rows, width, VL_SCRATCH);
    vl_heads gradients = split(vl_take(run, dq.rows, width, VL_SCRATCH), d_key_values);

    vl_attention_backward(run, &layer->saved.attention, &(vl_block_context){0}, gradients, d_attended);
    vl_linear_backward(run, &layer->query, d_attended, gradients.queries, layer->saved.q);
    vl_op_add(run->k, vl_onto(dq), d_attended, 1);
    if (layer->last_key) {
        vl_row_map_backward(run, &abstractor->memory_in_keys, vl_into(d_projected), d_key_values);
        vl_row_map_backward(run, &abstractor->last_in_keys, vl_gradient_in(run, layer->last_key),
                            gradients.keys);
        vl_row_map_backward(run, &abstractor->last_in_keys, vl_gradient_in(run, layer->last_value),
                            gradients.values);
    }
    vl_linear_backward(run, &layer->key_value, d_memory, d_projected, memory);
    vl_row_map_backward(run, &abstractor->queries_in_memory, vl_onto(dq), d_memory);
    vl_row_map_backward(run, &abstractor->picture_in_memory, vl_into(d_normed), d_memory);
    vl_norm_backward(run, &layer->picture_norm, d_pictures, d_normed, d_pictures);
}

static vl_tensor attend(vl_runner *run, vl_abstractor *abstractor, abstractor_layer *layer, vl_heads heads)
{
    const vl_abstractor_config *config = &abstractor->config->abstractor;
    vl_life life = vl_kept_until(run, VL_KEEP_INPUT);
    vl_tensor attended = vl_take(run, heads.queries.rows, config->width, life);
    vl_attention *attention = &layer->saved.attention;
    *attention = vl_describe_attention(heads, attended, config->width / config->heads, abstractor->spans);
    attention->log_sums = vl_take_as(run, VL_F32, config->heads, attended.rows, life).data;
    attention->dropout = run->training ? (float)config->attention_dropout : 0;
    attention->dropout_keys = layer->dropout_keys.device;
    vl_op_attention(run->k, attention);
    return attended;
}

static vl_tensor layer_forward(vl_runner *run, vl_abstractor *abstractor, abstractor_layer *layer,
                               vl_tensor x, vl_tensor pictures)
{
    vl_visit visit = vl_enter(run, layer->layer, VL_FORWARD);
    vl_life life = vl_kept_until(run, VL_KEEP_INPUT);
    int64_t rows = x.rows, width = x.columns, hidden_width = layer->down.inputs;
    vl_tensor y = run->keeping == VL_KEEP_NOTHING ? x : vl_take(run, rows, width, VL_KEPT);
    vl_tensor q = layer->saved.q = vl_take(run, rows, width, life);
    vl_tensor middle = vl_take(run, rows, width, life);
    vl_tensor normed = layer->saved.normed = vl_take(run, rows, width, life);
    vl_tensor inner = layer->saved.inner = vl_take(run, rows, 2 * hidden_width, life);
    vl_tensor hidden = vl_take(run, rows, hidden_width, life);
    vl_tensor normed_hidden = layer->saved.normed_hidden = vl_take(run, rows, hidden_width, life);

    vl_norm_forward(run, &layer->query_norm, q, x);
    vl_tensor attended = attend(run, abstractor, layer, heads_forward(run, abstractor, layer, q, pictures));
    vl_linear_forward(run, &layer->out, middle, attended, q);
    vl_norm_forward(run, &layer->middle_norm, normed, middle);
    vl_linear_activate(run, &layer->gate_up, inner, normed, VL_SWIGLU, hidden);
    vl_norm_forward(run, &layer->hidden_norm, normed_hidden, hidden);
    vl_linear_forward(run, &layer->down, y, normed_hidden, middle);
    vl_leave(run, visit);
    return y;
}

/* Turns `gradient` from y's into x's. */
static void layer_backward(vl_runner *run, vl_abstractor *abstractor, abstractor_layer *layer,
                           vl_tensor gradient, vl_tensor d_pictures)
{
    if (!vl_has_backward(run, layer->layer))
        return;
    vl_visit visit = vl_enter(run, layer->layer, VL_BACKWARD);
    vl_tensor d_hidden = vl_take(run, gradient.rows, layer->down.inputs, VL_SCRATCH);
    vl_tensor d_branch = vl_take(run, gradient.rows, gradient.columns, VL_SCRATCH);

    vl_linear_backward(run, &layer->down, d_hidden, gradient, layer->saved.normed_hidden);
    vl_norm_backward(run, &layer->hidden_norm, d_hidden, d_hidden, VL_NONE);
    vl_op_swiglu_backward(run->k, layer->saved.inner, d_hidden, VL_NONE);
    vl_linear_backward(run, &layer->gate_up, d_branch, layer->saved.inner, layer->saved.normed);
    vl_norm_backward(run, &layer->middle_norm, gradient, d_branch, gradient);
    vl_linear_backward(run, &layer->out, d_branch, gradient, layer->saved.attention.out);
    heads_backward(run, abstractor, layer, gradient, d_pictures, d_branch);
    vl_norm_backward(run, &layer->query_norm, gradient, gradient, VL_NONE);
    vl_leave(run, visit);
}

void vl_abstractor_forward(vl_runner *run, vl_abstractor *abstractor, vl_tensor features, vl_tensor pictures)
{
    const vl_abstractor_config *config = &abstractor->config->abstractor;
    vl_tensor x = vl_take(run, abstractor->pictures * config->queries, config->width, VL_KEPT);
    vl_visit visit = vl_enter(run, abstractor->start, VL_FORWARD);
    vl_row_map_forward(run, &abstractor->learned_queries, vl_into(x),
                       vl_weights_in(run, abstractor->queries));
    vl_leave(run, visit);

    for (int i = 0; i < config->layers; i++)
        x = layer_forward(run, abstractor, &abstractor->layers[i], x, pictures);
    abstractor->saved_x = x;

    visit = vl_enter(run, abstractor->end, VL_FORWARD);
    vl_tensor projected = vl_take(run, x.rows, features.columns, VL_SCRATCH);
    vl_linear_forward(run, &abstractor->projection, projected, x, VL_NONE);
    vl_row_map_forward(run, &abstractor->queries_in_features, vl_into(features), projected);
    vl_row_map_forward(run, &abstractor->end_in_features, vl_onto(features),
                       vl_weights_in(run, abstractor->end_row));
    vl_leave(run, visit);
}

void vl_abstractor_backward(vl_runner *run, vl_abstractor *abstractor, vl_tensor d_pictures,
                            vl_tensor d_features)
{
    if (!vl_has_backward(run, abstractor->end))
        return;
    vl_tensor x = abstractor->saved_x;
    vl_tensor dx = vl_take(run, x.rows, x.columns, VL_SCRATCH);
    vl_visit visit = vl_enter(run, abstractor->end, VL_BACKWARD);
    vl_tensor d_projected = vl_take(run, x.rows, d_features.columns, VL_SCRATCH);
    vl_row_map_backward(run, &abstractor->end_in_features, vl_gradient_in(run, abstractor->end_row),
                        d_features);
    vl_row_map_backward(run, &abstractor->queries_in_features, vl_into(d_projected), d_features);
    vl_linear_backward(run, &abstractor->projection, dx, d_projected, x);
    vl_leave(run, visit);

    if (d_pictures.data)
        vl_op_zero(run->k, d_pictures);
    for (int i = abstractor->config->abstractor.layers - 1; i >= 0; i--)
        layer_backward(run, abstractor, &abstractor->layers[i], dx, d_pictures);

    if (abstractor->start->trained) {
        visit = vl_enter(run, abstractor->start, VL_BACKWARD);
        vl_row_map_backward(run, &abstractor->learned_queries, vl_gradient_in(run, abstractor->queries), dx);
        vl_leave(run, visit);
    }
}

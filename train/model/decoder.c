#include "train/model/decoder.h"

#include "kernels/operations/gather.h"
#include "train/model/feed_forward/experts.h"
#include "train/model/feed_forward/mlp.h"
#include "train/model/mixers/attention.h"
#include "train/model/mixers/delta_net.h"

#include <stdlib.h>

static vl_norm_design norm_of(const vl_decoder_config *config)
{
    return (vl_norm_design){VL_RMS_NORM, config->norm_epsilon, config->norm_offset};
}

static vl_mixer *declare_attention(vl_inventory *inventory, const vl_decoder_config *config)
{
    vl_attention_design design = {
        .norm_name = ".input_layernorm",
        .qkv_names = {".self_attn.q_proj", ".self_attn.k_proj", ".self_attn.v_proj"},
        .head_norm_names = {config->query_key_norm ? ".self_attn.q_norm" : NULL, ".self_attn.k_norm"},
        .out_name = ".self_attn.o_proj",
        .width = config->width,
        .heads = config->heads,
        .key_heads = config->key_value_heads,
        .head_size = config->head_size,
        .norm = norm_of(config),
        .bias = config->qkv_bias,
        .out_bias = config->output_bias,
        .gated = config->gated_attention,
    };
    return vl_attention_declare(inventory, &design);
}

static vl_feed_forward *declare_mlp(vl_inventory *inventory, const vl_decoder_config *config)
{
    vl_mlp_design design = {
        .norm_name = ".post_attention_layernorm",
        .up_names = {".mlp.gate_proj", ".mlp.up_proj"},
        .down_name = ".mlp.down_proj",
        .inputs = config->width,
        .width = config->mlp_width,
        .norm = norm_of(config),
        .activation = VL_SWIGLU,
    };
    return &vl_mlp_declare(inventory, &design)->base;
}

void vl_decoder_declare(vl_decoder *decoder, vl_inventory *inventory, const vl_decoder_config *config,
                        const char *prefix, const vl_batch *batch)
{
    decoder->config = config;
    decoder->embedding = vl_inventory_add_layer(inventory, VL_DECODER, NULL, "%s.embed_tokens", prefix);
    vl_embedding_declare(&decoder->tokens, inventory, decoder->embedding->name, config->vocabulary,
                         config->width);
    decoder->tokens.weight->only_looked_up = !config->tied_head;

    char *layers = vl_format("%s.layers", prefix);
    decoder->blocks = vl_inventory_allocate(inventory, (size_t)config->layers, sizeof *decoder->blocks);
    for (int i = 0; i < config->layers; i++) {
        vl_block *block = &decoder->blocks[i];
        vl_block_declare(block, inventory, VL_DECODER, layers, i, config->layers, &batch->tokens.keys);
        block->mixer =
            config->mixers[i] == VL_DELTA_NET
                ? vl_delta_net_declare(inventory, config->width, config->delta_net, norm_of(config))
                : declare_attention(inventory, config);
        block->feed_forward = config->feed_forwards[i] == VL_EXPERTS
                                  ? vl_experts_declare(inventory, config->width, config->experts,
                                                       norm_of(config), &decoder->balance)
                                  : declare_mlp(inventory, config);
        decoder->balance.layers += config->feed_forwards[i] == VL_EXPERTS;
    }
    free(layers);

    decoder->end.layer = vl_inventory_add_layer(inventory, VL_DECODER, NULL, "%s.norm", prefix);
    vl_norm_declare(&decoder->end.norm, inventory, decoder->end.layer->name, config->width, norm_of(config));
}

void vl_decoder_reserve(vl_decoder *decoder, vl_staging *stage)
{
    vl_rotary_reserve(&decoder->rotary, stage, vl_rotary_width(decoder->config));
    decoder->balance.tallies = VL_NONE;
}

/* Time, row and column take the frequencies in sections, or in turns while their sections last. */
static int axis_of(const vl_decoder_config *config, int pair)
{
    const int32_t *sections = config->rotary_sections;
    if (config->rotary_interleaved)
        return pair < 3 * sections[pair % 3] ? pair % 3 : 0;
    return (pair >= sections[0]) + (pair >= sections[0] + sections[1]);
}

void vl_decoder_arrange(vl_decoder *decoder)
{
    vl_rotary *rotary = &decoder->rotary;
    for (int pair = 0; pair < rotary->pairs; pair++)
        vl_rotary_set(rotary, pair, axis_of(decoder->config, pair), decoder->config->rotary_base, pair,
                      rotary->pairs);
    vl_rotary_scale(rotary, &decoder->config->rotary_scaling);
}

void vl_decoder_take_cache(vl_runner *run, const vl_decoder *decoder, const vl_cache_plan *plan)
{
    for (int i = 0; i < decoder->config->layers; i++) {
        vl_mixer *mixer = decoder->blocks[i].mixer;
        mixer->pages = vl_take(run, plan->pages * VL_PAGE_TOKENS, mixer->token_state, VL_KEPT);
        mixer->states = vl_take_as(run, VL_F32, plan->slots, mixer->sequence_state, VL_KEPT);
    }
}

void vl_decoder_copy_state(const vl_kernels *k, const vl_decoder *decoder, int32_t to, int32_t from)
{
    for (int i = 0; to != from && i < decoder->config->layers; i++) {
        vl_tensor states = decoder->blocks[i].mixer->states, source = vl_rows(states, from, 1);
        k->copy(k, VL_COMPUTE_STREAM, vl_rows(states, to, 1).data, source.data, (int64_t)vl_bytes_of(source));
    }
}

void vl_decoder_clear_state(const vl_kernels *k, const vl_decoder *decoder, int32_t slot)
{
    for (int i = 0; i < decoder->config->layers; i++)
        if (decoder->blocks[i].mixer->sequence_state > 0)
            vl_op_zero(k, vl_rows(decoder->blocks[i].mixer->states, slot, 1));
}

void vl_decoder_start_balance(vl_runner *run, vl_decoder *decoder, const vl_batch *batch)
{
    vl_tensor tallies =
        vl_take_as(run, VL_F32, batch->spans.count, 2 * (int64_t)decoder->config->experts.count, VL_KEPT);
    vl_op_zero(run->k, tallies);
    decoder->balance = (vl_balance){batch->spans.count, decoder->balance.layers, batch->spans.items.device,
                                    tallies, batch->span_weights.device};
}

void vl_decoder_balance_losses(const vl_runner *run, const vl_decoder *decoder, float *losses)
{
    if (decoder->balance.tallies.data)
        vl_op_balance_loss(run->k, &decoder->balance, losses);
}

static vl_lookup token_lookup(vl_staged ids)
{
    return (vl_lookup){1, ids.device, NULL};
}

static void add_features(const vl_runner *run, const vl_features *features, int set, vl_tensor x,
                         const vl_batch_rows *rows)
{
    if (set < features->count && features->sets[set].rows > 0)
        vl_op_gather_rows(run->k, vl_onto(x), features->sets[set], rows->features.device, NULL);
}

/* Only the outputs pass through the second part of the last block, unless a balance loss needs every row's
 * choices. In decoding, all rows are outputs. */
vl_tensor vl_decoder_forward(vl_runner *run, vl_decoder *decoder, const vl_batch *batch,
                             const vl_features *features, const vl_cache_access *cache)
{
    int layers = decoder->config->layers;
    decoder->outputs =
        (vl_row_selection){batch->size.outputs, batch->output_tokens.device, batch->token_outputs.device,
                           batch->outputs.keys.device, batch->prefixes.count > 0};
    vl_block_context context = {batch->spans, batch->prefixes, batch->sequences, .causal = true,
                                .cache = cache};
    context.angles = vl_rotary_angles(run, &decoder->rotary, batch->positions, 3, batch->size.tokens);

    vl_tensor x = vl_take(run, batch->size.tokens, decoder->config->width, VL_KEPT);
    vl_visit visit = vl_enter(run, decoder->embedding, VL_FORWARD);
    vl_embedding_forward(run, &decoder->tokens, vl_into(x), token_lookup(batch->ids));
    vl_leave(run, visit);

    for (int i = 0; i < layers; i++) {
        add_features(run, features, i, x, &batch->tokens);
        context.selection = i == layers - 1 && !(cache && cache->sequences) && !decoder->balance.tallies.data
                                ? &decoder->outputs
                                : NULL;
        x = vl_block_forward(run, &decoder->blocks[i], &context, x);
    }
    if (decoder->balance.tallies.data) {
        vl_tensor all = x;
        x = vl_take(run, decoder->outputs.count, x.columns, VL_KEPT);
        vl_op_gather_rows(run->k, vl_into(x), all, decoder->outputs.rows, NULL);
    }
    add_features(run, features, layers, x, &batch->outputs);
    return vl_final_norm_forward(run, &decoder->end, x);
}

void vl_decoder_backward(vl_runner *run, vl_decoder *decoder, const vl_batch *batch,
                         const vl_features *gradients, vl_tensor d_outputs)
{
    int layers = decoder->config->layers;
    if (!vl_has_backward(run, decoder->end.layer))
        return;
    vl_final_norm_backward(run, &decoder->end, d_outputs);

    vl_mark mark = vl_mark_arena(run);
    vl_tensor dx = vl_block_take_gradient(run, &decoder->blocks[layers - 1], batch->size.tokens);
    int sets = decoder->embedding->trained_below ? gradients->count : 0;
    if (layers < sets)
        vl_op_scatter_rows(run->k, vl_into(gradients->sets[layers]), d_outputs,
                           batch->outputs.features.device, NULL);
    vl_tensor dy = d_outputs;
    if (decoder->balance.tallies.data) {
        dy = vl_piecemeal(dx);
        vl_op_gather_rows(run->k, vl_into(dy), d_outputs, decoder->outputs.places, NULL);
    }
    for (int i = layers - 1; i >= 0; i--) {
        vl_block_backward(run, &decoder->blocks[i], dx, i == layers - 1 ? dy : dx);
        if (i < sets)
            vl_op_gather_rows(run->k, vl_into(gradients->sets[i]), dx, batch->feature_tokens.device, NULL);
    }
    if (decoder->embedding->trained) {
        vl_visit visit = vl_enter(run, decoder->embedding, VL_BACKWARD);
        vl_embedding_backward(run, &decoder->tokens, dx, token_lookup(batch->learning_ids));
        vl_leave(run, visit);
    }
    vl_drop_scratch(run, mark);
}

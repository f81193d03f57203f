#include "shared/model/identity.h"

#include "shared/model/family.h"
#include "shared/model/folder.h"
#include "shared/model/sections.h"

#include <inttypes.h>
#include <stdlib.h>

void vl_model_describe(const vl_model_config *config, const vl_tokenizer *tokenizer,
                       vl_fingerprint *fingerprint)
{
    const vl_tower_config *tower = &config->tower;
    vl_fingerprint_set(fingerprint, "the model family", "%s", config->family->name);
    vl_fingerprint_set(fingerprint, "tokenizer", "%016" PRIx64, vl_tokenizer_hash(tokenizer));
    vl_fingerprint_set(fingerprint, "the patch", "%d pixels, %d frames, merged by %d", tower->patch_size,
                       tower->temporal_patch_size, tower->merge_size);
    if (tower->tokens_per_second > 0)
        vl_fingerprint_set(fingerprint, "tokens_per_second", "%g", tower->tokens_per_second);
}

static void set_number(vl_fingerprint *out, const char *name, double value)
{
    vl_fingerprint_set(out, name, "%.15g", value);
}

static void set_flag(vl_fingerprint *out, const char *name, bool value)
{
    vl_fingerprint_set(out, name, "%s", value ? "true" : "false");
}

static void set_list(vl_fingerprint *out, const char *name, const int32_t *items, int32_t count)
{
    vl_buffer text = {0};
    for (int32_t i = 0; i < count; i++)
        vl_buffer_printf(&text, "%s%d", i ? ", " : "", items[i]);
    vl_fingerprint_set(out, name, "[%s]", count ? text.data : "");
    vl_buffer_free(&text);
}

static void set_colour(vl_fingerprint *out, const char *name, const float colour[3])
{
    vl_fingerprint_set(out, name, "[%.7g, %.7g, %.7g]", colour[0], colour[1], colour[2]);
}

static void describe_decoder(const vl_decoder_config *decoder, vl_fingerprint *out)
{
    set_number(out, "num_hidden_layers", decoder->layers);
    set_number(out, "hidden_size", decoder->width);
    set_number(out, "intermediate_size", decoder->mlp_width);
    set_number(out, "num_attention_heads", decoder->heads);
    set_number(out, "num_key_value_heads", decoder->key_value_heads);
    set_number(out, "head_dim", decoder->head_size);
    set_flag(out, "attention_bias", decoder->output_bias);
    set_flag(out, "tie_word_embeddings", decoder->tied_head);
    set_number(out, "rms_norm_eps", decoder->norm_epsilon);
    set_number(out, "rope_theta", decoder->rotary_base);
    set_number(out, "partial_rotary_factor", (double)vl_rotary_width(decoder) / decoder->head_size);
    set_list(out, "mrope_section", decoder->rotary_sections, 3);
    const vl_rotary_scaling *scaling = &decoder->rotary_scaling;
    vl_fingerprint_set(out, "rope_scaling", "by %.15g, between %.15g and %.15g waves in %.15g positions",
                       scaling->factor ? scaling->factor : 1, scaling->low, scaling->high, scaling->context);
}

/* The layers that are of the second kind, counted from 0. */
static void set_layers(vl_fingerprint *out, const char *name, const uint8_t *kinds, int32_t layers)
{
    int32_t chosen[VL_MAX_LAYERS], count = 0;
    for (int32_t i = 0; i < layers; i++)
        if (kinds[i])
            chosen[count++] = i;
    set_list(out, name, chosen, count);
}

static void describe_layers(const vl_decoder_config *decoder, vl_fingerprint *out)
{
    set_layers(out, "the list of linear_attention layers", decoder->mixers, decoder->layers);
    set_number(out, "linear_num_key_heads", decoder->delta_net.key_heads);
    set_number(out, "linear_num_value_heads", decoder->delta_net.value_heads);
    set_number(out, "linear_key_head_dim", decoder->delta_net.key_size);
    set_number(out, "linear_value_head_dim", decoder->delta_net.value_size);
    set_number(out, "linear_conv_kernel_dim", decoder->delta_net.taps);
    set_layers(out, "the list of layers with experts", decoder->feed_forwards, decoder->layers);
    set_number(out, "num_experts", decoder->experts.count);
    set_number(out, "num_experts_per_tok", decoder->experts.chosen);
    set_number(out, "moe_intermediate_size", decoder->experts.width);
    set_number(out, "shared_expert_intermediate_size", decoder->experts.shared_width);
}

static void describe_tower(const vl_tower_config *tower, vl_fingerprint *out)
{
    set_number(out, "the tower's depth", tower->layers);
    set_number(out, "the tower's width", tower->width);
    set_number(out, "the tower's intermediate_size", tower->mlp_width);
    set_number(out, "the tower's number of heads", tower->heads);
    vl_fingerprint_set(out, "the tower's hidden_act", "%s", vl_activation_name(tower->activation));
    set_number(out, "the tower's layer_norm_eps", tower->norm_epsilon);
    set_number(out, "the tower's rope_theta", tower->rotary_base);
    set_number(out, "the tower's image_size", tower->image_size);
    set_number(out, "window_size", tower->window_size);
    set_list(out, "fullatt_block_indexes", tower->full_attention.items, tower->full_attention.count);
    set_number(out, "num_position_embeddings", tower->position_rows);
    set_list(out, "deepstack_visual_indexes", tower->deepstack.items, tower->deepstack.count);
}

static void describe_abstractor(const vl_abstractor_config *abstractor, vl_fingerprint *out)
{
    set_number(out, "the abstractor's depth", abstractor->layers);
    set_number(out, "the abstractor's intermediate_size", abstractor->mlp_width);
    set_number(out, "the abstractor's number of heads", abstractor->heads);
    set_number(out, "the abstractor's layer_norm_eps", abstractor->norm_epsilon);
    set_number(out, "num_query_tokens", abstractor->queries);
    set_number(out, "attention_probs_dropout_prob", abstractor->attention_dropout);
    set_flag(out, "add_bias_kv", abstractor->key_value_bias_rows);
}

/* Flags may take the place of limits and tiling, so the data's fingerprint has those that are in force. */
static void describe_processor(const vl_processor_config *processor, vl_fingerprint *out)
{
    set_colour(out, "image_mean", processor->mean);
    set_colour(out, "image_std", processor->deviation);
    set_flag(out, "do_resize", !processor->images_unresized_by);
    set_flag(out, "do_resize for video", !processor->video_unresized_by);
    set_number(out, "max_video_tokens", processor->frame_max_tokens);
}

void vl_model_describe_computation(const vl_model_config *config, vl_fingerprint *fingerprint)
{
    describe_decoder(&config->decoder, fingerprint);
    describe_layers(&config->decoder, fingerprint);
    describe_tower(&config->tower, fingerprint);
    describe_abstractor(&config->abstractor, fingerprint);
    describe_processor(&config->processor, fingerprint);
    set_number(fingerprint, "mlp_head_hidden_dim", config->score_head.hidden_width);
    set_number(fingerprint, "the score head's dropout", config->score_head.dropout);
    const vl_token_ids *tokens = &config->tokens;
    set_number(fingerprint, "image_token_id", tokens->image);
    set_number(fingerprint, "video_token_id", tokens->video);
    set_number(fingerprint, "bos_token_id", tokens->begin);
    set_number(fingerprint, "pad_token_id", tokens->padding_row);
    set_list(fingerprint, "eos_token_id", tokens->ends, tokens->end_count);
}

static vl_status describe_folder(const char *folder, const vl_strings *added_tokens,
                                 vl_fingerprint *fingerprint, vl_error *err)
{
    vl_model_config config;
    vl_tokenizer *tokenizer;
    VL_TRY(vl_model_config_read(folder, &config, err));
    VL_TRY(vl_tokenizer_open(folder, &tokenizer, err));
    for (size_t i = 0; i < added_tokens->count; i++)
        if (added_tokens->items[i][0])
            vl_tokenizer_add(tokenizer, added_tokens->items[i]);
    vl_model_describe(&config, tokenizer, fingerprint);
    vl_tokenizer_close(tokenizer);
    return VL_OK;
}

vl_status vl_model_check_summary(const vl_model_options *options, const vl_summary *summary, vl_error *err)
{
    if (!options->model_name_or_path)
        return VL_OK;
    char *folder;
    VL_TRY(vl_model_folder(options, VL_WITHOUT_WEIGHTS, &folder, err));
    vl_fingerprint own = {0}, prepared = {0};
    vl_status status = describe_folder(folder, &summary->added_tokens, &own, err);
    for (size_t i = 0; i < own.count; i++) {
        const char *value = vl_fingerprint_get(&summary->fingerprint, own.items[i].name);
        if (value)
            vl_fingerprint_set(&prepared, own.items[i].name, "%s", value);
    }
    if (status == VL_OK)
        status =
            vl_fingerprint_compare(&prepared, "in the prepared data", &own, "for --model_name_or_path", err);
    vl_fingerprint_free(&prepared);
    vl_fingerprint_free(&own);
    free(folder);
    return status;
}

/* mPLUG-Owl: CLIP, an abstractor that sums a picture up in a few tokens, and LLaMA. */
#include "shared/model/presets/presets.h"
#include "shared/model/processor.h"
#include "shared/model/sections.h"

static void read_abstractor(vl_fields root, vl_model_config *config)
{
    vl_fields fields = {vl_field(root, "visual_abstractor_config"), "visual_abstractor_config.", root.err};
    vl_abstractor_config *abstractor = &config->abstractor;
    abstractor->layers = vl_field_size(fields, "num_hidden_layers", 6, VL_MAX_LAYERS);
    abstractor->width = vl_field_size(fields, "hidden_size", 1024, VL_MAX_WIDTH);
    abstractor->mlp_width = vl_field_size(fields, "intermediate_size", 2816, VL_MAX_WIDTH);
    abstractor->heads = vl_field_size(fields, "num_attention_heads", 16, VL_MAX_HEADS);
    abstractor->queries = vl_field_size(root, "num_query_tokens", 64, 4096);
    abstractor->norm_epsilon = vl_field_number(fields, "layer_norm_eps", 1e-6);
    abstractor->attention_dropout = vl_field_number(fields, "attention_probs_dropout_prob", 0.1);
    abstractor->key_value_bias_rows = vl_field_flag(fields, "add_bias_kv", false);
    vl_head_size_of(fields, "num_attention_heads", abstractor->width, abstractor->heads);
    if (abstractor->attention_dropout >= 1)
        vl_field_fault(fields, "attention_probs_dropout_prob", "must be below 1");
    if (abstractor->width != config->tower.width)
        vl_field_fault(fields, "hidden_size", "must equal the tower's, %d", config->tower.width);
}

static void read_config(vl_fields root, vl_fields text, vl_model_config *config)
{
    config->decoder = (vl_decoder_config){.max_positions = 2048, .norm_epsilon = 1e-6, .rotary_base = 1e4};
    vl_read_decoder(root, text, &config->decoder);

    vl_fields vision = vl_vision_section(root);
    vl_tower_config *tower = &config->tower;
    *tower = (vl_tower_config){24, 1024, 4096, .patch_size = 14, .activation = VL_ACT_QUICK_GELU};
    vl_read_encoder(vision, tower);
    int32_t side = tower->image_size / tower->patch_size;
    tower->position_rows = side * side + 1;
    if (side * tower->patch_size != tower->image_size)
        vl_field_fault(vision, "image_size", "is not a multiple of patch_size");

    read_abstractor(root, config);
    tower->output_width = config->decoder.width;
    tower->frame_tokens = config->abstractor.queries + 1;
    config->tokens.begin = vl_read_token(text, "bos_token_id", 1, config);
}

static void read_image_settings(const vl_processor_file *self, const vl_model_config *config)
{
    (void)config;
    vl_read_image_colours(self, &vl_clip_colours);
    vl_require_filter(self->fields, &vl_bicubic_required);
}

static vl_status read_processor(const vl_model_documents *documents, vl_model_config *config, vl_error *err)
{
    vl_set_fixed_limits(config);
    return vl_read_processor_file(documents, false, read_image_settings, config, err);
}

// clang-format off
static const vl_preset presets[] = {
    {"mplug-owl-tiny",  { 2,  128,   384,  2},  2, VL_TINY_VOCABULARY, false, { 2,  128,  512,  2}},
    {"mplug-owl-7b",    {32, 4096, 11008, 32}, 32, 32000,              false, {24, 1024, 4096, 16}},
    {0},
};
// clang-format on

static vl_status describe_preset(const vl_family *family, const vl_preset *preset,
                                 vl_model_documents *documents, vl_error *err)
{
    (void)err;
    bool tiny = vl_preset_is_tiny(preset);
    vl_stack_sizes abstractor = {VL_MIN(6, preset->tower.layers), preset->tower.width,
                                 preset->tower.width * 11 / 4, preset->tower.heads};
    json_t *text =
        vl_with_entries(vl_decoder_entries(preset, 2048, 1, 2), json_pack("{s:s}", "model_type", "llama"));
    json_t *tower = vl_with_entries(vl_stack_entries(&preset->tower),
                                    json_pack("{s:i, s:i}", "image_size", tiny ? 56 : 224, "patch_size", 14));
    documents->files[VL_CONFIG_FILE] = vl_with_entries(
        vl_root_entries(preset, family->model_type, "MplugOwl"),
        json_pack("{s:i, s:o, s:o, s:o}", "num_query_tokens", tiny ? 8 : 64, "text_config", text,
                  "vision_config", tower, "visual_abstractor_config",
                  vl_with_entries(vl_stack_entries(&abstractor),
                                  json_pack("{s:i}", "encoder_hidden_size", abstractor.width))));
    return VL_OK;
}

static vl_status write_tokenizer(const vl_model_config *config, const char *folder, vl_error *err)
{
    return vl_letters_sentencepiece_write(config->decoder.vocabulary, folder, err);
}

const vl_family vl_mplug_owl_family = {
    .name = "mplug-owl",
    .model_type = "mplug-owl",
    .read = read_config,
    .read_processor = read_processor,
    .tower = "mplug-owl",
    .pixel_rule = "mplug-owl",
    .media_form = "mplug-owl",
    .template = "mplug-owl",
    .pixel_layout = VL_PIXELS_AS_FRAMES,
    .decoder_prefix = "language_model.model",
    .head_name = "language_model.lm_head",
    .presets = presets,
    .describe_preset = describe_preset,
    .write_preset_tokenizer = write_tokenizer,
};

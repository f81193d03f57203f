/* Qwen3-VL: a tower with a position table, some of whose layers feed the first layers of Qwen3 (DeepStack).
 */
#include "shared/families/qwen.h"

#include <math.h>

static const vl_decoder_config default_decoder = {.key_value_heads = 32,
                                                  .head_size = 128,
                                                  .max_positions = 128000,
                                                  .query_key_norm = true,
                                                  .norm_epsilon = 1e-6,
                                                  .rotary_base = 5e5,
                                                  .rotary_sections = {24, 20, 20},
                                                  .rotary_interleaved = true};

void vl_qwen3_read_tower(vl_fields root, vl_tower_config *tower)
{
    vl_fields vision = vl_vision_section(root);
    *tower = (vl_tower_config){.layers = 27, .width = 1152, .patch_size = 16, .activation = VL_ACT_GELU_TANH};
    vl_qwen_read_tower(vision, "hidden_size", tower);
    tower->mlp_width = vl_field_size(vision, "intermediate_size", 4304, VL_MAX_WIDTH);
    tower->output_width = vl_field_size(vision, "out_hidden_size", 3584, VL_MAX_WIDTH);
    tower->position_rows = vl_field_size(vision, "num_position_embeddings", 2304, VL_MAX_ROWS);
    int32_t side = (int32_t)sqrt(tower->position_rows);
    if (side * side != tower->position_rows)
        vl_field_fault(vision, "num_position_embeddings", "must be a square");
}

static void read_deepstack(vl_fields root, vl_model_config *config)
{
    vl_fields vision = vl_vision_section(root);
    vl_tower_config *tower = &config->tower;
    tower->deepstack = vl_field_list(vision, "deepstack_visual_indexes", (vl_layer_list){3, {8, 16, 24}});
    for (int32_t i = 0; i < tower->deepstack.count; i++)
        if (tower->deepstack.items[i] >= tower->layers || i >= config->decoder.layers ||
            (i > 0 && tower->deepstack.items[i] <= tower->deepstack.items[i - 1]))
            vl_field_fault(vision, "deepstack_visual_indexes",
                           "must be rising layers of the tower, and no more than the decoder has");
}

static void read_config(vl_fields root, vl_fields text, vl_model_config *config)
{
    config->decoder = default_decoder;
    vl_read_decoder(root, text, &config->decoder);
    vl_qwen3_read_tower(root, &config->tower);
    read_deepstack(root, config);
    vl_qwen_read_tokens(root, VL_QWEN_FIRST_ADDED, config);
}

// clang-format off
static const vl_preset presets[] = {
    {"qwen3-vl-tiny",   { 2,  128,   384,  2},  1, VL_TINY_VOCABULARY, true,  { 2,  128,  512,  2}},
    {"qwen3-vl-2b",     {28, 2048,  6144, 16},  8, 151936,             true,  {24, 1024, 4096, 16}},
    {"qwen3-vl-4b",     {36, 2560,  9728, 32},  8, 151936,             true,  {24, 1024, 4096, 16}},
    {"qwen3-vl-8b",     {36, 4096, 12288, 32},  8, 151936,             false, {27, 1152, 4304, 16}},
    {"qwen3-vl-32b",    {64, 5120, 25600, 64},  8, 151936,             false, {27, 1152, 4304, 16}},
    {0},
};
// clang-format on

static json_t *deepstack_layers(const vl_preset *preset)
{
    int layers = preset->tower.layers;
    if (preset->decoder.layers >= 3 && (layers == 24 || layers == 27))
        return layers == 24 ? json_pack("[iii]", 5, 11, 17) : json_pack("[iii]", 8, 16, 24);
    json_t *list = json_array();
    for (int layer = 0; layer < VL_MIN(3, VL_MIN(layers, preset->decoder.layers) - 1); layer++)
        json_array_append_new(list, json_integer(layer));
    return list;
}

json_t *vl_qwen3_tower_entries(const vl_preset *preset)
{
    return vl_with_entries(
        vl_qwen_tower_entries(preset, 16, NULL),
        json_pack("{s:i}", "num_position_embeddings", vl_preset_is_tiny(preset) ? 64 : 2304));
}

/* Takes `more`, further entries for text_config, which may be NULL. */
static vl_status describe(const vl_family *family, const vl_preset *preset, const char *architecture,
                          json_t *more, vl_model_documents *documents, vl_error *err)
{
    int head_size = vl_preset_is_tiny(preset) ? 64 : 128, unit = head_size / 32;
    json_t *text =
        vl_with_entries(vl_qwen_decoder_entries(preset, 262144),
                        json_pack("{s:i, s:f, s:{s:s, s:b, s:[iii]}}", "head_dim", head_size, "rope_theta",
                                  5e6, "rope_scaling", "rope_type", "default", "mrope_interleaved", true,
                                  "mrope_section", 6 * unit, 5 * unit, 5 * unit));
    json_t *tower = vl_with_entries(vl_qwen3_tower_entries(preset),
                                    json_pack("{s:o}", "deepstack_visual_indexes", deepstack_layers(preset)));
    documents->files[VL_CONFIG_FILE] = vl_with_entries(
        vl_qwen_root_entries(preset, family->model_type, architecture),
        json_pack("{s:o, s:o}", "text_config", vl_with_entries(text, more), "vision_config", tower));
    return vl_qwen_add_preset_files(preset, documents, err);
}

static vl_status describe_preset(const vl_family *family, const vl_preset *preset,
                                 vl_model_documents *documents, vl_error *err)
{
    return describe(family, preset, "Qwen3VL", NULL, documents, err);
}

const vl_qwen_processor vl_qwen3_processor = {
    "Qwen3VLProcessor", "Qwen3VLVideoProcessor", &vl_half_colours,
    {65536, 16777216},  {4096, 25165824},        .budgets_clips = true,
};

const vl_family vl_qwen3_vl_family = {
    VL_QWEN3_FAMILY,          .name = "qwen3-vl",
    .model_type = "qwen3_vl", .read = read_config,
    .template = "qwen3-vl",   .chat_template = VL_QWEN_JINJA(""),
    .presets = presets,       .describe_preset = describe_preset,
};

/* Qwen3-VL with a mixture of experts in place of its MLPs. */

static const vl_decoder_config default_moe_decoder = {24,
                                                      2048,
                                                      5632,
                                                      16,
                                                      16,
                                                      .vocabulary = 151936,
                                                      .max_positions = 128000,
                                                      .query_key_norm = true,
                                                      .norm_epsilon = 1e-6,
                                                      .rotary_base = 5e5,
                                                      .rotary_sections = {24, 20, 20},
                                                      .rotary_interleaved = true,
                                                      .experts = {60, 4, 1408}};

static void read_moe_config(vl_fields root, vl_fields text, vl_model_config *config)
{
    vl_decoder_config *decoder = &config->decoder;
    *decoder = default_moe_decoder;
    vl_read_decoder(root, text, decoder);
    vl_read_experts(text, &decoder->experts);
    vl_layer_list dense = vl_field_list(text, "mlp_only_layers", (vl_layer_list){0});
    int32_t step = vl_field_size(text, "decoder_sparse_step", 1, INT32_MAX);
    for (int32_t i = 0; i < decoder->layers; i++)
        decoder->feed_forwards[i] = (i + 1) % step || vl_layer_listed(&dense, i) ? VL_DENSE_MLP : VL_EXPERTS;
    vl_qwen3_read_tower(root, &config->tower);
    read_deepstack(root, config);
    vl_qwen_read_tokens(root, VL_QWEN_FIRST_ADDED, config);
}

// clang-format off
static const vl_preset moe_presets[] = {
    {"qwen3-vl-moe-tiny", { 2,  128,  384,  2}, 1, VL_TINY_VOCABULARY, false, { 2,  128,  512,  2}},
    {"qwen3-vl-30b-a3b",  {48, 2048, 6144, 32}, 4, 151936,             false, {27, 1152, 4304, 16}},
    {0},
};
// clang-format on

static vl_status describe_moe_preset(const vl_family *family, const vl_preset *preset,
                                     vl_model_documents *documents, vl_error *err)
{
    bool tiny = vl_preset_is_tiny(preset);
    json_t *experts = json_pack("{s:i, s:i, s:i}", "num_experts", tiny ? 8 : 128, "num_experts_per_tok",
                                tiny ? 2 : 8, "moe_intermediate_size", tiny ? 48 : 768);
    return describe(family, preset, "Qwen3VLMoe", experts, documents, err);
}

const vl_family vl_qwen3_vl_moe_family = {
    VL_QWEN3_FAMILY,
    .name = "qwen3-vl-moe",
    .model_type = "qwen3_vl_moe",
    .read = read_moe_config,
    .template = "qwen3-vl",
    .chat_template = VL_QWEN_JINJA(""),
    .presets = moe_presets,
    .describe_preset = describe_moe_preset,
};

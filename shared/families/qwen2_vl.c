/* Qwen2-VL: a tower with rotary positions for pictures of any size, and Qwen2 with three axes of position. */
#include "shared/families/qwen.h"

const vl_decoder_config vl_qwen2_decoder = {.key_value_heads = 8,
                                            .max_positions = 32768,
                                            .qkv_bias = true,
                                            .heeds_inner_tie = true,
                                            .norm_epsilon = 1e-5,
                                            .rotary_base = 1e6,
                                            .rotary_sections = {16, 24, 24}};

static void read_tower(vl_fields vision, vl_model_config *config)
{
    vl_tower_config *tower = &config->tower;
    *tower =
        (vl_tower_config){.layers = 32, .width = 1280, .patch_size = 14, .activation = VL_ACT_QUICK_GELU};
    vl_qwen_read_tower(vision, "embed_dim", tower);
    tower->mlp_width = tower->width * vl_field_size(vision, "mlp_ratio", 4, 64);
    tower->output_width = vl_field_size(vision, "hidden_size", 3584, VL_MAX_WIDTH);
}

static void read_config(vl_fields root, vl_fields text, vl_model_config *config)
{
    config->decoder = vl_qwen2_decoder;
    vl_read_decoder(root, text, &config->decoder);
    read_tower(vl_vision_section(root), config);
    vl_qwen_read_tokens(root, VL_QWEN_FIRST_ADDED, config);
}

// clang-format off
static const vl_preset presets[] = {
    {"qwen2-vl-tiny",   { 2,  128,   384,  2},  1, VL_TINY_VOCABULARY, true,  { 2,  128,  512,  2}},
    {"qwen2-vl-2b",     {28, 1536,  8960, 12},  2, 151936,             true,  {32, 1280, 5120, 16}},
    {"qwen2-vl-7b",     {28, 3584, 18944, 28},  4, 152064,             false, {32, 1280, 5120, 16}},
    {"qwen2-vl-72b",    {80, 8192, 29568, 64},  8, 152064,             false, {32, 1280, 5120, 16}},
    {0},
};
// clang-format on

json_t *vl_qwen2_config(const vl_preset *preset, json_t *root, int max_positions, json_t *tower)
{
    int unit = preset->decoder.width / preset->decoder.heads / 16;
    vl_with_entries(root, vl_qwen_decoder_entries(preset, max_positions));
    return vl_with_entries(root, json_pack("{s:f, s:{s:s, s:[iii]}, s:o}", "rope_theta", 1e6, "rope_scaling",
                                           "type", "mrope", "mrope_section", 2 * unit, 3 * unit, 3 * unit,
                                           "vision_config", tower));
}

static vl_status describe_preset(const vl_family *family, const vl_preset *preset,
                                 vl_model_documents *documents, vl_error *err)
{
    json_t *widths =
        json_pack("{s:i, s:i, s:i}", "embed_dim", preset->tower.width, "mlp_ratio",
                  preset->tower.mlp_width / preset->tower.width, "hidden_size", preset->decoder.width);
    documents->files[VL_CONFIG_FILE] =
        vl_qwen2_config(preset, vl_qwen_root_entries(preset, family->model_type, "Qwen2VL"), 32768,
                        vl_qwen_tower_entries(preset, 14, widths));
    return vl_qwen_add_preset_files(preset, documents, err);
}

static const vl_qwen_processor processor = VL_QWEN2_PROCESSOR("Qwen2VLProcessor");

const vl_family vl_qwen2_vl_family = {
    VL_QWEN2_FAMILY,
    .name = "qwen2-vl",
    .model_type = "qwen2_vl",
    .read = read_config,
    .tower = "qwen2-vl",
    .presets = presets,
    .describe_preset = describe_preset,
    .coordinates = VL_QWEN_THOUSANDTHS_AS("tokens"),
    .details = &processor,
};

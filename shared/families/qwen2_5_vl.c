/* Qwen2.5-VL: Qwen2-VL with windows and gated MLPs in the tower, and video positions that follow the clock.
 */
#include "shared/families/qwen.h"

static vl_layer_list read_layers(vl_fields fields, const char *key, vl_layer_list fallback, int32_t layers)
{
    vl_layer_list listed = vl_field_list(fields, key, fallback), present = {0};
    for (int32_t i = 0; i < listed.count; i++)
        if (listed.items[i] < layers)
            present.items[present.count++] = listed.items[i];
    return present;
}

static void read_tower(vl_fields vision, vl_model_config *config)
{
    vl_tower_config *tower = &config->tower;
    *tower = (vl_tower_config){.layers = 32, .width = 3584, .patch_size = 14, .activation = VL_ACT_SILU};
    vl_qwen_read_tower(vision, "hidden_size", tower);
    vl_require_silu(vision);
    tower->gated_mlp = true;
    tower->mlp_width = vl_field_size(vision, "intermediate_size", 3420, VL_MAX_WIDTH);
    tower->output_width = vl_field_size(vision, "out_hidden_size", 3584, VL_MAX_WIDTH);
    tower->tokens_per_second = vl_field_number(vision, "tokens_per_second", 4);
    tower->window_size = vl_field_size(vision, "window_size", 112, VL_MAX_WIDTH);
    tower->full_attention =
        read_layers(vision, "fullatt_block_indexes", (vl_layer_list){4, {7, 15, 23, 31}}, tower->layers);
    if (tower->window_size < vl_medium_side_multiple(config))
        vl_field_fault(vision, "window_size", "is smaller than a merged patch");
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
    {"qwen2.5-vl-tiny", { 2,  128,   384,  2},  1, VL_TINY_VOCABULARY, false, { 2,  128,  340,  2}},
    {"qwen2.5-vl-3b",   {36, 2048, 11008, 16},  2, 151936,             true,  {32, 1280, 3420, 16}},
    {"qwen2.5-vl-7b",   {28, 3584, 18944, 28},  4, 152064,             false, {32, 1280, 3420, 16}},
    {"qwen2.5-vl-32b",  {64, 5120, 27648, 40},  8, 152064,             false, {32, 1280, 3456, 16}},
    {"qwen2.5-vl-72b",  {80, 8192, 29568, 64},  8, 152064,             false, {32, 1280, 3456, 16}},
    {0},
};
// clang-format on

static vl_status describe_preset(const vl_family *family, const vl_preset *preset,
                                 vl_model_documents *documents, vl_error *err)
{
    json_t *full = json_array(); /* every eighth layer, and the last */
    for (int layer = 0; layer < preset->tower.layers; layer++)
        if (layer % 8 == 7 || layer == preset->tower.layers - 1)
            json_array_append_new(full, json_integer(layer));
    json_t *tower = vl_with_entries(vl_qwen_tower_entries(preset, 14, NULL),
                                    json_pack("{s:i, s:o, s:i}", "window_size", 112, "fullatt_block_indexes",
                                              full, "tokens_per_second", 2));
    documents->files[VL_CONFIG_FILE] = vl_qwen2_config(
        preset, vl_qwen_root_entries(preset, family->model_type, "Qwen2_5_VL"), 128000, tower);
    return vl_qwen_add_preset_files(preset, documents, err);
}

static const vl_qwen_processor processor = VL_QWEN2_PROCESSOR("Qwen2_5_VLProcessor");

const vl_family vl_qwen2_5_vl_family = {
    VL_QWEN2_FAMILY,
    .name = "qwen2.5-vl",
    .model_type = "qwen2_5_vl",
    .read = read_config,
    .tower = "qwen2.5-vl",
    .presets = presets,
    .describe_preset = describe_preset,
    .coordinates =
        &(const vl_coordinates){"as pixels of the image at the size it is seen, upright, from the top left",
                                0, "list"},
    .details = &processor,
};

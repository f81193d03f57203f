/* Qwen3.5 with a mixture of experts in every layer, and a shared expert beside them. */
#include "shared/families/qwen3.h"

#include <string.h>

static void read_config(vl_fields root, vl_fields text, vl_model_config *config)
{
    vl_decoder_config *decoder = &config->decoder;
    *decoder = (vl_decoder_config){40, 2048, 512, 16, 2, .experts = {256, 8, 512}};
    vl_qwen3_5_read(root, text, config);
    vl_read_experts(text, &decoder->experts);
    decoder->experts.shared_width = vl_field_size(text, "shared_expert_intermediate_size", 512, VL_MAX_WIDTH);
    memset(decoder->feed_forwards, VL_EXPERTS, (size_t)decoder->layers);
}

// clang-format off
static const vl_preset presets[] = {
    {"qwen3.5-moe-tiny", { 2,  128,  64,  2}, 1, VL_TINY_VOCABULARY, false, { 2,  128,  512,  2}},
    {"qwen3.5-35b-a3b",  {40, 2048, 512, 16}, 2, 248320,             false, {27, 1152, 4304, 16}},
    {0},
};
// clang-format on

/* A preset's MLP width is that of each expert. */
static vl_status describe_preset(const vl_family *family, const vl_preset *preset,
                                 vl_model_documents *documents, vl_error *err)
{
    bool tiny = vl_preset_is_tiny(preset);
    int width = preset->decoder.mlp_width;
    json_t *experts =
        json_pack("{s:i, s:i, s:i, s:i}", "num_experts", tiny ? 8 : 256, "num_experts_per_tok", tiny ? 2 : 8,
                  "moe_intermediate_size", width, "shared_expert_intermediate_size", width);
    return vl_qwen3_5_describe(family, preset, "Qwen3_5Moe", tiny ? 4 : 32, experts, documents, err);
}

const vl_family vl_qwen3_5_moe_family = {
    VL_QWEN3_5_FAMILY,   .name = "qwen3.5-moe", .model_type = "qwen3_5_moe",
    .read = read_config, .presets = presets,    .describe_preset = describe_preset,
};

/* Qwen3-VL with a mixture of experts in place of its MLPs. */
#include "shared/families/qwen3.h"

static const vl_decoder_config default_decoder = {24,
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

static void read_config(vl_fields root, vl_fields text, vl_model_config *config)
{
    vl_decoder_config *decoder = &config->decoder;
    *decoder = default_decoder;
    vl_read_decoder(root, text, decoder);
    vl_read_experts(text, &decoder->experts);
    vl_layer_list dense = vl_field_list(text, "mlp_only_layers", (vl_layer_list){0});
    int32_t step = vl_field_size(text, "decoder_sparse_step", 1, INT32_MAX);
    for (int32_t i = 0; i < decoder->layers; i++)
        decoder->feed_forwards[i] = (i + 1) % step || vl_layer_listed(&dense, i) ? VL_DENSE_MLP : VL_EXPERTS;
    vl_qwen3_read_tower(root, &config->tower);
    vl_qwen3_read_deepstack(root, config);
    vl_qwen_read_tokens(root, VL_QWEN_FIRST_ADDED, config);
}

// clang-format off
static const vl_preset presets[] = {
    {"qwen3-vl-moe-tiny", { 2,  128,  384,  2}, 1, VL_TINY_VOCABULARY, false, { 2,  128,  512,  2}},
    {"qwen3-vl-30b-a3b",  {48, 2048, 6144, 32}, 4, 151936,             false, {27, 1152, 4304, 16}},
    {0},
};
// clang-format on

static vl_status describe_preset(const vl_family *family, const vl_preset *preset,
                                 vl_model_documents *documents, vl_error *err)
{
    bool tiny = vl_preset_is_tiny(preset);
    json_t *experts = json_pack("{s:i, s:i, s:i}", "num_experts", tiny ? 8 : 128, "num_experts_per_tok",
                                tiny ? 2 : 8, "moe_intermediate_size", tiny ? 48 : 768);
    return vl_qwen3_vl_describe(family, preset, "Qwen3VLMoe", experts, documents, err);
}

const vl_family vl_qwen3_vl_moe_family = {
    VL_QWEN3_FAMILY,
    .name = "qwen3-vl-moe",
    .model_type = "qwen3_vl_moe",
    .read = read_config,
    .template = "qwen3-vl",
    .chat_template = VL_QWEN_JINJA(""),
    .presets = presets,
    .describe_preset = describe_preset,
};

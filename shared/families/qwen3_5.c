/* Qwen3.5, whose model type its successors share: Qwen3-VL's tower without DeepStack, and a decoder in which
 * three layers of Gated DeltaNet come before each layer of gated attention. */
#include "shared/families/qwen.h"

#include <string.h>

enum { ATTENTION_INTERVAL = 4 };

static void read_delta_net(vl_fields text, vl_decoder_config *decoder)
{
    vl_delta_net_config *net = &decoder->delta_net;
    net->key_heads = vl_field_size(text, "linear_num_key_heads", 16, VL_MAX_HEADS);
    net->value_heads = vl_field_size(text, "linear_num_value_heads", 32, VL_MAX_HEADS);
    net->key_size = vl_field_size(text, "linear_key_head_dim", 128, 256);
    net->value_size = vl_field_size(text, "linear_value_head_dim", 128, 256);
    net->taps = (int32_t)vl_field_integer(text, "linear_conv_kernel_dim", 4, 2, 8);
    if (net->value_heads % net->key_heads != 0)
        vl_field_fault(text, "linear_num_key_heads", "is %d, which does not divide the %d value heads",
                       net->key_heads, net->value_heads);
}

/* `config->decoder` comes with the model type's default sizes. */
static void read_both(vl_fields root, vl_fields text, vl_model_config *config)
{
    vl_decoder_config *decoder = &config->decoder;
    decoder->vocabulary = VL_QWEN3_5_VOCABULARY;
    decoder->head_size = 256;
    decoder->max_positions = 32768;
    decoder->query_key_norm = decoder->gated_attention = decoder->rotary_interleaved = true;
    decoder->norm_epsilon = 1e-6;
    decoder->norm_offset = 1;
    decoder->rotary_base = 1e4;
    decoder->rotary_share = 0.25;
    decoder->rotary_sections[0] = decoder->rotary_sections[1] = 11;
    decoder->rotary_sections[2] = 10;
    read_delta_net(text, decoder);
    vl_read_decoder(root, text, decoder);
    int32_t interval = vl_field_size(text, "full_attention_interval", ATTENTION_INTERVAL, INT32_MAX);
    for (int32_t i = 0; !vl_field(text, "layer_types") && i < decoder->layers; i++)
        decoder->mixers[i] = (i + 1) % interval ? VL_DELTA_NET : VL_FULL_ATTENTION;
    vl_qwen3_read_tower(root, &config->tower);
    vl_qwen_read_tokens(root, VL_QWEN3_5_FIRST_ADDED, config);
}

static void read_config(vl_fields root, vl_fields text, vl_model_config *config)
{
    config->decoder = (vl_decoder_config){32, 4096, 12288, 16, 4};
    read_both(root, text, config);
}

/* An answer after the last question begins with its thinking, and earlier ones lose theirs. */
static const char chat_template[] = VL_QWEN_JINJA_PARTS
    "{% if tools or messages | selectattr('tool_calls') | list %}"
    "{{ raise_exception('tools need the published template; pass --chat_template') }}{% endif %}"
    "{% set last = namespace(question=0) %}"
    "{% for turn in messages %}{% if turn.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}"
    "{% endfor %}{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.role == 'assistant' and loop.index0 > last.question %}"
    "<think>\n{{ turn.reasoning_content or '' }}\n</think>\n\n{% endif %}{{ parts(turn) }}<|im_end|>\n{% "
    "endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}";

/* A shortened preset still ends in attention, so that it has both kinds of layer. */
static json_t *layer_types(int layers)
{
    json_t *types = json_array();
    for (int i = 1; i <= layers; i++)
        json_array_append_new(
            types, json_string(i % ATTENTION_INTERVAL && i < layers ? "linear_attention" : "full_attention"));
    return types;
}

/* Takes `more`, further entries for text_config, which may be NULL. */
static vl_status describe(const vl_family *family, const vl_preset *preset, const char *architecture,
                          int value_heads, json_t *more, vl_model_documents *documents, vl_error *err)
{
    bool tiny = vl_preset_is_tiny(preset);
    json_t *rotary = json_pack("{s:s, s:f, s:f, s:b, s:o}", "rope_type", "default", "rope_theta", 1e7,
                               "partial_rotary_factor", 0.25, "mrope_interleaved", true, "mrope_section",
                               tiny ? json_pack("[iii]", 3, 3, 2) : json_pack("[iii]", 11, 11, 10));
    json_t *text = vl_with_entries(
        vl_qwen_decoder_entries(preset, 262144),
        json_pack("{s:i, s:o, s:o, s:i, s:i, s:i, s:i, s:i}", "head_dim", tiny ? 64 : 256, "rope_parameters",
                  rotary, "layer_types", layer_types(preset->decoder.layers), "linear_conv_kernel_dim", 4,
                  "linear_num_key_heads", tiny ? 2 : 16, "linear_num_value_heads", value_heads,
                  "linear_key_head_dim", tiny ? 16 : 128, "linear_value_head_dim", tiny ? 16 : 128));
    documents->files[VL_CONFIG_FILE] =
        vl_with_entries(vl_qwen_root_entries(preset, family->model_type, architecture),
                        json_pack("{s:o, s:o}", "text_config", vl_with_entries(text, more), "vision_config",
                                  vl_qwen3_tower_entries(preset)));
    return vl_qwen_add_preset_files(preset, documents, err);
}

/* A preset's details are its number of value heads. */
// clang-format off
static const vl_preset presets[] = {
    {"qwen3.5-tiny", { 2,  128,   384,  2}, 1, VL_TINY_VOCABULARY, true,  { 2,  128,  512,  2}, &(const int){4}},
    {"qwen3.5-0.8b", {24, 1024,  3584,  8}, 2, 248320,             true,  {12,  768, 3072, 12}, &(const int){16}},
    {"qwen3.5-2b",   {24, 2048,  6144,  8}, 2, 248320,             true,  {24, 1024, 4096, 16}, &(const int){16}},
    {"qwen3.5-4b",   {32, 2560,  9216, 16}, 4, 248320,             true,  {24, 1024, 4096, 16}, &(const int){32}},
    {"qwen3.5-9b",   {32, 4096, 12288, 16}, 4, 248320,             false, {27, 1152, 4304, 16}, &(const int){32}},
    {"qwen3.5-27b",  {64, 5120, 17408, 24}, 4, 248320,             false, {27, 1152, 4304, 16}, &(const int){48}},
    {0},
};
// clang-format on

static vl_status describe_preset(const vl_family *family, const vl_preset *preset,
                                 vl_model_documents *documents, vl_error *err)
{
    return describe(family, preset, "Qwen3_5", *(const int *)preset->details, NULL, documents, err);
}

#define BOTH_TYPES VL_QWEN3_FAMILY, .chat_template = chat_template, .unused_prefix = "mtp."

const vl_family vl_qwen3_5_family = {
    BOTH_TYPES,          .name = "qwen3.5",  .model_type = "qwen3_5",
    .read = read_config, .presets = presets, .describe_preset = describe_preset,
};

/* Qwen3.5 with a mixture of experts in every layer, and a shared expert beside them. */

static void read_moe_config(vl_fields root, vl_fields text, vl_model_config *config)
{
    vl_decoder_config *decoder = &config->decoder;
    *decoder = (vl_decoder_config){40, 2048, 512, 16, 2, .experts = {256, 8, 512}};
    read_both(root, text, config);
    vl_read_experts(text, &decoder->experts);
    decoder->experts.shared_width = vl_field_size(text, "shared_expert_intermediate_size", 512, VL_MAX_WIDTH);
    memset(decoder->feed_forwards, VL_EXPERTS, (size_t)decoder->layers);
}

// clang-format off
static const vl_preset moe_presets[] = {
    {"qwen3.5-moe-tiny", { 2,  128,  64,  2}, 1, VL_TINY_VOCABULARY, false, { 2,  128,  512,  2}},
    {"qwen3.5-35b-a3b",  {40, 2048, 512, 16}, 2, 248320,             false, {27, 1152, 4304, 16}},
    {0},
};
// clang-format on

/* A preset's MLP width is that of each expert. */
static vl_status describe_moe_preset(const vl_family *family, const vl_preset *preset,
                                     vl_model_documents *documents, vl_error *err)
{
    bool tiny = vl_preset_is_tiny(preset);
    int width = preset->decoder.mlp_width;
    json_t *experts =
        json_pack("{s:i, s:i, s:i, s:i}", "num_experts", tiny ? 8 : 256, "num_experts_per_tok", tiny ? 2 : 8,
                  "moe_intermediate_size", width, "shared_expert_intermediate_size", width);
    return describe(family, preset, "Qwen3_5Moe", tiny ? 4 : 32, experts, documents, err);
}

const vl_family vl_qwen3_5_moe_family = {
    BOTH_TYPES,
    .name = "qwen3.5-moe",
    .model_type = "qwen3_5_moe",
    .read = read_moe_config,
    .presets = moe_presets,
    .describe_preset = describe_moe_preset,
};

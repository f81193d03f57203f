#include "shared/model/presets/presets.h"

#include <stdlib.h>
#include <string.h>

const char *const vl_qwen_added_tokens[VL_QWEN_ADDED_TOKENS] = {
    "<|endoftext|>",  "<|im_start|>",   "<|im_end|>",     "<|object_ref_start|>", "<|object_ref_end|>",
    "<|box_start|>",  "<|box_end|>",    "<|quad_start|>", "<|quad_end|>",         "<|vision_start|>",
    "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>",  "<|video_pad|>"};

enum { END_OF_TEXT = 0, TURN_END = 2, VISION_START = 9, VISION_END = 10, IMAGE = 12, VIDEO = 13 };
enum { FIRST_ADDED = 151643, TINY_FIRST_ADDED = 992, TINY_VOCABULARY = 1024 };

typedef struct {
    int layers, width, mlp_width, heads;
} stack;

typedef struct {
    const char *name;
    vl_family_id family;
    stack decoder;
    int key_value_heads, vocabulary;
    bool tied;
    stack tower;
} preset;

// clang-format off
static const preset presets[] = {
    {"qwen2-vl-tiny",   VL_QWEN2_VL,   { 2,  128,   384,  2},  1, TINY_VOCABULARY, true,  { 2,  128,  512,  2}},
    {"qwen2-vl-2b",     VL_QWEN2_VL,   {28, 1536,  8960, 12},  2, 151936,          true,  {32, 1280, 5120, 16}},
    {"qwen2-vl-7b",     VL_QWEN2_VL,   {28, 3584, 18944, 28},  4, 152064,          false, {32, 1280, 5120, 16}},
    {"qwen2-vl-72b",    VL_QWEN2_VL,   {80, 8192, 29568, 64},  8, 152064,          false, {32, 1280, 5120, 16}},
    {"qwen2.5-vl-tiny", VL_QWEN2_5_VL, { 2,  128,   384,  2},  1, TINY_VOCABULARY, false, { 2,  128,  340,  2}},
    {"qwen2.5-vl-3b",   VL_QWEN2_5_VL, {36, 2048, 11008, 16},  2, 151936,          true,  {32, 1280, 3420, 16}},
    {"qwen2.5-vl-7b",   VL_QWEN2_5_VL, {28, 3584, 18944, 28},  4, 152064,          false, {32, 1280, 3420, 16}},
    {"qwen2.5-vl-32b",  VL_QWEN2_5_VL, {64, 5120, 27648, 40},  8, 152064,          false, {32, 1280, 3456, 16}},
    {"qwen2.5-vl-72b",  VL_QWEN2_5_VL, {80, 8192, 29568, 64},  8, 152064,          false, {32, 1280, 3456, 16}},
    {"qwen3-vl-tiny",   VL_QWEN3_VL,   { 2,  128,   384,  2},  1, TINY_VOCABULARY, true,  { 2,  128,  512,  2}},
    {"qwen3-vl-2b",     VL_QWEN3_VL,   {28, 2048,  6144, 16},  8, 151936,          true,  {24, 1024, 4096, 16}},
    {"qwen3-vl-4b",     VL_QWEN3_VL,   {36, 2560,  9728, 32},  8, 151936,          true,  {24, 1024, 4096, 16}},
    {"qwen3-vl-8b",     VL_QWEN3_VL,   {36, 4096, 12288, 32},  8, 151936,          false, {27, 1152, 4304, 16}},
    {"qwen3-vl-32b",    VL_QWEN3_VL,   {64, 5120, 25600, 64},  8, 151936,          false, {27, 1152, 4304, 16}},
    {"mplug-owl-tiny",  VL_MPLUG_OWL,  { 2,  128,   384,  2},  2, TINY_VOCABULARY, false, { 2,  128,  512,  2}},
    {"mplug-owl-7b",    VL_MPLUG_OWL,  {32, 4096, 11008, 32}, 32, 32000,           false, {24, 1024, 4096, 16}},
};
// clang-format on

static bool is_tiny(const preset *model)
{
    return model->vocabulary == TINY_VOCABULARY;
}

static int first_added(const preset *model)
{
    return is_tiny(model) ? TINY_FIRST_ADDED : FIRST_ADDED;
}

/* Adds the entries of `more`, which it takes. */
static json_t *with(json_t *object, json_t *more)
{
    json_object_update(object, more);
    json_decref(more);
    return object;
}

static json_t *stack_entries(const stack *sizes)
{
    return json_pack("{s:i, s:i, s:i, s:i}", "num_hidden_layers", sizes->layers, "hidden_size", sizes->width,
                     "intermediate_size", sizes->mlp_width, "num_attention_heads", sizes->heads);
}

static json_t *decoder_entries(const preset *model, int max_positions, int begin, int end)
{
    return with(stack_entries(&model->decoder),
                json_pack("{s:i, s:i, s:i, s:s, s:f, s:b, s:i, s:i}", "num_key_value_heads",
                          model->key_value_heads, "vocab_size", model->vocabulary, "max_position_embeddings",
                          max_positions, "hidden_act", "silu", "rms_norm_eps", 1e-6, "tie_word_embeddings",
                          model->tied, "bos_token_id", begin, "eos_token_id", end));
}

static json_t *root_entries(const preset *model, const char *type, const char *architecture)
{
    json_t *root =
        json_pack("{s:[s+], s:s, s:s, s:s, s:b}", "architectures", architecture, "ForConditionalGeneration",
                  "model_type", type, VL_PRESET_KEY, model->name, "torch_dtype",
                  is_tiny(model) ? "float32" : "bfloat16", "tie_word_embeddings", model->tied);
    if (model->family == VL_MPLUG_OWL)
        return root;
    int first = first_added(model);
    return with(root, json_pack("{s:i, s:i, s:i, s:i}", "vision_start_token_id", first + VISION_START,
                                "vision_end_token_id", first + VISION_END, "image_token_id", first + IMAGE,
                                "video_token_id", first + VIDEO));
}

static json_t *qwen_tower_entries(const preset *model, int patch_size)
{
    json_t *tower =
        json_pack("{s:i, s:i, s:i, s:i, s:i}", "depth", model->tower.layers, "num_heads", model->tower.heads,
                  "patch_size", patch_size, "spatial_merge_size", 2, "temporal_patch_size", 2);
    if (model->family == VL_QWEN2_VL)
        return with(tower, json_pack("{s:i, s:i, s:i}", "embed_dim", model->tower.width, "mlp_ratio",
                                     model->tower.mlp_width / model->tower.width, "hidden_size",
                                     model->decoder.width));
    return with(tower, json_pack("{s:i, s:i, s:i}", "hidden_size", model->tower.width, "intermediate_size",
                                 model->tower.mlp_width, "out_hidden_size", model->decoder.width));
}

static json_t *qwen2_config(const preset *model)
{
    bool later = model->family == VL_QWEN2_5_VL;
    json_t *tower = qwen_tower_entries(model, 14);
    if (later) {
        json_t *full = json_array(); /* every eighth layer, and the last */
        for (int layer = 0; layer < model->tower.layers; layer++)
            if (layer % 8 == 7 || layer == model->tower.layers - 1)
                json_array_append_new(full, json_integer(layer));
        with(tower, json_pack("{s:i, s:o, s:i}", "window_size", 112, "fullatt_block_indexes", full,
                              "tokens_per_second", 2));
    }
    int first = first_added(model), unit = model->decoder.width / model->decoder.heads / 16;
    json_t *root = root_entries(model, later ? "qwen2_5_vl" : "qwen2_vl", later ? "Qwen2_5_VL" : "Qwen2VL");
    with(root, decoder_entries(model, later ? 128000 : 32768, first + END_OF_TEXT, first + TURN_END));
    return with(root,
                json_pack("{s:f, s:{s:s, s:[iii]}, s:o}", "rope_theta", 1e6, "rope_scaling", "type", "mrope",
                          "mrope_section", 2 * unit, 3 * unit, 3 * unit, "vision_config", tower));
}

static json_t *deepstack_layers(const preset *model)
{
    int layers = model->tower.layers;
    if (model->decoder.layers >= 3 && (layers == 24 || layers == 27))
        return layers == 24 ? json_pack("[iii]", 5, 11, 17) : json_pack("[iii]", 8, 16, 24);
    json_t *list = json_array();
    for (int layer = 0; layer < VL_MIN(3, VL_MIN(layers, model->decoder.layers) - 1); layer++)
        json_array_append_new(list, json_integer(layer));
    return list;
}

static json_t *qwen3_config(const preset *model)
{
    int first = first_added(model), head_size = is_tiny(model) ? 64 : 128, unit = head_size / 32;
    json_t *text = with(decoder_entries(model, 262144, first + END_OF_TEXT, first + TURN_END),
                        json_pack("{s:i, s:f, s:{s:s, s:b, s:[iii]}}", "head_dim", head_size, "rope_theta",
                                  5e6, "rope_scaling", "rope_type", "default", "mrope_interleaved", true,
                                  "mrope_section", 6 * unit, 5 * unit, 5 * unit));
    json_t *tower = with(qwen_tower_entries(model, 16),
                         json_pack("{s:i, s:o}", "num_position_embeddings", is_tiny(model) ? 64 : 2304,
                                   "deepstack_visual_indexes", deepstack_layers(model)));
    return with(root_entries(model, "qwen3_vl", "Qwen3VL"),
                json_pack("{s:o, s:o}", "text_config", text, "vision_config", tower));
}

static json_t *mplug_owl_config(const preset *model)
{
    bool tiny = is_tiny(model);
    stack abstractor = {VL_MIN(6, model->tower.layers), model->tower.width, model->tower.width * 11 / 4,
                        model->tower.heads};
    json_t *text = with(decoder_entries(model, 2048, 1, 2), json_pack("{s:s}", "model_type", "llama"));
    json_t *tower = with(stack_entries(&model->tower),
                         json_pack("{s:i, s:i}", "image_size", tiny ? 56 : 224, "patch_size", 14));
    return with(root_entries(model, "mplug-owl", "MplugOwl"),
                json_pack("{s:i, s:o, s:o, s:o}", "num_query_tokens", tiny ? 8 : 64, "text_config", text,
                          "vision_config", tower, "visual_abstractor_config",
                          with(stack_entries(&abstractor),
                               json_pack("{s:i}", "encoder_hidden_size", abstractor.width))));
}

static void add_qwen_files(const preset *model, const vl_model_config *config, vl_model_documents *documents)
{
    int first = first_added(model);
    documents->files[VL_GENERATION_FILE] =
        json_pack("{s:i, s:i, s:[ii]}", "bos_token_id", first + END_OF_TEXT, "pad_token_id",
                  first + END_OF_TEXT, "eos_token_id", first + TURN_END, first + END_OF_TEXT);
    int64_t token = (int64_t)vl_medium_side_multiple(config) * vl_medium_side_multiple(config);
    bool later = model->family == VL_QWEN3_VL;
    vl_documents_set_limits(documents, config, false, (later && !is_tiny(model) ? 64 : 4) * token,
                            (is_tiny(model) ? 256 : 16384) * token);
    if (later)
        vl_documents_set_limits(documents, config, true, 4 * token, (is_tiny(model) ? 2048 : 24576) * token);
}

static vl_status find_preset(const char *name, preset *found, vl_error *err)
{
    for (size_t i = 0; name && i < VL_COUNT(presets); i++)
        if (strcmp(name, presets[i].name) == 0) {
            *found = presets[i];
            return VL_OK;
        }
    vl_buffer names = {0};
    for (size_t i = 0; i < VL_COUNT(presets); i++)
        vl_buffer_printf(&names, "%s%s", i ? ", " : "", presets[i].name);
    vl_error_set(err, VL_USAGE, "--preset %s is unknown; there are %s", name ? name : "", names.data);
    vl_buffer_free(&names);
    return VL_USAGE;
}

vl_status vl_preset_documents(const char *name, int32_t decoder_layers, int32_t tower_layers,
                              vl_model_documents *documents, vl_model_config *config, vl_error *err)
{
    preset model;
    VL_TRY(find_preset(name, &model, err));
    model.decoder.layers = decoder_layers ? decoder_layers : model.decoder.layers;
    model.tower.layers = tower_layers ? tower_layers : model.tower.layers;
    documents->files[VL_CONFIG_FILE] = model.family == VL_MPLUG_OWL  ? mplug_owl_config(&model)
                                       : model.family == VL_QWEN3_VL ? qwen3_config(&model)
                                                                     : qwen2_config(&model);
    VL_TRY(vl_model_config_parse(documents, config, err));
    if (model.family != VL_MPLUG_OWL)
        add_qwen_files(&model, config, documents);
    return vl_model_config_parse(documents, config, err);
}

vl_status vl_preset_config(const char *name, vl_model_config *config, vl_error *err)
{
    vl_model_documents documents = {0};
    vl_status status = vl_preset_documents(name, 0, 0, &documents, config, err);
    vl_documents_free(&documents);
    return status;
}

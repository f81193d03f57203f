#include "shared/files/files.h"
#include "shared/model/json/documents.h"
#include "shared/model/json/fields.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Far above any published model, and low enough that no product of sizes overflows. */
enum { MAX_LAYERS = 1024, MAX_HEADS = 1024, MAX_WIDTH = 1 << 18, MAX_ROWS = 1 << 22, MAX_PATCH = 64 };

static const char *const activations[] = {[VL_ACT_SILU] = "silu",
                                          [VL_ACT_GELU] = "gelu",
                                          [VL_ACT_GELU_TANH] = "gelu_pytorch_tanh",
                                          [VL_ACT_QUICK_GELU] = "quick_gelu"};

static vl_config_activation read_activation(vl_fields fields, vl_config_activation fallback)
{
    const char *name = vl_field_text(fields, "hidden_act", activations[fallback]);
    for (size_t i = 0; i < VL_COUNT(activations); i++)
        if (strcmp(name, activations[i]) == 0)
            return (vl_config_activation)i;
    vl_field_fault(fields, "hidden_act", "is %s; silu, gelu, gelu_pytorch_tanh and quick_gelu are supported",
                   name);
    return fallback;
}

static void require_silu(vl_fields fields)
{
    if (read_activation(fields, VL_ACT_SILU) != VL_ACT_SILU)
        vl_field_fault(fields, "hidden_act", "is not supported here: it must be silu");
}

static void refuse_dropout(vl_fields fields)
{
    if (vl_field_number(fields, "attention_dropout", 0) != 0)
        vl_field_fault(fields, "attention_dropout", "is not supported: it must be 0");
}

static int32_t head_size_of(vl_fields fields, const char *heads_key, int32_t width, int32_t heads)
{
    if (width % heads != 0)
        vl_field_fault(fields, heads_key, "is %d, which does not divide the width, %d", heads, width);
    return width / heads;
}

static vl_layer_list read_layers(vl_fields fields, const char *key, vl_layer_list fallback, int32_t layers)
{
    vl_layer_list listed = vl_field_list(fields, key, fallback), present = {0};
    for (int32_t i = 0; i < listed.count; i++)
        if (listed.items[i] < layers)
            present.items[present.count++] = listed.items[i];
    return present;
}

/* What the Qwen towers share. */
static void read_qwen_tower(vl_fields vision, const char *width_key, vl_tower_config *tower)
{
    tower->layers = vl_field_size(vision, "depth", tower->layers, MAX_LAYERS);
    tower->width = vl_field_size(vision, width_key, tower->width, MAX_WIDTH);
    tower->heads = vl_field_size(vision, "num_heads", 16, MAX_HEADS);
    tower->head_size = head_size_of(vision, "num_heads", tower->width, tower->heads);
    tower->patch_size = vl_field_size(vision, "patch_size", tower->patch_size, MAX_PATCH);
    tower->temporal_patch_size = vl_field_size(vision, "temporal_patch_size", 2, MAX_PATCH);
    tower->merge_size = vl_field_size(vision, "spatial_merge_size", 2, 8);
    tower->activation = read_activation(vision, tower->activation);
    tower->norm_epsilon = 1e-6;
    vl_fields rope = {vl_field(vision, "rope_parameters"), "vision_config.rope_parameters.", vision.err};
    tower->rotary_base = vl_field_number(rope, "rope_theta", 10000);
    vl_field_integer(vision, "in_channels", 3, 3, 3);
    if (tower->head_size % 4 != 0)
        vl_field_fault(vision, "num_heads", "gives heads of %d, which is not a multiple of 4",
                       tower->head_size);
}

static void read_qwen2(vl_fields root, vl_fields vision, vl_model_config *config)
{
    (void)root;
    vl_tower_config *tower = &config->tower;
    *tower =
        (vl_tower_config){.layers = 32, .width = 1280, .patch_size = 14, .activation = VL_ACT_QUICK_GELU};
    read_qwen_tower(vision, "embed_dim", tower);
    tower->mlp_width = tower->width * vl_field_size(vision, "mlp_ratio", 4, 64);
    tower->output_width = vl_field_size(vision, "hidden_size", 3584, MAX_WIDTH);
}

static void read_qwen2_5(vl_fields root, vl_fields vision, vl_model_config *config)
{
    (void)root;
    vl_tower_config *tower = &config->tower;
    *tower = (vl_tower_config){.layers = 32, .width = 3584, .patch_size = 14, .activation = VL_ACT_SILU};
    read_qwen_tower(vision, "hidden_size", tower);
    require_silu(vision);
    tower->mlp_width = vl_field_size(vision, "intermediate_size", 3420, MAX_WIDTH);
    tower->output_width = vl_field_size(vision, "out_hidden_size", 3584, MAX_WIDTH);
    tower->tokens_per_second = vl_field_number(vision, "tokens_per_second", 4);
    tower->window_size = vl_field_size(vision, "window_size", 112, MAX_WIDTH);
    tower->full_attention =
        read_layers(vision, "fullatt_block_indexes", (vl_layer_list){4, {7, 15, 23, 31}}, tower->layers);
    if (tower->window_size < vl_medium_side_multiple(config))
        vl_field_fault(vision, "window_size", "is smaller than a merged patch");
}

static void read_qwen3(vl_fields root, vl_fields vision, vl_model_config *config)
{
    (void)root;
    vl_tower_config *tower = &config->tower;
    *tower = (vl_tower_config){.layers = 27, .width = 1152, .patch_size = 16, .activation = VL_ACT_GELU_TANH};
    read_qwen_tower(vision, "hidden_size", tower);
    tower->mlp_width = vl_field_size(vision, "intermediate_size", 4304, MAX_WIDTH);
    tower->output_width = vl_field_size(vision, "out_hidden_size", 3584, MAX_WIDTH);
    tower->position_rows = vl_field_size(vision, "num_position_embeddings", 2304, MAX_ROWS);
    tower->deepstack = vl_field_list(vision, "deepstack_visual_indexes", (vl_layer_list){3, {8, 16, 24}});
    for (int32_t i = 0; i < tower->deepstack.count; i++)
        if (tower->deepstack.items[i] >= tower->layers || i >= config->decoder.layers ||
            (i > 0 && tower->deepstack.items[i] <= tower->deepstack.items[i - 1]))
            vl_field_fault(vision, "deepstack_visual_indexes",
                           "must be rising layers of the tower, and no more than the decoder has");
    int32_t side = (int32_t)sqrt(tower->position_rows);
    if (side * side != tower->position_rows)
        vl_field_fault(vision, "num_position_embeddings", "must be a square");
}

static void read_abstractor(vl_fields root, vl_model_config *config)
{
    vl_fields fields = {vl_field(root, "visual_abstractor_config"), "visual_abstractor_config.", root.err};
    vl_abstractor_config *abstractor = &config->abstractor;
    abstractor->layers = vl_field_size(fields, "num_hidden_layers", 6, MAX_LAYERS);
    abstractor->width = vl_field_size(fields, "hidden_size", 1024, MAX_WIDTH);
    abstractor->mlp_width = vl_field_size(fields, "intermediate_size", 2816, MAX_WIDTH);
    abstractor->heads = vl_field_size(fields, "num_attention_heads", 16, MAX_HEADS);
    abstractor->queries = vl_field_size(root, "num_query_tokens", 64, 4096);
    abstractor->norm_epsilon = vl_field_number(fields, "layer_norm_eps", 1e-6);
    abstractor->attention_dropout = vl_field_number(fields, "attention_probs_dropout_prob", 0.1);
    abstractor->key_value_bias_rows = vl_field_flag(fields, "add_bias_kv", false);
    head_size_of(fields, "num_attention_heads", abstractor->width, abstractor->heads);
    if (abstractor->attention_dropout >= 1)
        vl_field_fault(fields, "attention_probs_dropout_prob", "must be below 1");
    if (abstractor->width != config->tower.width)
        vl_field_fault(fields, "hidden_size", "must equal the tower's, %d", config->tower.width);
}

static void read_mplug_owl(vl_fields root, vl_fields vision, vl_model_config *config)
{
    vl_tower_config *tower = &config->tower;
    tower->layers = vl_field_size(vision, "num_hidden_layers", 24, MAX_LAYERS);
    tower->width = vl_field_size(vision, "hidden_size", 1024, MAX_WIDTH);
    tower->mlp_width = vl_field_size(vision, "intermediate_size", 4096, MAX_WIDTH);
    tower->heads = vl_field_size(vision, "num_attention_heads", 16, MAX_HEADS);
    tower->head_size = head_size_of(vision, "num_attention_heads", tower->width, tower->heads);
    tower->output_width = config->decoder.width;
    tower->patch_size = vl_field_size(vision, "patch_size", 14, MAX_PATCH);
    tower->temporal_patch_size = tower->merge_size = 1;
    tower->activation = read_activation(vision, VL_ACT_QUICK_GELU);
    tower->norm_epsilon = vl_field_number(vision, "layer_norm_eps", 1e-6);
    tower->image_size = vl_field_size(vision, "image_size", 224, 4096);
    int32_t side = tower->image_size / tower->patch_size;
    tower->position_rows = side * side + 1;
    if (side * tower->patch_size != tower->image_size)
        vl_field_fault(vision, "image_size", "is not a multiple of patch_size");
    refuse_dropout(vision);
    read_abstractor(root, config);
}

typedef struct {
    const char *name, *model_type;
    void (*read_vision)(vl_fields root, vl_fields vision, vl_model_config *config);
    const vl_decoder_config *decoder; /* what config.json need not say */
} family;

static const vl_decoder_config qwen2_decoder = {.key_value_heads = 8,
                                                .max_positions = 32768,
                                                .qkv_bias = true,
                                                .norm_epsilon = 1e-5,
                                                .rotary_base = 1e6,
                                                .rotary_sections = {16, 24, 24}};
static const vl_decoder_config qwen3_decoder = {.key_value_heads = 32,
                                                .head_size = 128,
                                                .max_positions = 128000,
                                                .query_key_norm = true,
                                                .norm_epsilon = 1e-6,
                                                .rotary_base = 5e5,
                                                .rotary_sections = {24, 20, 20},
                                                .rotary_interleaved = true};
static const vl_decoder_config llama_decoder = {
    .max_positions = 2048, .norm_epsilon = 1e-6, .rotary_base = 1e4};

static const family families[VL_FAMILIES] = {
    [VL_QWEN2_VL] = {"qwen2-vl", "qwen2_vl", read_qwen2, &qwen2_decoder},
    [VL_QWEN2_5_VL] = {"qwen2.5-vl", "qwen2_5_vl", read_qwen2_5, &qwen2_decoder},
    [VL_QWEN3_VL] = {"qwen3-vl", "qwen3_vl", read_qwen3, &qwen3_decoder},
    [VL_MPLUG_OWL] = {"mplug-owl", "mplug-owl", read_mplug_owl, &llama_decoder},
};

const char *vl_family_name(vl_family_id id)
{
    return families[id].name;
}

static void read_rotary(vl_fields text, vl_decoder_config *decoder)
{
    const char *key = vl_field(text, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    vl_fields rope = {vl_field(text, key), text.prefix, text.err};
    decoder->rotary_base = vl_field_number(text, "rope_theta", decoder->rotary_base);
    decoder->rotary_base = vl_field_number(rope, "rope_theta", decoder->rotary_base);
    const char *type = vl_field_text(rope, "rope_type", vl_field_text(rope, "type", "default"));
    if (strcmp(type, "default") != 0 && strcmp(type, "mrope") != 0)
        vl_field_fault(text, key, "has the type %s; only default and mrope are supported", type);
    if (decoder->rotary_base < 1)
        vl_field_fault(text, "rope_theta", "must be 1 or more");
    if (decoder->head_size % 2 != 0)
        vl_field_fault(text, "num_attention_heads", "gives heads of %d, which is odd", decoder->head_size);

    int32_t *sections = decoder->rotary_sections;
    if (sections[0] == 0) {
        sections[0] = decoder->head_size / 2;
        return;
    }
    vl_layer_list list =
        vl_field_list(rope, "mrope_section", (vl_layer_list){3, {sections[0], sections[1], sections[2]}});
    memcpy(sections, list.items, sizeof decoder->rotary_sections);
    if (list.count != 3 || (int64_t)sections[0] + sections[1] + sections[2] != decoder->head_size / 2)
        vl_field_fault(text, key, "needs an mrope_section of three numbers that add up to %d, half a head",
                       decoder->head_size / 2);
}

static void refuse_windows(vl_fields text, int32_t layers)
{
    const json_t *types = vl_field(text, "layer_types");
    bool sliding = !types && vl_field_flag(text, "use_sliding_window", false) &&
                   vl_field_integer(text, "max_window_layers", 80, 0, INT32_MAX) < layers;
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *type = json_string_value(json_array_get(types, i));
        sliding |= !type || strcmp(type, "full_attention") != 0;
    }
    if (sliding)
        vl_field_fault(text, types ? "layer_types" : "use_sliding_window",
                       "asks for sliding windows in the decoder; only full attention is supported");
}

static void read_decoder(vl_fields root, vl_fields text, vl_decoder_config *decoder)
{
    decoder->layers = vl_field_size(text, "num_hidden_layers", VL_REQUIRED, MAX_LAYERS);
    decoder->width = vl_field_size(text, "hidden_size", VL_REQUIRED, MAX_WIDTH);
    decoder->mlp_width = vl_field_size(text, "intermediate_size", VL_REQUIRED, MAX_WIDTH);
    decoder->vocabulary = vl_field_size(text, "vocab_size", VL_REQUIRED, VL_MAX_VOCABULARY);
    decoder->heads = vl_field_size(text, "num_attention_heads", VL_REQUIRED, MAX_HEADS);
    if (!decoder->key_value_heads || json_is_null(json_object_get(text.object, "num_key_value_heads")))
        decoder->key_value_heads = decoder->heads;
    decoder->key_value_heads =
        vl_field_size(text, "num_key_value_heads", decoder->key_value_heads, MAX_HEADS);
    if (!decoder->head_size)
        decoder->head_size = head_size_of(text, "num_attention_heads", decoder->width, decoder->heads);
    decoder->head_size = vl_field_size(text, "head_dim", decoder->head_size, 1024);
    decoder->max_positions =
        vl_field_size(text, "max_position_embeddings", decoder->max_positions, INT32_MAX);
    decoder->norm_epsilon = vl_field_number(text, "rms_norm_eps", decoder->norm_epsilon);
    decoder->tied_head = vl_field_flag(root, "tie_word_embeddings", false) ||
                         vl_field_flag(text, "tie_word_embeddings", false);
    if (!decoder->qkv_bias)
        decoder->qkv_bias = decoder->output_bias = vl_field_flag(text, "attention_bias", false);
    if (decoder->heads % decoder->key_value_heads != 0)
        vl_field_fault(text, "num_key_value_heads", "is %d, which does not divide the %d heads",
                       decoder->key_value_heads, decoder->heads);
    read_rotary(text, decoder);
    require_silu(text);
    refuse_dropout(text);
    refuse_windows(text, decoder->layers);
}

static int32_t read_token(vl_fields fields, const char *key, int32_t fallback, const vl_model_config *config)
{
    int32_t id = (int32_t)vl_field_integer(fields, key, fallback, -1, INT32_MAX);
    if (id >= config->decoder.vocabulary)
        vl_field_fault(fields, key, "is %d, but there are only %d tokens", id, config->decoder.vocabulary);
    return id;
}

static void add_end_tokens(vl_fields fields, vl_model_config *config)
{
    vl_token_ids *tokens = &config->tokens;
    vl_layer_list ends = vl_field_list(fields, "eos_token_id", (vl_layer_list){0});
    for (int32_t i = 0; i < ends.count && tokens->end_count < VL_MAX_END_TOKENS; i++) {
        bool wanted = ends.items[i] < config->decoder.vocabulary;
        for (int32_t known = 0; known < tokens->end_count; known++)
            wanted &= tokens->ends[known] != ends.items[i];
        if (wanted)
            tokens->ends[tokens->end_count++] = ends.items[i];
    }
}

static void read_tokens(vl_fields root, vl_fields text, vl_model_config *config)
{
    vl_token_ids *tokens = &config->tokens;
    *tokens = (vl_token_ids){-1, -1, -1, -1, -1};
    if (config->family == VL_MPLUG_OWL) {
        tokens->begin = read_token(text, "bos_token_id", 1, config);
    } else {
        tokens->image = read_token(root, "image_token_id", 151655, config);
        /* transformers writes its default for a small model that was given no video token. */
        int64_t video = vl_field_integer(root, "video_token_id", 151656, -1, INT32_MAX);
        tokens->video = video < config->decoder.vocabulary ? (int32_t)video : -1;
    }
    tokens->padding_row = read_token(text, "pad_token_id", -1, config);
    tokens->padding = read_token(text, "pad_token_id", read_token(root, "pad_token_id", -1, config), config);
    add_end_tokens(text, config);
    add_end_tokens(root, config);
}

static void read_classifier(vl_fields root, vl_classifier_config *classifier)
{
    const char *architecture = json_string_value(json_array_get(vl_field(root, "architectures"), 0));
    if (!architecture || !vl_ends_with(architecture, "ForSequenceClassification"))
        return;
    int32_t named = (int32_t)json_object_size(vl_field(root, "id2label"));
    classifier->labels = named ? named : vl_field_size(root, "num_labels", 2, MAX_ROWS);
    classifier->hidden_width = (int32_t)vl_field_integer(root, "mlp_head_hidden_dim", 0, 0, MAX_WIDTH);
    classifier->dropout = vl_field_number(root, "mlp_head_dropout", 0);
}

static vl_dtype read_dtype(vl_fields root, vl_fields text)
{
    const char *name = vl_field_text(text, "dtype", vl_field_text(text, "torch_dtype", "float32"));
    name = vl_field_text(root, "dtype", vl_field_text(root, "torch_dtype", name));
    return strcmp(name, "bfloat16") == 0 ? VL_BF16 : strcmp(name, "float16") == 0 ? VL_F16 : VL_F32;
}

static const family *find_family(vl_fields root)
{
    const char *type = vl_field_text(root, "model_type", "missing");
    for (const family *known = families; known < families + VL_FAMILIES; known++)
        if (strcmp(type, known->model_type) == 0)
            return known;
    vl_field_fault(root, "model_type", "is %s%s; supported are", type,
                   strstr(type, "moe") ? ", a mixture of experts" : "");
    for (size_t i = 0; i < VL_FAMILIES; i++) {
        size_t used = strlen(root.err->message);
        snprintf(root.err->message + used, sizeof root.err->message - used, "%s %s", i ? "," : "",
                 families[i].model_type);
    }
    return NULL;
}

static void read_config(vl_fields root, vl_model_config *config)
{
    const family *found = find_family(root);
    if (!found)
        return;
    vl_fields vision = {vl_field(root, "vision_config"), "vision_config.", root.err};
    vl_fields text = {vl_field(root, "text_config"), "text_config.", root.err};
    if (!text.object)
        text = root;
    if (vl_field(root, "quantization_config"))
        vl_field_fault(
            root, "quantization_config",
            "marks quantised weights, which cannot be trained; use the original model with --bits");
    *config = (vl_model_config){(vl_family_id)(found - families), read_dtype(root, text), *found->decoder};
    read_decoder(root, text, &config->decoder);
    found->read_vision(root, vision, config);
    read_tokens(root, text, config);
    read_classifier(root, &config->classifier);
    config->stored_vocabulary = config->decoder.vocabulary;
    if (config->tower.output_width != config->decoder.width)
        vl_field_fault(root, "vision_config", "gives tokens of width %d, but the decoder's width is %d",
                       config->tower.output_width, config->decoder.width);
}

vl_status vl_model_config_parse(const vl_model_documents *documents, vl_model_config *config, vl_error *err)
{
    err->status = VL_OK;
    read_config((vl_fields){documents->files[VL_CONFIG_FILE], "", err}, config);
    if (err->status != VL_OK)
        return vl_error_locate(err, "%s", vl_document_name(VL_CONFIG_FILE));
    add_end_tokens((vl_fields){documents->files[VL_GENERATION_FILE], "", err}, config);
    if (err->status != VL_OK)
        return vl_error_locate(err, "%s", vl_document_name(VL_GENERATION_FILE));
    return vl_processor_config_parse(documents, config, err);
}

vl_status vl_model_config_read(const char *folder, vl_model_config *config, vl_error *err)
{
    vl_model_documents documents = {0};
    vl_status status = vl_documents_read(folder, NULL, &documents, err);
    if (status == VL_OK && vl_model_config_parse(&documents, config, err) != VL_OK) {
        char *message = vl_path_join(folder, err->message);
        status = vl_fail(err, VL_BAD_DATA, "%s", message);
        free(message);
    }
    vl_documents_free(&documents);
    return status;
}

void vl_model_config_add_tokens(vl_model_config *config, int32_t first, int32_t count, bool trim)
{
    config->first_added_token = first;
    config->added_tokens = count;
    if (trim || config->decoder.vocabulary < first + count)
        config->decoder.vocabulary = first + count;
}

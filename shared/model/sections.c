#include "shared/model/sections.h"

#include "shared/files/files.h"
#include "shared/model/documents.h"

#include <stdio.h>
#include <string.h>

vl_fields vl_vision_section(vl_fields root)
{
    return (vl_fields){vl_field(root, "vision_config"), "vision_config.", root.err};
}

static const char *const activations[] = {[VL_ACT_SILU] = "silu",
                                          [VL_ACT_GELU] = "gelu",
                                          [VL_ACT_GELU_TANH] = "gelu_pytorch_tanh",
                                          [VL_ACT_QUICK_GELU] = "quick_gelu"};

vl_config_activation vl_read_activation(vl_fields fields, vl_config_activation fallback)
{
    const char *name = vl_field_text(fields, "hidden_act", activations[fallback]);
    for (size_t i = 0; i < VL_COUNT(activations); i++)
        if (strcmp(name, activations[i]) == 0)
            return (vl_config_activation)i;
    vl_field_fault(fields, "hidden_act", "is %s; silu, gelu, gelu_pytorch_tanh and quick_gelu are supported",
                   name);
    return fallback;
}

const char *vl_activation_name(vl_config_activation activation)
{
    return activations[activation];
}

void vl_require_silu(vl_fields fields)
{
    if (vl_read_activation(fields, VL_ACT_SILU) != VL_ACT_SILU)
        vl_field_fault(fields, "hidden_act", "is not supported here: it must be silu");
}

static void refuse_dropout(vl_fields fields)
{
    if (vl_field_number(fields, "attention_dropout", 0) != 0)
        vl_field_fault(fields, "attention_dropout", "is not supported: it must be 0");
}

int32_t vl_head_size_of(vl_fields fields, const char *heads_key, int32_t width, int32_t heads)
{
    if (width % heads != 0)
        vl_field_fault(fields, heads_key, "is %d, which does not divide the width, %d", heads, width);
    return width / heads;
}

void vl_read_encoder(vl_fields vision, vl_tower_config *tower)
{
    tower->layers = vl_field_size(vision, "num_hidden_layers", tower->layers, VL_MAX_LAYERS);
    tower->width = vl_field_size(vision, "hidden_size", tower->width, VL_MAX_WIDTH);
    tower->mlp_width = vl_field_size(vision, "intermediate_size", tower->mlp_width, VL_MAX_WIDTH);
    tower->heads = vl_field_size(vision, "num_attention_heads", 16, VL_MAX_HEADS);
    tower->head_size = vl_head_size_of(vision, "num_attention_heads", tower->width, tower->heads);
    tower->patch_size = vl_field_size(vision, "patch_size", tower->patch_size, VL_MAX_PATCH);
    tower->temporal_patch_size = tower->merge_size = 1;
    tower->activation = vl_read_activation(vision, tower->activation);
    tower->norm_epsilon = vl_field_number(vision, "layer_norm_eps", 1e-6);
    tower->image_size = vl_field_size(vision, "image_size", 224, 4096);
    refuse_dropout(vision);
}

static void read_rotary_scaling(vl_fields text, const char *key, vl_rotary_scaling *scaling)
{
    vl_fields rope = {vl_field(text, key), text.prefix, text.err};
    *scaling =
        (vl_rotary_scaling){vl_field_number(rope, "factor", 0), vl_field_number(rope, "low_freq_factor", 0),
                            vl_field_number(rope, "high_freq_factor", 0),
                            vl_field_number(rope, "original_max_position_embeddings", 0)};
    if (scaling->factor < 1 || scaling->low == 0 || scaling->high <= scaling->low || scaling->context == 0)
        vl_field_fault(text, key,
                       "needs a factor of 1 or more, a low_freq_factor below its high_freq_factor, "
                       "and original_max_position_embeddings");
}

static void read_rotary_share(vl_fields text, vl_fields rope, vl_decoder_config *decoder)
{
    static const char key[] = "partial_rotary_factor";
    double share = vl_field_number(rope, key, vl_field_number(text, key, decoder->rotary_share));
    decoder->rotary_share = VL_MIN(share, 1);
    if (share > 1 || share * decoder->head_size < 2 || vl_rotary_width(decoder) % 2 != 0)
        vl_field_fault(text, key, "is %g, but must give an even number of a head's %d columns", share,
                       decoder->head_size);
}

static void read_rotary(vl_fields text, vl_decoder_config *decoder)
{
    const char *key = vl_field(text, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    vl_fields rope = {vl_field(text, key), text.prefix, text.err};
    decoder->rotary_base = vl_field_number(text, "rope_theta", decoder->rotary_base);
    decoder->rotary_base = vl_field_number(rope, "rope_theta", decoder->rotary_base);
    const char *type = vl_field_text(rope, "rope_type", vl_field_text(rope, "type", "default"));
    if (strcmp(type, "llama3") == 0)
        read_rotary_scaling(text, key, &decoder->rotary_scaling);
    else if (strcmp(type, "default") != 0 && strcmp(type, "mrope") != 0)
        vl_field_fault(text, key, "has the type %s; only default, mrope and llama3 are supported", type);
    if (decoder->rotary_base < 1)
        vl_field_fault(text, "rope_theta", "must be 1 or more");
    if (decoder->rotary_share > 0)
        read_rotary_share(text, rope, decoder);
    else if (decoder->head_size % 2 != 0)
        vl_field_fault(text, "num_attention_heads", "gives heads of %d, which is odd", decoder->head_size);

    int32_t *sections = decoder->rotary_sections;
    if (sections[0] == 0) {
        sections[0] = decoder->head_size / 2;
        return;
    }
    vl_layer_list list =
        vl_field_list(rope, "mrope_section", (vl_layer_list){3, {sections[0], sections[1], sections[2]}});
    memcpy(sections, list.items, sizeof decoder->rotary_sections);
    /* Interleaved sections are only upper bounds: time takes the frequencies that they leave. */
    int64_t pairs = vl_rotary_width(decoder) / 2, listed = (int64_t)sections[0] + sections[1] + sections[2];
    if (list.count != 3 || (decoder->rotary_interleaved ? listed > VL_MAX_WIDTH : listed != pairs))
        vl_field_fault(text, key, "needs an mrope_section of three numbers that add up to %d, half a head",
                       (int)pairs);
}

static void read_layer_types(vl_fields text, vl_decoder_config *decoder)
{
    const json_t *types = vl_field(text, "layer_types");
    bool hybrid = decoder->delta_net.taps > 0;
    if (types && hybrid && json_array_size(types) != (size_t)decoder->layers)
        vl_field_fault(text, "layer_types", "must have an entry for each of the %d layers", decoder->layers);
    bool sliding = !types && vl_field_flag(text, "use_sliding_window", false) &&
                   vl_field_integer(text, "max_window_layers", 80, 0, INT32_MAX) < decoder->layers;
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *type = json_string_value(json_array_get(types, i));
        if (type && hybrid && strcmp(type, "linear_attention") == 0 && i < VL_MAX_LAYERS)
            decoder->mixers[i] = VL_DELTA_NET;
        else
            sliding |= !type || strcmp(type, "full_attention") != 0;
    }
    if (sliding)
        vl_field_fault(text, types ? "layer_types" : "use_sliding_window",
                       "asks for sliding windows in the decoder; only full %sattention is supported",
                       hybrid ? "or linear " : "");
}

static void read_size(vl_fields text, const char *key, int32_t max, int32_t *size)
{
    *size = vl_field_size(text, key, *size ? *size : VL_REQUIRED, max);
}

void vl_read_decoder(vl_fields root, vl_fields text, vl_decoder_config *decoder)
{
    read_size(text, "num_hidden_layers", VL_MAX_LAYERS, &decoder->layers);
    read_size(text, "hidden_size", VL_MAX_WIDTH, &decoder->width);
    read_size(text, "intermediate_size", VL_MAX_WIDTH, &decoder->mlp_width);
    read_size(text, "vocab_size", VL_MAX_VOCABULARY, &decoder->vocabulary);
    read_size(text, "num_attention_heads", VL_MAX_HEADS, &decoder->heads);
    if (!decoder->key_value_heads || json_is_null(json_object_get(text.object, "num_key_value_heads")))
        decoder->key_value_heads = decoder->heads;
    decoder->key_value_heads =
        vl_field_size(text, "num_key_value_heads", decoder->key_value_heads, VL_MAX_HEADS);
    if (!decoder->head_size)
        decoder->head_size = vl_head_size_of(text, "num_attention_heads", decoder->width, decoder->heads);
    decoder->head_size = vl_field_size(text, "head_dim", decoder->head_size, 1024);
    decoder->max_positions =
        vl_field_size(text, "max_position_embeddings", decoder->max_positions, INT32_MAX);
    decoder->norm_epsilon = vl_field_number(text, "rms_norm_eps", decoder->norm_epsilon);
    bool tied_outside = vl_field_flag(root, "tie_word_embeddings", false);
    decoder->tied_only_inside = !tied_outside && vl_field_flag(text, "tie_word_embeddings", false);
    decoder->tied_head = tied_outside || decoder->tied_only_inside;
    if (!decoder->qkv_bias)
        decoder->qkv_bias = decoder->output_bias = vl_field_flag(text, "attention_bias", false);
    if (decoder->heads % decoder->key_value_heads != 0)
        vl_field_fault(text, "num_key_value_heads", "is %d, which does not divide the %d heads",
                       decoder->key_value_heads, decoder->heads);
    read_rotary(text, decoder);
    vl_require_silu(text);
    refuse_dropout(text);
    read_layer_types(text, decoder);
}

void vl_read_experts(vl_fields text, vl_experts_config *experts)
{
    enum { MOST_EXPERTS = 1024, MOST_CHOSEN = 32 }; /* as in kernels/operations/routing.h */
    read_size(text, "num_local_experts", MOST_EXPERTS, &experts->count);
    read_size(text, "num_experts", MOST_EXPERTS, &experts->count);
    read_size(text, "num_experts_per_tok", MOST_CHOSEN, &experts->chosen);
    read_size(text, "moe_intermediate_size", VL_MAX_WIDTH, &experts->width);
    if (experts->chosen > experts->count)
        vl_field_fault(text, "num_experts_per_tok", "is %d, but there are only %d experts", experts->chosen,
                       experts->count);
}

int32_t vl_read_token(vl_fields fields, const char *key, int32_t fallback, const vl_model_config *config)
{
    int32_t id = (int32_t)vl_field_integer(fields, key, fallback, -1, INT32_MAX);
    if (id >= config->decoder.vocabulary)
        vl_field_fault(fields, key, "is %d, but there are only %d tokens", id, config->decoder.vocabulary);
    return id;
}

/* The score head */

void vl_score_head_read(vl_fields root, vl_score_head_config *head)
{
    const char *architecture = json_string_value(json_array_get(vl_field(root, "architectures"), 0));
    if (!architecture || !vl_ends_with(architecture, "ForSequenceClassification"))
        return;
    int32_t named = (int32_t)json_object_size(vl_field(root, "id2label"));
    head->outputs = named ? named : vl_field_size(root, "num_labels", 2, VL_MAX_ROWS);
    head->hidden_width = (int32_t)vl_field_integer(root, "mlp_head_hidden_dim", 0, 0, VL_MAX_WIDTH);
    head->dropout = vl_field_number(root, "mlp_head_dropout", 0);
}

void vl_score_head_write(const vl_score_head_config *head, const vl_strings *labels, json_t *file)
{
    const char *architecture = json_string_value(json_array_get(json_object_get(file, "architectures"), 0));
    const char *task = architecture ? strstr(architecture, "For") : NULL;
    json_t *renamed = json_sprintf("%.*sForSequenceClassification", task ? (int)(task - architecture) : 0,
                                   task ? architecture : "");
    json_object_set_new(file, "architectures", json_pack("[o]", renamed));

    bool named = labels && labels->count == (size_t)head->outputs;
    if (named || json_object_size(json_object_get(file, "id2label")) != (size_t)head->outputs) {
        json_t *names = json_object(), *numbers = json_object();
        for (int32_t i = 0; i < head->outputs; i++) {
            char number[16], fallback[32];
            snprintf(number, sizeof number, "%d", i);
            snprintf(fallback, sizeof fallback, "LABEL_%d", i);
            json_object_set_new(names, number, json_string(named ? labels->items[i] : fallback));
            json_object_set_new(numbers, named ? labels->items[i] : fallback, json_integer(i));
        }
        json_object_set_new(file, "id2label", names);
        json_object_set_new(file, "label2id", numbers);
    }
    json_object_set_new(file, "problem_type",
                        json_string(head->outputs == 1 ? "regression" : "single_label_classification"));
    json_object_set_new(file, "mlp_head_hidden_dim", json_integer(head->hidden_width));
    json_object_set_new(file, "mlp_head_dropout", json_real(head->dropout));
}

vl_status vl_score_head_labels(const char *folder, const char *adapter, vl_strings *labels, vl_error *err)
{
    vl_model_documents documents = {0};
    vl_status status = vl_documents_read(folder, adapter, &documents, err);
    const json_t *names = json_object_get(documents.files[VL_CONFIG_FILE], "id2label");
    for (size_t i = 0; i < json_object_size(names) && status == VL_OK; i++) {
        char key[24];
        snprintf(key, sizeof key, "%zu", i);
        const char *name = json_string_value(json_object_get(names, key));
        if (name)
            vl_strings_add(labels, name);
        else
            status = vl_fail(err, VL_BAD_DATA, "%s/config.json: id2label has no name for class %zu",
                             adapter && vl_folder_has(adapter, "config.json") ? adapter : folder, i);
    }
    vl_documents_free(&documents);
    return status;
}

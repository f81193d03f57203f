#include "shared/model/presets/presets.h"

#include <string.h>

json_t *vl_with_entries(json_t *object, json_t *more)
{
    json_object_update(object, more);
    json_decref(more);
    return object;
}

json_t *vl_stack_entries(const vl_stack_sizes *sizes)
{
    return json_pack("{s:i, s:i, s:i, s:i}", "num_hidden_layers", sizes->layers, "hidden_size", sizes->width,
                     "intermediate_size", sizes->mlp_width, "num_attention_heads", sizes->heads);
}

json_t *vl_decoder_entries(const vl_preset *preset, int max_positions, int begin, int end)
{
    return vl_with_entries(vl_stack_entries(&preset->decoder),
                           json_pack("{s:i, s:i, s:i, s:s, s:f, s:b, s:i, s:i}", "num_key_value_heads",
                                     preset->key_value_heads, "vocab_size", preset->vocabulary,
                                     "max_position_embeddings", max_positions, "hidden_act", "silu",
                                     "rms_norm_eps", 1e-6, "tie_word_embeddings", preset->tied,
                                     "bos_token_id", begin, "eos_token_id", end));
}

json_t *vl_root_entries(const vl_preset *preset, const char *model_type, const char *architecture)
{
    return json_pack("{s:[s+], s:s, s:s, s:s, s:b}", "architectures", architecture,
                     "ForConditionalGeneration", "model_type", model_type, VL_PRESET_KEY, preset->name,
                     "torch_dtype", vl_preset_is_tiny(preset) ? "float32" : "bfloat16", "tie_word_embeddings",
                     preset->tied);
}

static const vl_family *find_preset(const char *name, vl_preset *found)
{
    for (size_t i = 0; name && vl_families[i]; i++)
        for (const vl_preset *preset = vl_families[i]->presets; preset->name; preset++)
            if (strcmp(name, preset->name) == 0) {
                *found = *preset;
                return vl_families[i];
            }
    return NULL;
}

static vl_status refuse_preset(const char *name, vl_error *err)
{
    vl_buffer names = {0};
    for (size_t i = 0; vl_families[i]; i++)
        for (const vl_preset *preset = vl_families[i]->presets; preset->name; preset++)
            vl_buffer_printf(&names, "%s%s", names.size ? ", " : "", preset->name);
    vl_error_set(err, VL_USAGE, "--preset %s is unknown; there are %s", name ? name : "", names.data);
    vl_buffer_free(&names);
    return VL_USAGE;
}

vl_status vl_preset_documents(const char *name, int32_t decoder_layers, int32_t tower_layers,
                              vl_model_documents *documents, vl_model_config *config, vl_error *err)
{
    vl_preset preset;
    const vl_family *family = find_preset(name, &preset);
    if (!family)
        return refuse_preset(name, err);
    preset.decoder.layers = decoder_layers ? decoder_layers : preset.decoder.layers;
    preset.tower.layers = tower_layers ? tower_layers : preset.tower.layers;
    VL_TRY(family->describe_preset(family, &preset, documents, err));
    return vl_model_config_parse(documents, config, err);
}

vl_status vl_preset_config(const char *name, vl_model_config *config, vl_error *err)
{
    vl_model_documents documents = {0};
    vl_status status = vl_preset_documents(name, 0, 0, &documents, config, err);
    vl_documents_free(&documents);
    return status;
}

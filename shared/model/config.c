#include "shared/files/files.h"
#include "shared/model/family.h"
#include "shared/model/sections.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
    tokens->padding_row = vl_read_token(text, "pad_token_id", -1, config);
    /* The outer one may be a default of transformers' that lies outside the vocabulary. */
    int64_t outer = vl_field_integer(root, "pad_token_id", -1, -1, INT32_MAX);
    tokens->padding =
        vl_read_token(text, "pad_token_id", outer < config->decoder.vocabulary ? (int32_t)outer : -1, config);
    add_end_tokens(text, config);
    add_end_tokens(root, config);
}

static vl_dtype read_dtype(vl_fields root, vl_fields text)
{
    const char *name = vl_field_text(text, "dtype", vl_field_text(text, "torch_dtype", "float32"));
    name = vl_field_text(root, "dtype", vl_field_text(root, "torch_dtype", name));
    return strcmp(name, "bfloat16") == 0 ? VL_BF16 : strcmp(name, "float16") == 0 ? VL_F16 : VL_F32;
}

static const vl_family *find_family(vl_fields root)
{
    const char *type = vl_field_text(root, "model_type", "missing");
    for (size_t i = 0; vl_families[i]; i++)
        if (strcmp(type, vl_families[i]->model_type) == 0)
            return vl_families[i];
    vl_field_fault(root, "model_type", "is %s; supported are", type);
    for (size_t i = 0; vl_families[i]; i++) {
        size_t used = strlen(root.err->message);
        snprintf(root.err->message + used, sizeof root.err->message - used, "%s %s", i ? "," : "",
                 vl_families[i]->model_type);
    }
    return NULL;
}

static void read_config(vl_fields root, vl_model_config *config)
{
    const vl_family *found = find_family(root);
    if (!found)
        return;
    vl_fields text = {vl_field(root, "text_config"), "text_config.", root.err};
    if (!text.object)
        text = root;
    if (vl_field(root, "quantization_config"))
        vl_field_fault(
            root, "quantization_config",
            "marks quantised weights, which cannot be trained; use the original model with --bits");
    *config = (vl_model_config){found, read_dtype(root, text), .tokens = {-1, -1, -1, -1, -1}};
    found->read(root, text, config);
    read_tokens(root, text, config);
    vl_score_head_read(root, &config->score_head);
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
    return config->family->read_processor(documents, config, err);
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

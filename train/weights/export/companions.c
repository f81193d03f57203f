#include "shared/files/files.h"
#include "shared/model/carried.h"
#include "shared/model/family.h"
#include "shared/model/sections.h"
#include "shared/text/tokenizer.h"
#include "shared/text/tokenizers/byte_level.h"
#include "train/weights/export/parts.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    const vl_export_settings *settings;
    const vl_model_config *config;
    size_t added_count;
    const char *chat_template;        /* NULL: leave it */
    int32_t end_token, padding_token; /* -1: leave it */
} changes;

static void append_added_names(const changes *change, json_t *list)
{
    for (size_t i = 0; i < change->added_count; i++)
        json_array_append_new(list, json_string(change->settings->added_tokens->items[i]));
}

static void edit_special_tokens(const changes *change, json_t *file)
{
    append_added_names(change, json_object_get(file, "additional_special_tokens"));
    append_added_names(change, json_object_get(file, "extra_special_tokens"));
    if (change->settings->end_token)
        json_object_set_new(file, "eos_token", json_string(change->settings->end_token));
}

static void edit_tokenizer_config(const changes *change, json_t *file, bool lists_tokens)
{
    edit_special_tokens(change, file);
    if (change->chat_template && json_object_get(file, "chat_template"))
        json_object_set_new(file, "chat_template", json_string(change->chat_template));
    if (lists_tokens && change->added_count && !json_object_get(file, "added_tokens_decoder"))
        json_object_set_new(file, "added_tokens_decoder", json_object());
    for (size_t i = 0; i < change->added_count; i++) {
        char id[24];
        snprintf(id, sizeof id, "%zu", (size_t)change->config->first_added_token + i);
        json_object_set_new(json_object_get(file, "added_tokens_decoder"), id,
                            vl_special_token_entry(change->settings->added_tokens->items[i]));
    }
}

/* The tokenizers library numbers added tokens by their order, so those that only tokenizer_config.json has
 * must join the list before the new ones. */
static void edit_tokenizer(const changes *change, json_t *file, const json_t *tokenizer_config)
{
    if (!json_is_array(json_object_get(file, "added_tokens")))
        json_object_set_new(file, "added_tokens", json_array());
    json_t *list = json_object_get(file, "added_tokens");
    const json_t *last = json_object_get(json_array_get(list, json_array_size(list) - 1), "id");
    json_int_t first = change->config->first_added_token;
    for (json_int_t id = last ? json_integer_value(last) + 1 : 0;
         id < first + (json_int_t)change->added_count; id++) {
        char key[24];
        snprintf(key, sizeof key, "%lld", id);
        json_t *entry =
            id >= first
                ? vl_special_token_entry(change->settings->added_tokens->items[id - first])
                : json_copy(json_object_get(json_object_get(tokenizer_config, "added_tokens_decoder"), key));
        json_object_set_new(entry, "id", json_integer(id));
        json_array_append_new(list, entry);
    }
}

static vl_status edit_text_files(const changes *change, const char *folder, vl_error *err)
{
    enum { TOKENIZER, CONFIG, SPECIAL, ADDED, TEMPLATE, FILES };
    static const char *const names[FILES] = {"tokenizer.json", "tokenizer_config.json",
                                             "special_tokens_map.json", "added_tokens.json",
                                             "chat_template.json"};
    json_t *files[FILES] = {0};
    vl_status status = VL_OK;
    for (int i = change->added_count ? TOKENIZER : CONFIG; i < FILES && status == VL_OK; i++)
        status = vl_json_read_in(folder, names[i], &files[i], err);
    if (!files[CONFIG])
        files[CONFIG] = json_object();
    if (files[TOKENIZER])
        edit_tokenizer(change, files[TOKENIZER], files[CONFIG]);
    /* A new list in tokenizer_config.json would hide added_tokens.json from transformers. */
    edit_tokenizer_config(change, files[CONFIG], !files[TOKENIZER] && !files[ADDED]);
    edit_special_tokens(change, files[SPECIAL]);
    for (size_t i = 0; i < change->added_count; i++)
        json_object_set_new(files[ADDED], change->settings->added_tokens->items[i],
                            json_integer(change->config->first_added_token + (json_int_t)i));
    if (change->chat_template)
        json_object_set_new(files[TEMPLATE], "chat_template", json_string(change->chat_template));
    for (int i = 0; i < FILES; i++) {
        if (files[i] && status == VL_OK)
            status = vl_json_write_in(folder, names[i], files[i], err);
        json_decref(files[i]);
    }
    return status;
}

static vl_status write_text_files(const changes *change, const vl_companions *source, const char *folder,
                                  vl_error *err)
{
    for (size_t i = 0; i < source->texts.count; i++) {
        const vl_text_file *file = &source->texts.items[i];
        VL_TRY(vl_file_write_in(folder, file->name, file->content.data, file->content.size, err));
    }
    const char *template = change->chat_template;
    if (template)
        VL_TRY(vl_file_write_in(folder, "chat_template.jinja", template, strlen(template), err));
    if (change->added_count || change->settings->end_token || template)
        return edit_text_files(change, folder, err);
    return VL_OK;
}

static const char *template_of(const vl_export *export)
{
    return export->settings.chat_template ? export->settings.chat_template
                                          : export->companions->chat_template;
}

static bool differs(const char *template, const char *other)
{
    return template && (!other || strcmp(template, other) != 0);
}

const char *vl_export_new_template(const vl_export *export)
{
    return differs(template_of(export), export->companions->base_template) ? template_of(export) : NULL;
}

/* NULL if the source's files will do as they are. */
static const char *template_to_write(const vl_export *export)
{
    const vl_companions *source = export->companions;
    bool stays = source->hold_template && !vl_export_new_template(export) &&
                 !differs(template_of(export), source->chat_template);
    return stays ? NULL : template_of(export);
}

/* Sets a key of the decoder wherever the file's layout has it. Takes `value`. */
static void set_in_both(json_t *file, const char *key, json_t *value, bool even_if_absent)
{
    json_t *text = json_object_get(file, "text_config");
    if (json_object_get(text, key))
        json_object_set(text, key, value);
    if (json_object_get(file, key) || (even_if_absent && !json_object_get(text, key)))
        json_object_set(file, key, value);
    json_decref(value);
}

static void edit_documents(const changes *change, vl_model_documents *documents)
{
    const vl_export_settings *settings = change->settings;
    const vl_model_config *config = change->config;
    json_t *file = documents->files[VL_CONFIG_FILE];
    json_object_del(file, VL_PRESET_KEY);
    set_in_both(file, "vocab_size", json_integer(config->decoder.vocabulary), true);
    set_in_both(file, "tie_word_embeddings", json_boolean(config->decoder.tied_head), false);
    if (config->decoder.tied_head) /* where every family looks for it in transformers 5 */
        json_object_set_new(file, "tie_word_embeddings", json_true());
    if (change->end_token >= 0) {
        set_in_both(file, "eos_token_id", json_pack("[i]", change->end_token), true);
        json_object_set_new(documents->files[VL_GENERATION_FILE], "eos_token_id",
                            json_pack("[i]", change->end_token));
    }
    if (config->score_head.outputs)
        vl_score_head_write(&config->score_head, settings->labels, file);
    if (change->padding_token >= 0) {
        json_object_set_new(file, "pad_token_id", json_integer(change->padding_token));
        set_in_both(file, "pad_token_id", json_integer(change->padding_token), false);
    }
    vl_media_settings media =
        settings->data ? vl_media_settings_of(settings->data, config) : (vl_media_settings){0};
    if (config->family->record_media)
        config->family->record_media(documents, config, &media);
    if (settings->data)
        vl_carried_flags_write(settings->data, documents);
    if (change->chat_template) /* one here would hide the template's own files */
        json_object_del(documents->files[VL_PROCESSOR_FILE], "chat_template");
}

/* transformers converts the tensors to the type that the configuration names, or that a section of it does.
 */
static void state_float32(json_t *section)
{
    const char *key;
    json_t *value;
    json_object_foreach (section, key, value)
        if (strcmp(key, "dtype") == 0 || strcmp(key, "torch_dtype") == 0)
            json_string_set(value, "float32");
        else if (vl_ends_with(key, "_config"))
            state_float32(value);
}

/* Reads the ids from the tokenizer as it was exported. */
static vl_status find_tokens(changes *change, const char *folder, vl_error *err)
{
    const char *end_token = change->settings->end_token;
    bool needs_padding = change->config->score_head.outputs && change->config->tokens.padding < 0;
    if (!end_token && !needs_padding)
        return VL_OK;
    vl_tokenizer *tokenizer;
    VL_TRY(vl_tokenizer_open(folder, &tokenizer, err));
    change->end_token = end_token ? vl_tokenizer_find(tokenizer, end_token) : -1;
    change->padding_token = needs_padding ? vl_tokenizer_find(tokenizer, "<|endoftext|>") : -1;
    vl_tokenizer_close(tokenizer);
    if (end_token && change->end_token < 0)
        return vl_fail(err, VL_BAD_DATA, "the end token %s is not in the tokenizer", end_token);
    return VL_OK;
}

vl_status vl_export_companions(const vl_export *export, const char *folder, vl_error *err)
{
    const vl_load_request *request = vl_loader_request(export->loader);
    const vl_strings *added = export->settings.added_tokens;
    changes change = {
        &export->settings, request->config, added ? added->count : 0, template_to_write(export), -1, -1};
    VL_TRY(write_text_files(&change, export->companions, folder, err));
    VL_TRY(find_tokens(&change, folder, err));

    vl_model_documents documents = {0};
    for (vl_document i = 0; i < VL_DOCUMENTS; i++)
        documents.files[i] = json_deep_copy(export->companions->documents.files[i]);
    edit_documents(&change, &documents);
    if (export->settings.float32 && !vl_export_is_adapter(export)) {
        json_object_set_new(documents.files[VL_CONFIG_FILE], "dtype", json_string("float32"));
        state_float32(documents.files[VL_CONFIG_FILE]);
    }
    /* With config.json, transformers takes an adapter's folder for a whole model. One with a score head needs
     * it all the same, since nothing else describes the head. */
    if (vl_export_is_adapter(export) && !request->config->score_head.outputs) {
        json_decref(documents.files[VL_CONFIG_FILE]);
        documents.files[VL_CONFIG_FILE] = NULL;
    }
    vl_status status = vl_documents_write(&documents, folder, err);
    vl_documents_free(&documents);
    return status;
}

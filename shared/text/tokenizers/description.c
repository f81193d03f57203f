#include "shared/text/tokenizers/description.h"

#include "shared/files/files.h"
#include "shared/text/tokenizers/byte_level.h"

#include <stdlib.h>
#include <string.h>

/* The classes */

json_t *vl_byte_level_step(bool cuts)
{
    return json_pack("{s:s, s:b, s:b, s:b}", "type", "ByteLevel", "add_prefix_space", false, "trim_offsets",
                     false, "use_regex", cuts);
}

static json_t *split_then_bytes(const char *pattern)
{
    return json_pack("{s:s, s:[{s:s, s:{s:s}, s:s, s:b}, o]}", "type", "Sequence", "pretokenizers", "type",
                     "Split", "pattern", "Regex", pattern, "behavior", "Isolated", "invert", false,
                     vl_byte_level_step(false));
}

json_t *vl_qwen_pre_tokenizer(void)
{
    return split_then_bytes(
        "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|"
        "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+");
}

/* Qwen3.5's, which keeps combining marks with their letters. */
static json_t *marks_pre_tokenizer(void)
{
    return split_then_bytes("(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}|"
                            " ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+");
}

/* With or without "Fast" after it. */
static bool has_class(const json_t *settings, const char *name)
{
    const char *class = json_string_value(json_object_get(settings, "tokenizer_class"));
    return class && vl_starts_with(class, name);
}

/* vocab.json and merges.txt do not say how text is normalised and cut, so the class does. */
static vl_status describe_class(const json_t *settings, json_t *description, vl_error *err)
{
    const char *class = json_string_value(json_object_get(settings, "tokenizer_class"));
    if (json_is_true(json_object_get(settings, "add_prefix_space")))
        return vl_fail(err, VL_BAD_DATA, "add_prefix_space is not supported");
    if (has_class(settings, "GPT2Tokenizer")) {
        json_object_set_new(description, "pre_tokenizer", vl_byte_level_step(true));
        return VL_OK;
    }
    bool keeps_marks = has_class(settings, "Qwen3_5Tokenizer");
    if (class && !keeps_marks && !has_class(settings, "Qwen2Tokenizer"))
        return vl_fail(err, VL_BAD_DATA,
                       "the class %s needs a tokenizer.json, which transformers' save_pretrained() writes",
                       class);
    json_object_set_new(description, "normalizer", json_pack("{s:s}", "type", "NFC"));
    json_object_set_new(description, "pre_tokenizer",
                        keeps_marks ? marks_pre_tokenizer() : vl_qwen_pre_tokenizer());
    return VL_OK;
}

/* transformers' GPT2Tokenizer never cuts at digits, whatever tokenizer.json says. The library uses that class
 * wherever it is named, except under the one processor whose checkpoints it knows to name it wrongly. */
static void follow_class(const json_t *settings, json_t *description)
{
    if (!has_class(settings, "GPT2Tokenizer") ||
        vl_json_has_text(settings, "processor_class", "SmolVLMProcessor"))
        return;
    json_t *steps = json_object_get(json_object_get(description, "pre_tokenizer"), "pretokenizers");
    for (size_t i = json_array_size(steps); i > 0; i--)
        if (vl_json_has_text(json_array_get(steps, i - 1), "type", "Digits"))
            json_array_remove(steps, i - 1);
}

/* vocab.json and merges.txt */

/* A line that is not UTF-8 becomes a null, which is then refused by its number. */
static vl_status read_merges(const char *folder, json_t *model, vl_error *err)
{
    char *path = vl_path_join(folder, "merges.txt");
    vl_buffer file = {0};
    vl_status status = vl_file_read(path, VL_GIB, &file, err);
    json_t *merges = json_array();
    for (size_t at = 0; status == VL_OK && at < file.size; at++) {
        size_t size = strcspn(file.data + at, "\r\n");
        if (size && !vl_starts_with(file.data + at, "#version")) {
            json_t *merge = json_stringn(file.data + at, size);
            json_array_append_new(merges, merge ? merge : json_null());
        }
        at += size;
    }
    json_object_set_new(model, "merges", merges);
    vl_buffer_free(&file);
    free(path);
    return status;
}

/* A token is named by its text, or by an object with that as its content. Either may stand in a list. */
static void gather_names(const json_t *value, json_t *names)
{
    const char *name = json_string_value(json_is_object(value) ? json_object_get(value, "content") : value);
    if (name)
        json_object_set_new(names, name, json_true());
    for (size_t i = 0; i < json_array_size(value); i++)
        gather_names(json_array_get(value, i), names);
}

static void gather_special_names(const json_t *file, json_t *names)
{
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)file, key, value)
        if (vl_ends_with(key, "_token") || vl_ends_with(key, "_special_tokens"))
            gather_names(value, names);
}

static void list_token(json_t *list, const char *text, json_t *id, bool special)
{
    json_t *entry = vl_special_token_entry(text);
    json_object_set(entry, "id", id);
    json_object_set_new(entry, "special", json_boolean(special));
    json_object_set_new(entry, "normalized", json_boolean(!special));
    json_array_append_new(list, entry);
}

/* For folders from before tokenizer_config.json listed the added tokens. */
static vl_status read_added_tokens(const char *folder, const json_t *settings, const json_t *vocabulary,
                                   json_t *list, vl_error *err)
{
    json_t *special = json_object(), *map = NULL, *added = NULL, *value;
    vl_status status = vl_json_read_in(folder, "special_tokens_map.json", &map, err);
    if (status == VL_OK)
        status = vl_json_read_in(folder, "added_tokens.json", &added, err);
    gather_special_names(settings, special);
    gather_special_names(map, special);
    const char *text;
    json_object_foreach (special, text, value)
        if (json_object_get(vocabulary, text))
            list_token(list, text, json_object_get(vocabulary, text), true);
    json_object_foreach (added, text, value)
        list_token(list, text, value, json_object_get(special, text) != NULL);
    json_decref(special);
    json_decref(map);
    json_decref(added);
    return status;
}

static vl_status read_parts(const char *folder, const json_t *settings, json_t *description, vl_error *err)
{
    json_t *vocabulary;
    VL_TRY(vl_json_read_in(folder, "vocab.json", &vocabulary, err));
    if (!vocabulary)
        return vl_fail(
            err, VL_BAD_DATA,
            "%s: there is no tokenizer.json, no tokenizer.model, and no vocab.json with merges.txt", folder);
    json_t *model = json_pack("{s:s, s:o}", "type", "BPE", "vocab", vocabulary), *added = json_array();
    json_object_set_new(description, "model", model);
    json_object_set_new(description, "added_tokens", added);
    if (describe_class(settings, description, err) != VL_OK)
        return vl_error_locate(err, "%s/tokenizer_config.json", folder);
    VL_TRY(read_merges(folder, model, err));
    return json_object_get(settings, "added_tokens_decoder")
               ? VL_OK
               : read_added_tokens(folder, settings, vocabulary, added, err);
}

vl_status vl_tokenizer_describe(const char *folder, const json_t *settings, json_t **description,
                                const char **source, vl_error *err)
{
    *source = "tokenizer.json";
    VL_TRY(vl_json_read_in(folder, *source, description, err));
    if (*description) {
        follow_class(settings, *description);
        return VL_OK;
    }
    *source = "{vocab.json,merges.txt,added_tokens.json}";
    *description = json_object();
    vl_status status = read_parts(folder, settings, *description, err);
    if (status != VL_OK)
        json_decref(*description);
    return status;
}

#include "shared/text/chat_files.h"

#include "shared/files/files.h"
#include "shared/files/json.h"

#include <stdlib.h>
#include <string.h>

/* The entry is a text, or a list of named ones. */
static const char *default_template(const json_t *entry)
{
    for (size_t i = 0; i < json_array_size(entry); i++) {
        const json_t *named = json_array_get(entry, i);
        const char *name = json_string_value(json_object_get(named, "name"));
        if (name && strcmp(name, "default") == 0)
            return json_string_value(json_object_get(named, "template"));
    }
    return json_string_value(entry);
}

static vl_status read_template(const char *path, char **text, vl_error *err)
{
    if (!vl_ends_with(path, ".json")) {
        vl_buffer content = {0};
        vl_status status = vl_file_read(path, VL_MIB, &content, err);
        if (status == VL_OK && content.size && memchr(content.data, 0, content.size))
            status = vl_fail(err, VL_BAD_DATA, "%s: it is not text", path);
        if (status == VL_OK)
            *text = vl_duplicate(content.data, content.size);
        vl_buffer_free(&content);
        return status;
    }
    json_t *file;
    VL_TRY(vl_json_read(path, &file, err));
    const char *found = default_template(json_object_get(file, "chat_template"));
    *text = found ? vl_copy_text(found) : NULL;
    json_decref(file);
    return VL_OK;
}

vl_status vl_chat_template_file_read(const char *path, char **text, vl_error *err)
{
    VL_TRY(read_template(path, text, err));
    return *text ? VL_OK : vl_fail(err, VL_BAD_DATA, "%s: it has no \"chat_template\"", path);
}

static vl_status read_if_present(const char *folder, const char *name, char **text, vl_error *err)
{
    char *path = vl_path_join(folder, name);
    *text = NULL;
    vl_status status = vl_is_file(path) ? read_template(path, text, err) : VL_OK;
    free(path);
    return status;
}

vl_status vl_chat_template_read(const char *folder, char **text, vl_error *err)
{
    static const char *const names[] = {"processor_config.json", "chat_template.json", "chat_template.jinja",
                                        "tokenizer_config.json"};
    *text = NULL;
    for (size_t i = 0; i < VL_COUNT(names) && !*text; i++)
        VL_TRY(read_if_present(folder, names[i], text, err));
    return VL_OK;
}

void vl_chat_templates_compare(const char *folder, vl_strings *warnings)
{
    char *used, *hidden;
    read_if_present(folder, "chat_template.json", &used, &(vl_error){0});
    read_if_present(folder, "chat_template.jinja", &hidden, &(vl_error){0});
    if (used && hidden && strcmp(used, hidden) != 0)
        vl_strings_add(warnings,
                       "the checkpoint's chat_template.json and chat_template.jinja differ; training uses "
                       "the first, as transformers' processor does, unless --chat_template names the second");
    free(used);
    free(hidden);
}

/* A token is its text, or an object with that as its "content". */
static void gather_tokens(json_t *entries, json_t *tokens)
{
    const char *name;
    json_t *entry;
    json_object_foreach (entries, name, entry) {
        json_t *text = json_is_object(entry) ? json_object_get(entry, "content") : entry;
        if (vl_ends_with(name, "_token") && json_is_string(text))
            json_object_set(tokens, name, text);
    }
}

vl_status vl_special_tokens_read(const char *folder, json_t **out, vl_error *err)
{
    static const char *const names[] = {"special_tokens_map.json", "tokenizer_config.json"};
    vl_status status = VL_OK;
    *out = json_object();
    for (size_t i = 0; i < VL_COUNT(names) && status == VL_OK; i++) {
        json_t *file;
        status = vl_json_read_in(folder, names[i], &file, err);
        gather_tokens(json_object_get(file, "extra_special_tokens"), *out);
        gather_tokens(file, *out);
        json_decref(file);
    }
    return status;
}

#include "shared/files/files.h"
#include "shared/files/json.h"
#include "shared/text/tokenizer.h"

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
    if (vl_ends_with(path, ".jinja")) {
        vl_buffer content = {0};
        vl_status status = vl_file_read(path, VL_MIB, &content, err);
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

vl_status vl_chat_template_read(const char *folder, char **text, vl_error *err)
{
    static const char *const names[] = {"chat_template.jinja", "chat_template.json", "tokenizer_config.json"};
    vl_status status = VL_OK;
    *text = NULL;
    for (size_t i = 0; i < VL_COUNT(names) && status == VL_OK && !*text; i++) {
        char *path = vl_path_join(folder, names[i]);
        if (vl_is_file(path))
            status = read_template(path, text, err);
        free(path);
    }
    return status;
}

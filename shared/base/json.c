#include "shared/base/json.h"

#include "shared/base/files.h"

#include <stdlib.h>

vl_status vl_json_read(const char *path, json_t **out, vl_error *err)
{
    vl_buffer text = {0};
    *out = NULL;
    vl_status status = vl_file_read(path, VL_GIB, &text, err);
    if (status == VL_OK) {
        size_t mark = vl_starts_with(text.data, "\xef\xbb\xbf") ? 3 : 0;
        json_error_t problem;
        json_t *value = json_loadb(text.data + mark, text.size - mark, JSON_ALLOW_NUL, &problem);
        if (!value)
            status = vl_fail(err, VL_BAD_DATA, "%s:%d: malformed JSON: %s", path, problem.line, problem.text);
        else if (!json_is_object(value))
            status = vl_fail(err, VL_BAD_DATA, "%s: expected a JSON object", path);
        else
            *out = json_incref(value);
        json_decref(value);
    }
    vl_buffer_free(&text);
    return status;
}

vl_status vl_json_write(const char *path, const json_t *value, vl_error *err)
{
    char *dumped = json_dumps(value, JSON_INDENT(2));
    if (!dumped)
        return vl_fail(err, VL_FAILED, "%s: the content cannot be written as JSON", path);
    vl_buffer text = {0};
    vl_buffer_printf(&text, "%s\n", dumped);
    vl_status status = vl_file_write(path, text.data, text.size, err);
    vl_buffer_free(&text);
    free(dumped);
    return status;
}

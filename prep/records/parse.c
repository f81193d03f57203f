#include "prep/records/parse.h"

#include "shared/files/json.h"

#include <inttypes.h>
#include <string.h>

vl_status vl_record_parse(const char *text, size_t size, int64_t first_line, json_t **out, vl_error *err)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf"; /* joining files leaves one on a later line */
    if (size >= strlen(byte_order_mark) && memcmp(text, byte_order_mark, strlen(byte_order_mark)) == 0) {
        text += strlen(byte_order_mark);
        size -= strlen(byte_order_mark);
    }
    if (vl_json_depth(text, size) > VL_RECORD_MAX_DEPTH)
        return vl_fail(err, VL_BAD_DATA, "the JSON is nested deeper than the limit of %d",
                       VL_RECORD_MAX_DEPTH);

    json_error_t fault;
    *out = vl_json_parse(text, size, &fault);
    if (*out)
        return VL_OK;
    if (fault.line > 1)
        return vl_fail(err, VL_BAD_DATA, "malformed JSON on line %" PRId64 ": %s",
                       first_line + fault.line - 1, fault.text);
    return vl_fail(err, VL_BAD_DATA, "malformed JSON at the record's character %d: %s", fault.column,
                   fault.text);
}

json_t *vl_member(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

json_t *vl_either_member(const json_t *object, const char *key, const char *other_key)
{
    json_t *value = vl_member(object, key);
    return value ? value : vl_member(object, other_key);
}

#include "prep/records/formats/chat.h"

#include "prep/records/fields.h"

typedef vl_status item_reader(json_t *item, json_t **out, vl_error *err);

static vl_status read_items(json_t *value, item_reader *read_item, json_t **out, vl_error *err)
{
    if (!json_is_array(value))
        return read_item(value, out, err);
    for (size_t i = 0; i < json_array_size(value); i++)
        VL_TRY(read_item(json_array_get(value, i), out, err));
    return VL_OK;
}

static vl_status read_any_form(json_t *value, const char *what, item_reader *read_item, json_t **out,
                               vl_error *err)
{
    if (!json_is_string(value))
        return value ? read_items(value, read_item, out, err) : VL_OK;
    if (!json_string_length(value))
        return VL_OK;
    json_t *parsed;
    if (vl_record_parse(json_string_value(value), json_string_length(value), 1, &parsed, err) != VL_OK)
        return vl_error_locate(err, "in the text of %s", what);
    vl_status status = read_items(parsed, read_item, out, err);
    json_decref(parsed);
    return status;
}

static void append(json_t **list, json_t *item)
{
    if (!*list)
        *list = json_array();
    json_array_append_new(*list, item);
}

static vl_status read_declaration(json_t *tool, json_t **declarations, vl_error *err)
{
    if (!json_is_object(tool) || vl_holds_blob(tool))
        return vl_fail(err, VL_BAD_DATA, "each of \"tools\" must be an object");
    append(declarations, json_incref(tool));
    return VL_OK;
}

static vl_status read_call(json_t *call, json_t **calls, vl_error *err)
{
    json_t *function = vl_member(call, "function") ? vl_member(call, "function") : call;
    json_t *name = vl_member(function, "name"), *arguments = vl_member(function, "arguments");
    if (!json_is_string(name))
        return vl_fail(err, VL_BAD_DATA, "a tool call has no \"name\"");
    if (vl_holds_blob(call))
        return vl_fail(err, VL_BAD_DATA, "a tool call holds bytes, not text");
    append(calls,
           json_pack("{s:O*, s:s, s:{s:O, s:o}}", "id", vl_member(call, "id"), "type", "function", "function",
                     "name", name, "arguments", arguments ? json_incref(arguments) : json_object()));
    return VL_OK;
}

vl_status vl_tools_read(json_t *value, json_t **declarations, vl_error *err)
{
    return read_any_form(value, "\"tools\"", read_declaration, declarations, err);
}

vl_status vl_tool_calls_read(json_t *value, json_t **calls, vl_error *err)
{
    return read_any_form(value, "a tool call", read_call, calls, err);
}

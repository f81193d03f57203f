#include "prep/records/formats/tools.h"

#include "prep/records/parse.h"
#include "shared/text/json_text.h"

typedef vl_status item_reader(json_t *item, vl_strings *out, vl_error *err);

static vl_status read_items(json_t *value, item_reader *read_item, vl_strings *out, vl_error *err)
{
    if (!json_is_array(value))
        return read_item(value, out, err);
    for (size_t i = 0; i < json_array_size(value); i++)
        VL_TRY(read_item(json_array_get(value, i), out, err));
    return VL_OK;
}

static vl_status read_any_form(json_t *value, const char *what, item_reader *read_item, vl_strings *out,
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

static vl_status read_declaration(json_t *tool, vl_strings *declarations, vl_error *err)
{
    if (!json_is_object(tool))
        return vl_fail(err, VL_BAD_DATA, "each of \"tools\" must be an object");
    vl_buffer text = {0};
    vl_json_append(&text, tool);
    vl_strings_take(declarations, text.data);
    return VL_OK;
}

static vl_status read_call(json_t *call, vl_strings *calls, vl_error *err)
{
    if (vl_member(call, "function"))
        call = vl_member(call, "function");
    json_t *name = vl_member(call, "name"), *arguments = vl_member(call, "arguments");
    if (!json_is_string(name))
        return vl_fail(err, VL_BAD_DATA, "a tool call has no \"name\"");
    vl_buffer text = {0};
    vl_buffer_printf(&text, "{\"name\": \"%s\", \"arguments\": ", json_string_value(name));
    if (!arguments || json_is_string(arguments))
        vl_buffer_append_text(&text, arguments ? json_string_value(arguments) : "{}");
    else
        vl_json_append(&text, arguments);
    vl_buffer_append_text(&text, "}");
    vl_strings_take(calls, text.data);
    return VL_OK;
}

vl_status vl_tools_read(json_t *value, vl_strings *declarations, vl_error *err)
{
    return read_any_form(value, "\"tools\"", read_declaration, declarations, err);
}

vl_status vl_tool_calls_read(json_t *value, vl_strings *calls, vl_error *err)
{
    return read_any_form(value, "a tool call", read_call, calls, err);
}

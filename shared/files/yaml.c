#include "shared/files/yaml.h"

#include "shared/files/files.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

enum { MAX_BYTES = 16 * VL_MIB, MAX_DEPTH = 64, MAX_VALUES = 1000000 };

typedef struct {
    const char *path;
    bool (*is_typed)(const char *key);
    bool typed; /* the value in hand */
    yaml_document_t document;
    int64_t values; /* aliases can make a small file expand without bound */
    vl_error *err;
} reader;

static json_t *convert(reader *self, int index, int depth);

static json_t *refuse(reader *self, const yaml_node_t *node, const char *why)
{
    vl_error_set(self->err, VL_BAD_DATA, "%s:%zu: %s", self->path, node->start_mark.line + 1, why);
    return NULL;
}

static json_t *convert_scalar(const yaml_node_t *node, bool typed)
{
    const char *text = (const char *)node->data.scalar.value;
    bool plain = node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
    if (plain && (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0))
        return json_null();
    if (!plain || !typed)
        return json_string(text);
    if (strcasecmp(text, "true") == 0 || strcasecmp(text, "false") == 0)
        return json_boolean(strcasecmp(text, "true") == 0);
    char *end = NULL;
    double number = strtod(text, &end);
    if (*end || !isfinite(number))
        return json_string(text);
    json_int_t whole = strtoll(text, &end, 10);
    return *end ? json_real(number) : json_integer(whole);
}

static json_t *convert_list(reader *self, const yaml_node_t *node, int depth)
{
    json_t *list = json_array();
    for (yaml_node_item_t *item = node->data.sequence.items.start; item < node->data.sequence.items.top;
         item++) {
        if (json_array_append_new(list, convert(self, *item, depth + 1)) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

static json_t *convert_map(reader *self, const yaml_node_t *node, int depth)
{
    json_t *map = json_object();
    for (yaml_node_pair_t *pair = node->data.mapping.pairs.start; pair < node->data.mapping.pairs.top;
         pair++) {
        const yaml_node_t *key = yaml_document_get_node(&self->document, pair->key);
        if (depth == 0 && key->type == YAML_SCALAR_NODE)
            self->typed = self->is_typed && self->is_typed((const char *)key->data.scalar.value);
        json_t *value = key->type == YAML_SCALAR_NODE ? convert(self, pair->value, depth + 1)
                                                      : refuse(self, key, "a key must be plain text");
        if (!value) {
            json_decref(map);
            return NULL;
        }
        const char *name = (const char *)key->data.scalar.value;
        bool merges = strcmp(name, "<<") == 0;
        if (merges && json_is_array(value))
            for (size_t i = 0; i < json_array_size(value); i++)
                json_object_update_missing(map, json_array_get(value, i));
        else if (!merges || json_object_update_missing(map, value) != 0)
            json_object_set(map, name, value);
        json_decref(value);
    }
    return map;
}

static json_t *convert(reader *self, int index, int depth)
{
    const yaml_node_t *node = yaml_document_get_node(&self->document, index);
    if (depth > MAX_DEPTH)
        return refuse(self, node, "nested more than 64 levels deep");
    if (++self->values > MAX_VALUES)
        return refuse(self, node, "expands to more than a million values");
    if (node->type == YAML_SEQUENCE_NODE)
        return convert_list(self, node, depth);
    if (node->type == YAML_MAPPING_NODE)
        return convert_map(self, node, depth);
    return convert_scalar(node, self->typed);
}

static vl_status convert_document(reader *self, json_t **out)
{
    const yaml_node_t *root = yaml_document_get_root_node(&self->document);
    if (root && root->type != YAML_MAPPING_NODE)
        return vl_fail(self->err, VL_BAD_DATA, "%s: expected lines of the form `key: value`", self->path);
    *out = root ? convert(self, 1, 0) : json_object();
    return *out ? VL_OK : VL_BAD_DATA;
}

static void start_parser(yaml_parser_t *parser, const vl_buffer *text)
{
    yaml_parser_initialize(parser);
    yaml_parser_set_input_string(parser, (const unsigned char *)(text->data ? text->data : ""), text->size);
}

static vl_status refuse_syntax(reader *self, const yaml_parser_t *parser)
{
    return vl_fail(self->err, VL_BAD_DATA, "%s:%zu: not valid YAML: %s", self->path,
                   parser->problem_mark.line + 1, parser->problem ? parser->problem : "out of memory");
}

/* libyaml takes time by the square of the depth, so the depth is judged before a document is built. */
static vl_status check_outline(reader *self, const vl_buffer *text)
{
    yaml_parser_t parser;
    start_parser(&parser, text);
    vl_status status = VL_OK;
    int depth = 0, documents = 0;
    for (yaml_event_type_t type = YAML_NO_EVENT; status == VL_OK && type != YAML_STREAM_END_EVENT;) {
        yaml_event_t event;
        if (!yaml_parser_parse(&parser, &event)) {
            status = refuse_syntax(self, &parser);
            break;
        }
        type = event.type;
        documents += type == YAML_DOCUMENT_START_EVENT;
        depth += type == YAML_MAPPING_START_EVENT || type == YAML_SEQUENCE_START_EVENT;
        depth -= type == YAML_MAPPING_END_EVENT || type == YAML_SEQUENCE_END_EVENT;
        size_t line = event.start_mark.line + 1;
        if (depth > MAX_DEPTH + 1)
            status =
                vl_fail(self->err, VL_BAD_DATA, "%s:%zu: nested more than 64 levels deep", self->path, line);
        else if (documents > 1 && (depth > 0 || (type == YAML_SCALAR_EVENT && event.data.scalar.length)))
            status =
                vl_fail(self->err, VL_BAD_DATA,
                        "%s:%zu: a second YAML document begins here; remove the `---` above it to join them",
                        self->path, line);
        yaml_event_delete(&event);
    }
    yaml_parser_delete(&parser);
    return status;
}

static vl_status load(reader *self, const vl_buffer *text, json_t **out)
{
    VL_TRY(check_outline(self, text));
    yaml_parser_t parser;
    start_parser(&parser, text);
    vl_status status = yaml_parser_load(&parser, &self->document) ? convert_document(self, out)
                                                                  : refuse_syntax(self, &parser);
    yaml_document_delete(&self->document);
    yaml_parser_delete(&parser);
    return status;
}

/* JSON escapes an emoji as a pair of surrogates, which YAML forbids. jansson writes it as UTF-8. */
static void unescape_surrogates(vl_buffer *text)
{
    json_t *json = text->data && strcasestr(text->data, "\\ud")
                       ? vl_json_parse(text->data, text->size, &(json_error_t){0})
                       : NULL;
    if (!json)
        return;
    char *plain = json_dumps(json, JSON_ENCODE_ANY);
    vl_buffer_truncate(text, 0);
    vl_buffer_append_text(text, plain);
    free(plain);
    json_decref(json);
}

vl_status vl_yaml_read_typed(const char *path, bool (*is_typed)(const char *key), json_t **out, vl_error *err)
{
    vl_buffer text = {0};
    vl_status status = vl_file_read(path, MAX_BYTES, &text, err);
    if (status == VL_OK) {
        unescape_surrogates(&text);
        status = load(&(reader){.path = path, .is_typed = is_typed, .err = err}, &text, out);
    }
    vl_buffer_free(&text);
    return status;
}

vl_status vl_yaml_read(const char *path, json_t **out, vl_error *err)
{
    return vl_yaml_read_typed(path, NULL, out, err);
}

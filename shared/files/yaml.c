#include "shared/files/yaml.h"

#include "shared/files/files.h"

#include <string.h>
#include <yaml.h>

enum { MAX_BYTES = 16 * VL_MIB, MAX_DEPTH = 64, MAX_VALUES = 1000000 };

typedef struct {
    const char *path;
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

static json_t *convert_scalar(const yaml_node_t *node)
{
    const char *text = (const char *)node->data.scalar.value;
    bool plain = node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
    if (plain && (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0))
        return json_null();
    return json_string(text);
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
        json_t *value = key->type == YAML_SCALAR_NODE ? convert(self, pair->value, depth + 1)
                                                      : refuse(self, key, "a key must be plain text");
        if (!value) {
            json_decref(map);
            return NULL;
        }
        const char *name = (const char *)key->data.scalar.value;
        if (strcmp(name, "<<") == 0 && json_is_object(value))
            json_object_update_missing(map, value);
        else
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
    return convert_scalar(node);
}

static vl_status convert_document(reader *self, json_t **out)
{
    const yaml_node_t *root = yaml_document_get_root_node(&self->document);
    if (root && root->type != YAML_MAPPING_NODE)
        return vl_fail(self->err, VL_BAD_DATA, "%s: expected lines of the form `key: value`", self->path);
    *out = root ? convert(self, 1, 0) : json_object();
    return *out ? VL_OK : VL_BAD_DATA;
}

vl_status vl_yaml_read(const char *path, json_t **out, vl_error *err)
{
    vl_buffer text = {0};
    vl_status status = vl_file_read(path, MAX_BYTES, &text, err);
    if (status == VL_OK) {
        reader self = {.path = path, .err = err};
        yaml_parser_t parser;
        yaml_parser_initialize(&parser);
        yaml_parser_set_input_string(&parser, (const unsigned char *)(text.data ? text.data : ""), text.size);
        if (yaml_parser_load(&parser, &self.document)) {
            status = convert_document(&self, out);
            yaml_document_delete(&self.document);
        } else {
            status = vl_fail(err, VL_BAD_DATA, "%s:%zu: not valid YAML: %s", path,
                             parser.problem_mark.line + 1, parser.problem ? parser.problem : "out of memory");
        }
        yaml_parser_delete(&parser);
    }
    vl_buffer_free(&text);
    return status;
}

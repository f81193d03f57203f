#include "prep/records/containers/tar_fields.h"

#include "prep/records/columns.h"
#include "shared/data/listing.h"
#include "shared/files/files.h"
#include "shared/text/json_text.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define KEY_FIELD "__key__"

static bool has_extension(const char *name, const char *extension)
{
    const char *dot = strrchr(name, '.');
    return strcmp(dot ? dot + 1 : name, extension) == 0;
}

static vl_status parse_member(const char *bytes, size_t size, vl_record *record, json_t **value,
                              vl_error *err)
{
    if (size > VL_RECORD_MAX_BYTES)
        return vl_fail(err, VL_BAD_DATA, "it is over the limit of %d MiB", VL_RECORD_MAX_BYTES / VL_MIB);
    char *text = vl_duplicate(bytes, size);
    record->is_mended |= vl_mend_surrogates(text, size);
    vl_status status = vl_record_parse(text, size, 1, value, err);
    free(text);
    return status;
}

static vl_status read_value(const char *path, const char *name, const char *bytes, size_t size,
                            vl_record *record, json_t **value, vl_error *err)
{
    if (has_extension(name, "json") || (has_extension(name, "cls") && size && isdigit((unsigned char)*bytes)))
        return parse_member(bytes, size, record, value, err);
    bool is_medium = vl_names_a_picture(name) || vl_names_a_clip(name);
    *value = is_medium || memchr(bytes, 0, size) ? NULL : json_stringn(bytes, size);
    if (!*value && has_extension(name, "txt"))
        return vl_fail(err, VL_BAD_DATA, "the text is not UTF-8");
    if (!*value)
        *value = json_pack("{s:o, s:o}", "bytes", vl_blob(bytes, size), "path", vl_json_text(path));
    return VL_OK;
}

static vl_status add_value(json_t *fields, const char *name, json_t *value, vl_error *err)
{
    if (json_object_get(fields, name))
        return vl_fail(err, VL_BAD_DATA, "the record has the field \"%.100s\" twice", name);
    json_object_set(fields, name, value);
    return VL_OK;
}

vl_status vl_tar_add_field(const char *path, size_t key_size, const char *bytes, size_t size,
                           vl_record *record, vl_error *err)
{
    char *key = vl_duplicate(path, key_size), *name = vl_copy_text(path + key_size + 1);
    for (char *at = name; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    json_object_set_new(record->fields, KEY_FIELD, vl_json_text(key));
    json_t *value = NULL, *valid_name = vl_json_text(name);
    vl_status status = read_value(path, name, bytes, size, record, &value, err);
    if (status == VL_OK)
        status = add_value(record->fields, json_string_value(valid_name), value, err);
    json_decref(valid_name);
    json_decref(value);
    free(name);
    free(key);
    return status;
}

void vl_tar_open_json(json_t *fields)
{
    json_t *own = json_incref(json_object_get(fields, "json"));
    if (json_is_object(own)) {
        json_object_del(fields, "json");
        json_object_update_missing(fields, own);
    }
    json_decref(own);
}

/* Arranging */

static void rename_field(json_t *fields, const char *name, const char *new_name)
{
    if (!vl_member(fields, name) || vl_member(fields, new_name))
        return;
    json_object_set(fields, new_name, vl_member(fields, name));
    json_object_del(fields, name);
}

/* The member that a reference names by its field or by its file. */
static const char *member_named(json_t *members, const char *reference)
{
    const char *name;
    json_t *member;
    json_object_foreach (members, name, member)
        if (strcmp(reference, name) == 0 ||
            strcmp(vl_path_name(reference), vl_path_name(json_string_value(vl_member(member, "path")))) == 0)
            return name;
    return NULL;
}

/* Returns what stands for `value`, and removes the members that it names from `fields`. */
static json_t *with_members(json_t *value, bool names_media, json_t *members, json_t *fields)
{
    static const char *const keys[] = {"image", "images", "image_url", "video", "videos", "video_url", NULL};
    const char *name =
        names_media && json_is_string(value) ? member_named(members, json_string_value(value)) : NULL;
    if (name) {
        json_object_del(fields, name);
        return json_object_get(members, name);
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        json_array_set(value, i, with_members(json_array_get(value, i), names_media, members, fields));
    if (vl_member(value, "bytes"))
        return value;
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at)) {
        const char *key = json_object_iter_key(at);
        bool is_address = (names_media || vl_member(value, "type")) &&
                          (strcmp(key, "url") == 0 || strcmp(key, "path") == 0);
        json_object_iter_set(
            value, at,
            with_members(json_object_iter_value(at), is_address || vl_is_one_of(key, keys), members, fields));
    }
    return value;
}

static int in_natural_order(const void *first, const void *second)
{
    return strverscmp(*(char *const *)first, *(char *const *)second);
}

/* Members that nothing names become the record's list. They also replace as many paths, which then tell only
 * where the files came from. */
static void list_members(json_t *fields, json_t *members, bool (*is_of_kind)(const char *), const char *one,
                         const char *many)
{
    vl_strings names = {0};
    for (void *at = json_object_iter(members); at; at = json_object_iter_next(members, at))
        if (is_of_kind(json_object_iter_key(at)) && json_object_get(fields, json_object_iter_key(at)))
            vl_strings_add(&names, json_object_iter_key(at));
    json_t *listed = vl_is_empty(vl_member(fields, many)) ? vl_member(fields, one) : vl_member(fields, many);
    size_t count = json_is_array(listed) ? json_array_size(listed) : !vl_is_empty(listed);
    if (names.count && (!count || (count == names.count && !vl_holds_blob(listed)))) {
        qsort(names.items, names.count, sizeof *names.items, in_natural_order);
        json_object_del(fields, one);
        json_object_set_new(fields, many, json_array());
        for (size_t i = 0; i < names.count; i++) {
            json_array_append(json_object_get(fields, many), json_object_get(members, names.items[i]));
            json_object_del(fields, names.items[i]);
        }
    }
    vl_strings_free(&names);
}

void vl_tar_arrange(json_t *fields)
{
    json_t *before = json_copy(fields), *members = json_object(), *others = json_object(), *value;
    const char *name;
    json_object_foreach (before, name, value) {
        const char *dot = strrchr(name, '.');
        if (vl_blob_bytes(vl_member(value, "bytes")) && (vl_names_a_picture(name) || vl_names_a_clip(name))) {
            json_object_set(members, name, value);
        } else if (dot && vl_is_one_of(dot, (const char *const[]){".txt", ".json", ".cls", NULL})) {
            char *stem = vl_duplicate(name, (size_t)(dot - name));
            rename_field(fields, name, stem);
            if (strcmp(dot, ".txt") == 0)
                vl_type_text_field(fields, stem);
            free(stem);
        }
    }
    rename_field(fields, "cls", "label");
    rename_field(fields, KEY_FIELD, "id");
    json_object_del(fields, KEY_FIELD);
    if (vl_either_member(json_array_get(vl_member(fields, "json"), 0), "role", "from"))
        rename_field(fields, "json", "messages");

    /* In a copy, since members leave `fields` on the way. */
    json_object_update(others, fields);
    json_object_update_existing(fields, with_members(others, false, members, fields));
    list_members(fields, members, vl_names_a_picture, "image", "images");
    list_members(fields, members, vl_names_a_clip, "video", "videos");
    json_decref(others);
    json_decref(members);
    json_decref(before);
}

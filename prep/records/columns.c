#include "prep/records/columns.h"

#include "shared/data/listing.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char *const our_names[] = {
    "messages",      "question",       "answer",   "answers", "system", "image",       "images",
    "video",         "videos",         "label",    "id",      "chosen", "rejected",    "tools",
    "objects",       "history",        "prompt",   "query",   "input",  "output",      "completion",
    "response",      "instruction",    "solution", "texts",   "text",   "video_start", "video_end",
    "conversations", "max_new_tokens", NULL};

const char *vl_known_name(const char *name)
{
    const char *const *known = our_names;
    while (*known && strcasecmp(*known, name) != 0)
        known++;
    return *known;
}

void vl_type_text_field(json_t *fields, const char *name)
{
    static const char *const typed[] = {"label",     "kto_tag",        "loss", "video_start",
                                        "video_end", "max_new_tokens", NULL};
    const char *text = json_string_value(vl_member(fields, name));
    if (!text || !vl_is_one_of(name, typed))
        return;
    json_t *value = json_loads(text, JSON_DECODE_ANY, NULL);
    if (json_is_number(value) || json_is_boolean(value))
        json_object_set(fields, name, value);
    else if (strcasecmp(text, "true") == 0 || strcasecmp(text, "false") == 0)
        json_object_set_new(fields, name, json_boolean(strcasecmp(text, "true") == 0));
    json_decref(value);
}

static vl_status check_names(json_t *columns, vl_error *err)
{
    if (!json_is_object(columns) || json_object_size(columns) > VL_MAX_COLUMNS)
        return vl_fail(
            err, VL_USAGE,
            "--columns must be a JSON object of at most %d names, as in '{\"caption\": \"answer\"}'",
            VL_MAX_COLUMNS);
    const char *theirs;
    json_t *ours;
    json_object_foreach (columns, theirs, ours)
        if (!json_is_null(ours) &&
            !(json_is_string(ours) && vl_is_one_of(json_string_value(ours), our_names)))
            return vl_fail(
                err, VL_USAGE,
                "--columns gives \"%.100s\" a name that has no meaning here; the data's name comes "
                "first, and then one of messages, question, answer, system, image, images, video, "
                "videos, chosen, rejected, label and id, or null to drop the field",
                theirs);
    return VL_OK;
}

vl_status vl_columns_parse(const char *text, json_t **columns, vl_error *err)
{
    *columns = text ? json_loads(text, JSON_REJECT_DUPLICATES, NULL) : NULL;
    return text ? check_names(*columns, err) : VL_OK;
}

static void gather(json_t *renamed, const char *name, json_t *value)
{
    if (!json_object_get(renamed, name))
        json_object_set_new(renamed, name, json_array());
    json_t *list = json_object_get(renamed, name);
    if (json_is_array(value))
        json_array_extend(list, value);
    else
        json_array_append(list, value);
}

uint64_t vl_columns_apply(json_t *columns, json_t *fields)
{
    if (!columns)
        return 0;
    uint64_t found = 0, bit = 1;
    json_t *renamed = json_object();
    for (void *at = json_object_iter(columns); at; at = json_object_iter_next(columns, at), bit <<= 1) {
        const char *theirs = json_object_iter_key(at), *ours = json_string_value(json_object_iter_value(at));
        json_t *value = vl_member(fields, theirs);
        found |= value ? bit : 0;
        if (value && ours && (strcmp(ours, "images") == 0 || strcmp(ours, "videos") == 0))
            gather(renamed, ours, value);
        else if (value && ours && !json_object_get(renamed, ours))
            json_object_set(renamed, ours, value);
        else if (value && ours)
            continue; /* the name is taken, so the field stays, and is listed as unused */
        json_object_del(fields, theirs);
    }
    json_object_update(fields, renamed);
    json_decref(renamed);
    return found;
}

static char *name_for_files(const char *name, const json_t *value)
{
    static const char *const kinds[][2] = {{"image", "images"}, {"video", "videos"}};
    bool is_list = vl_ends_with(name, "file_names");
    const char *suffix = is_list ? "_file_names" : "_file_name";
    const char *first = json_string_value(json_is_array(value) ? json_array_get(value, 0) : value);
    if (strcmp(name, suffix + 1) == 0)
        return vl_copy_text(kinds[first && vl_names_a_clip(first)][is_list]);
    return vl_ends_with(name, suffix) ? vl_duplicate(name, strlen(name) - strlen(suffix)) : NULL;
}

void vl_columns_of_metadata(const json_t *columns, json_t *fields)
{
    json_t *before = json_copy(fields), *value;
    const char *name;
    json_object_foreach (before, name, value) {
        char *ours = json_object_get(columns, name) ? NULL : name_for_files(name, value);
        if (ours && !vl_member(fields, ours)) {
            json_object_set(fields, ours, value);
            json_object_del(fields, name);
        }
        free(ours);
    }
    json_decref(before);
}

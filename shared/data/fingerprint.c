#include "shared/data/fingerprint.h"

#include "shared/base/log.h"
#include "shared/data/listing.h"
#include "shared/files/files.h"
#include "shared/text/json_text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

static vl_fingerprint_field *find(const vl_fingerprint *fingerprint, const char *name)
{
    for (size_t i = 0; i < fingerprint->count; i++)
        if (strcmp(fingerprint->items[i].name, name) == 0)
            return &fingerprint->items[i];
    return NULL;
}

void vl_fingerprint_set(vl_fingerprint *fingerprint, const char *name, const char *format, ...)
{
    vl_buffer value = {0};
    va_list arguments;
    va_start(arguments, format);
    vl_buffer_vprintf(&value, format, arguments);
    va_end(arguments);

    vl_fingerprint_field *field = find(fingerprint, name);
    if (field) {
        free(field->value);
        field->value = value.data;
    } else {
        VL_PUSH(fingerprint, (vl_fingerprint_field){vl_copy_text(name), value.data});
    }
}

const char *vl_fingerprint_get(const vl_fingerprint *fingerprint, const char *name)
{
    const vl_fingerprint_field *field = find(fingerprint, name);
    return field ? field->value : NULL;
}

static bool shapes_samples(const char *option)
{
    /* Places, which differ between hosts, and choices that must never block a resume. */
    static const char *const others[] = {
        "data_path",    "eval_path",         "image_folder",     "eval_image_folder", "index_dir",
        "threads",      "allow_http",        "on_bad_record",    "max_bad_records",   "answers_optional",
        "results_path", "eval_results_path", "keep_media_paths", "chat_template",     NULL};
    return !vl_is_one_of(option, others);
}

static bool is_set(const json_t *value)
{
    return json_is_true(value) || json_number_value(value) != 0 || json_string_length(value) > 0 ||
           json_array_size(value) > 0;
}

void vl_fingerprint_add_options(vl_fingerprint *fingerprint, const vl_settings *settings)
{
    json_t *options = vl_settings_to_json(settings, VL_DATA_OPTIONS, VL_EVERY_OPTION), *value;
    const char *name;
    json_object_foreach (options, name, value) {
        if (!shapes_samples(name) || !is_set(value))
            continue;
        vl_buffer text = {0};
        if (json_is_string(value))
            vl_buffer_append_text(&text, json_string_value(value));
        else
            vl_json_append(&text, value);
        vl_fingerprint_set(fingerprint, name, "%s", text.data);
        vl_buffer_free(&text);
    }
    json_decref(options);
}

void vl_fingerprint_add_training_options(vl_fingerprint *fingerprint, const vl_settings *settings,
                                         vl_option_filter filter)
{
    json_t *values = vl_settings_to_json(settings, VL_TUNING_OPTIONS | VL_TRAINING_OPTIONS, filter);
    for (void *at = json_object_iter(values); at; at = json_object_iter_next(values, at)) {
        json_t *value = json_object_iter_value(at);
        char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
        vl_fingerprint_set(fingerprint, json_object_iter_key(at), "%s",
                           json_is_string(value) ? json_string_value(value) : text);
        free(text);
    }
    json_decref(values);
}

/* A folder's records are the names of its media. */
static vl_status hash_folder(const char *path, vl_split split, uint64_t *hash, vl_error *err)
{
    vl_listing media = {0};
    vl_status status = vl_listing_in_folder(path, split, &media, err);
    for (size_t i = 0; i < media.names.count; i++)
        *hash = XXH3_64bits_withSeed(media.names.items[i], strlen(media.names.items[i]), *hash);
    vl_strings_free(&media.names);
    return status;
}

vl_status vl_fingerprint_add_files(vl_fingerprint *fingerprint, const char *name, const vl_strings *paths,
                                   vl_split split, const char *index_dir, vl_error *err)
{
    uint64_t hash = 0;
    vl_status status = VL_OK;
    vl_progress *progress = vl_progress_start("Hashing", "files", (int64_t)paths->count);
    for (size_t i = 0; i < paths->count && status == VL_OK; i++) {
        const char *path = paths->items[i];
        status = vl_is_folder(path) ? hash_folder(path, split, &hash, err)
                                    : vl_data_file_hash(path, index_dir, &hash, err);
        vl_progress_add(progress, 1);
    }
    vl_progress_finish(progress);
    if (status == VL_OK && paths->count)
        vl_fingerprint_set(fingerprint, name, "%zu file%s with hash %016" PRIx64, paths->count,
                           vl_plural(paths->count), hash);
    return status;
}

static void append_difference(vl_buffer *out, const char *name, const char *first, const char *first_where,
                              const char *second, const char *second_where)
{
    if (first && second && strcmp(first, second) == 0)
        return;
    vl_buffer_printf(out, "%s%s is %.300s %s but %.300s %s", out->size ? ", and " : "", name,
                     first ? first : "not set", first_where, second ? second : "not set", second_where);
}

vl_status vl_fingerprint_compare(const vl_fingerprint *first, const char *first_where,
                                 const vl_fingerprint *second, const char *second_where, vl_error *err)
{
    vl_buffer differences = {0};
    for (size_t i = 0; i < first->count; i++) {
        const vl_fingerprint_field *field = &first->items[i];
        append_difference(&differences, field->name, field->value, first_where,
                          vl_fingerprint_get(second, field->name), second_where);
    }
    for (size_t i = 0; i < second->count; i++) {
        const vl_fingerprint_field *field = &second->items[i];
        if (!find(first, field->name))
            append_difference(&differences, field->name, NULL, first_where, field->value, second_where);
    }
    vl_status status = differences.size ? vl_fail(err, VL_FAILED, "%s", differences.data) : VL_OK;
    vl_buffer_free(&differences);
    return status;
}

json_t *vl_fingerprint_to_json(const vl_fingerprint *fingerprint)
{
    json_t *object = json_object();
    for (size_t i = 0; i < fingerprint->count; i++)
        json_object_set_new(object, fingerprint->items[i].name, vl_json_text(fingerprint->items[i].value));
    return object;
}

vl_status vl_fingerprint_from_json(json_t *json, vl_fingerprint *out, vl_error *err)
{
    enum { MAX_FIELDS = 1024 };
    *out = (vl_fingerprint){0};
    if (!json_is_object(json) || json_object_size(json) > MAX_FIELDS)
        return vl_fail(err, VL_BAD_DATA, "the fingerprint is missing or damaged");
    const char *name;
    json_t *value;
    json_object_foreach (json, name, value) {
        if (!json_is_string(value)) {
            vl_fingerprint_free(out);
            return vl_fail(err, VL_BAD_DATA, "the fingerprint's %s is not text", name);
        }
        vl_fingerprint_set(out, name, "%s", json_string_value(value));
    }
    return VL_OK;
}

void vl_fingerprint_free(vl_fingerprint *fingerprint)
{
    for (size_t i = 0; i < fingerprint->count; i++) {
        free(fingerprint->items[i].name);
        free(fingerprint->items[i].value);
    }
    free(fingerprint->items);
    *fingerprint = (vl_fingerprint){0};
}

/* Hashes of files */

enum { PIECE_BYTES = 256 * VL_KIB, REMEMBERED_FROM_BYTES = 4 * VL_MIB };

char *vl_index_folder(const char *index_dir)
{
    return index_dir ? vl_copy_text(index_dir) : vl_user_cache_folder("vltune/index");
}

static vl_status read_and_hash(const char *path, uint64_t *hash, vl_error *err)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return vl_fail_errno(err, "open", path);
    char *piece = vl_allocate_raw(PIECE_BYTES, 1);
    size_t size;
    do {
        size = fread(piece, 1, PIECE_BYTES, file);
        *hash = XXH3_64bits_withSeed(piece, size, *hash);
    } while (size == PIECE_BYTES);
    vl_status status = ferror(file) ? vl_fail_errno(err, "read", path) : VL_OK;
    free(piece);
    fclose(file);
    return status;
}

/* The device is left out, since hosts number a shared one differently. */
static char *memo_path(const char *folder, const struct stat *facts, uint64_t seed)
{
    int64_t key[] = {(int64_t)facts->st_ino, facts->st_size,        facts->st_mtim.tv_sec,
                     facts->st_mtim.tv_nsec, facts->st_ctim.tv_sec, facts->st_ctim.tv_nsec};
    return vl_format("%s/%016" PRIx64 ".hash", folder, (uint64_t)XXH3_64bits_withSeed(key, sizeof key, seed));
}

/* A memo only saves time, so no trouble with it is an error. */
vl_status vl_data_file_hash(const char *path, const char *index_dir, uint64_t *hash, vl_error *err)
{
    struct stat facts;
    if (stat(path, &facts) != 0 || facts.st_size < REMEMBERED_FROM_BYTES)
        return read_and_hash(path, hash, err);
    char *folder = vl_index_folder(index_dir), *memo = memo_path(folder, &facts, *hash);
    vl_buffer known = {0};
    vl_error ignored;
    vl_status status = VL_OK;
    if (vl_file_read(memo, sizeof *hash, &known, &ignored) == VL_OK && known.size == sizeof *hash)
        memcpy(hash, known.data, sizeof *hash);
    else if ((status = read_and_hash(path, hash, err)) == VL_OK && vl_folder_make(folder, &ignored) == VL_OK)
        vl_file_write(memo, hash, sizeof *hash, &ignored);
    vl_buffer_free(&known);
    free(memo);
    free(folder);
    return status;
}

/* A summary as JSON. One description serves both directions, so that they cannot drift apart. */
#include "shared/data/summary.h"
#include "shared/text/json_text.h"

enum { SUMMARY_VERSION = 1 };

/* An object that is being read or written. */
typedef struct {
    json_t *object;
    bool reading;
    const char **fault; /* the first key that could not be read */
} form;

static void refuse(form in, const char *key)
{
    if (!*in.fault)
        *in.fault = key;
}

static void number(form in, const char *key, int64_t *value, int64_t max)
{
    json_t *stored = json_object_get(in.object, key);
    if (!in.reading)
        json_object_set_new(in.object, key, json_integer(*value));
    else if (json_is_integer(stored) && json_integer_value(stored) >= 0 && json_integer_value(stored) <= max)
        *value = json_integer_value(stored);
    else
        refuse(in, key);
}

/* Returns the value: the one given when writing, the stored one when reading. */
static int32_t small(form in, const char *key, int64_t value, int32_t max)
{
    number(in, key, &value, max);
    return (int32_t)value;
}

static void text(form in, const char *key, char **value)
{
    json_t *stored = json_object_get(in.object, key);
    if (!in.reading)
        json_object_set_new(in.object, key, vl_json_text(*value ? *value : ""));
    else if (json_is_string(stored))
        *value = vl_copy_text(json_string_value(stored));
    else
        refuse(in, key);
}

static void optional_text(form in, const char *key, char **value)
{
    if (in.reading ? json_object_get(in.object, key) != NULL : *value != NULL)
        text(in, key, value);
}

static json_t *list(form in, const char *key)
{
    if (!in.reading)
        json_object_set_new(in.object, key, json_array());
    json_t *stored = json_object_get(in.object, key);
    if (!json_is_array(stored))
        refuse(in, key);
    return stored;
}

static void texts(form in, const char *key, vl_strings *values)
{
    json_t *stored = list(in, key);
    for (size_t i = 0; !in.reading && i < values->count; i++)
        json_array_append_new(stored, vl_json_text(values->items[i]));
    for (size_t i = 0; in.reading && i < json_array_size(stored); i++) {
        const char *value = json_string_value(json_array_get(stored, i));
        if (value)
            vl_strings_add(values, value);
        else
            refuse(in, key);
    }
}

/* An empty list is left out, so that the summary stays as the first release wrote it. */
static void optional_texts(form in, const char *key, vl_strings *values)
{
    if (in.reading ? json_object_get(in.object, key) != NULL : values->count > 0)
        texts(in, key, values);
}

static form member(form in, const char *key)
{
    if (!in.reading)
        json_object_set_new(in.object, key, json_object());
    return (form){json_object_get(in.object, key), in.reading, in.fault};
}

static form item(form in, json_t *array, size_t index)
{
    if (!in.reading)
        json_array_append_new(array, json_object());
    return (form){json_array_get(array, index), in.reading, in.fault};
}

static void limits_form(form in, vl_pack_limits *limits)
{
    limits->samples = small(in, "samples", limits->samples, 1);
    limits->tokens = small(in, "tokens", limits->tokens, INT32_MAX);
    limits->labels = small(in, "labels", limits->labels, limits->tokens);
    limits->patches = small(in, "patches", limits->patches, INT32_MAX);
}

static void split_form(form in, vl_split_summary *split)
{
    number(in, "samples", &split->samples, UINT32_MAX);
    number(in, "tokens", &split->tokens, INT64_MAX);
    number(in, "labels", &split->labels, INT64_MAX);
    limits_form(member(in, "median"), &split->median);
    limits_form(member(in, "largest"), &split->largest);
}

static void range_form(form in, vl_pixel_range *range)
{
    number(in, "min", &range->min, INT64_MAX);
    number(in, "max", &range->max, INT64_MAX);
}

static void tiling_form(form in, vl_tiling_config *tiling)
{
    tiling->longest_edge = small(in, "longest_edge", tiling->longest_edge, INT32_MAX);
    tiling->keeps_size = small(in, "keeps_size", tiling->keeps_size, 1);
    tiling->splits_images = small(in, "splits_images", tiling->splits_images, 1);
    tiling->video_longest_edge = small(in, "video_longest_edge", tiling->video_longest_edge, INT32_MAX);
    tiling->max_frames = small(in, "max_frames", tiling->max_frames, INT32_MAX);
    if (!in.reading)
        json_object_set_new(in.object, "fps", json_real(tiling->fps));
    tiling->fps = json_number_value(json_object_get(in.object, "fps"));
    if (tiling->max_frames && tiling->fps <= 0)
        refuse(in, "fps");
}

static void skipped_form(form in, vl_summary *summary)
{
    number(in, "skipped_count", &summary->skipped_count, summary->records);
    number(in, "bad_count", &summary->bad_count, summary->skipped_count);
    number(in, "overlong_count", &summary->overlong_count, summary->skipped_count);
    summary->skip_bad_records = small(in, "skip_bad_records", summary->skip_bad_records, 1);
    number(in, "max_bad_records", &summary->max_bad_records, INT64_MAX);

    json_t *stored = list(in, "skipped");
    if (in.reading) {
        summary->skipped.count = summary->skipped.capacity = json_array_size(stored);
        summary->skipped.items = vl_allocate(summary->skipped.count, sizeof(vl_skipped));
    }
    for (size_t i = 0; i < summary->skipped.count; i++) {
        form entry = item(in, stored, i);
        vl_skipped skipped = summary->skipped.items[i];
        number(entry, "record", &skipped.record, summary->records - 1);
        text(entry, "place", &skipped.place);
        text(entry, "cause", &skipped.cause);
        skipped.kind = (vl_skip_kind)small(entry, "kind", skipped.kind, VL_SKIP_BY_FORMAT);
        if (in.reading)
            summary->skipped.items[i] = skipped;
    }
}

static void classes_form(form in, vl_summary *summary)
{
    summary->task = (int)small(in, "task", summary->task, VL_TASKS - 1);
    texts(in, "classes", &summary->classes);
    json_t *stored = list(in, "class_counts");
    if (in.reading)
        summary->class_counts = vl_allocate(summary->classes.count, sizeof(int64_t));
    for (size_t i = 0; i < summary->classes.count; i++)
        number(item(in, stored, i), "samples", &summary->class_counts[i], UINT32_MAX);
}

static void summary_form(form in, vl_summary *summary)
{
    int64_t high = (int64_t)(summary->plan_hash >> 32), low = (int64_t)(summary->plan_hash & UINT32_MAX);
    number(in, "plan_hash_high", &high, UINT32_MAX);
    number(in, "plan_hash_low", &low, UINT32_MAX);
    summary->plan_hash = (uint64_t)high << 32 | (uint64_t)low;

    optional_text(in, "media_digest", &summary->media_digest);
    optional_text(in, "chat_template", &summary->chat_template);
    optional_text(in, "chat_template_kwargs", &summary->chat_template_kwargs);
    texts(in, "files", &summary->files);
    number(in, "records", &summary->records, UINT32_MAX);
    split_form(member(in, "train"), &summary->splits[VL_TRAIN_SPLIT]);
    split_form(member(in, "eval"), &summary->splits[VL_EVAL_SPLIT]);
    summary->has_images = small(in, "has_images", summary->has_images, 1);
    summary->has_videos = small(in, "has_videos", summary->has_videos, 1);
    summary->varies_by_epoch = small(in, "varies_by_epoch", summary->varies_by_epoch, 1);
    skipped_form(in, summary);
    classes_form(in, summary);
    texts(in, "added_tokens", &summary->added_tokens);
    summary->vocabulary = small(in, "vocabulary", summary->vocabulary, INT32_MAX);
    if (summary->added_tokens.count > (size_t)summary->vocabulary)
        refuse(in, "added_tokens");
    range_form(member(in, "image_pixels"), &summary->image_pixels);
    range_form(member(in, "video_pixels"), &summary->video_pixels);
    text(in, "pixel_source", &summary->pixel_source);
    if (in.reading ? json_object_get(in.object, "tiling") != NULL : summary->tiling.longest_edge != 0)
        tiling_form(member(in, "tiling"), &summary->tiling);
    optional_texts(in, "notes", &summary->notes);
    optional_texts(in, "folders", &summary->folders);
    texts(in, "warnings", &summary->warnings);
}

void vl_summary_write(const vl_summary *summary, vl_buffer *out)
{
    json_t *root = json_pack("{s:i, s:o}", "version", SUMMARY_VERSION, "fingerprint",
                             vl_fingerprint_to_json(&summary->fingerprint));
    const char *fault = NULL;
    vl_summary copy = *summary; /* the form assigns to its fields, and other threads may be reading them */
    summary_form((form){root, false, &fault}, &copy);
    vl_json_append(out, root);
    json_decref(root);
}

static vl_status read_root(json_t *root, vl_summary *out, vl_error *err)
{
    json_t *version = json_object_get(root, "version");
    if (!json_is_integer(version))
        return vl_fail(err, VL_BAD_DATA, "the data's summary is damaged");
    if (json_integer_value(version) != SUMMARY_VERSION)
        return vl_fail(err, VL_BAD_DATA,
                       "the data's summary has version %" JSON_INTEGER_FORMAT ", and this release reads %d",
                       json_integer_value(version), SUMMARY_VERSION);
    VL_TRY(vl_fingerprint_from_json(json_object_get(root, "fingerprint"), &out->fingerprint, err));
    const char *fault = NULL;
    summary_form((form){root, true, &fault}, out);
    return fault ? vl_fail(err, VL_BAD_DATA, "the data's summary is damaged at \"%s\"", fault) : VL_OK;
}

vl_status vl_summary_read(const char *text, size_t size, vl_summary *out, vl_error *err)
{
    *out = (vl_summary){0};
    json_t *root = json_loadb(text, size, 0, NULL);
    vl_status status = read_root(root, out, err);
    json_decref(root);
    if (status != VL_OK)
        vl_summary_free(out);
    return status;
}

void vl_skipped_append_line(const vl_skipped *skipped, vl_buffer *out)
{
    json_t *line = json_pack("{s:I, s:o, s:o}", "record", (json_int_t)skipped->record, "place",
                             vl_json_text(skipped->place), "cause", vl_json_text(skipped->cause));
    vl_json_append(out, line);
    vl_buffer_append_text(out, "\n");
    json_decref(line);
}

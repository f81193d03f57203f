#include "train/checkpoint/record.h"

#include "shared/files/files.h"
#include "shared/files/json.h"
#include "shared/model/checksum.h"
#include "train/checkpoint/folder.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

typedef struct {
    const char *name;
    enum { WHOLE, REAL, FLAG } type;
    size_t offset;
} field;

#define AT(name) offsetof(vl_run_record, name)

/* The plain values under the key "vltune". */
static const field fields[] = {
    {"step", WHOLE, AT(step)},
    {"total_steps", WHOLE, AT(total_steps)},
    {"updates", WHOLE, AT(updates)},
    {"media_updates", WHOLE, AT(media_updates)},
    {"epoch", WHOLE, AT(epoch)},
    {"samples", WHOLE, AT(samples)},
    {"epoch_samples", WHOLE, AT(epoch_samples)},
    {"nonfinite_steps", WHOLE, AT(nonfinite_steps)},
    {"unlogged_loss", REAL, AT(unlogged_loss.sum)},
    {"unlogged_loss_steps", WHOLE, AT(unlogged_loss.steps)},
    {"loss", REAL, AT(loss.sum)},
    {"loss_steps", WHOLE, AT(loss.steps)},
    {"tokens", WHOLE, AT(tokens)},
    {"flops", REAL, AT(flops)},
    {"seconds", REAL, AT(seconds)},
    {"evaluated_step", WHOLE, AT(evaluated_step)},
    {"best_step", WHOLE, AT(best_step)},
    {"best_metric", REAL, AT(best_metric)},
    {"stale_evaluations", WHOLE, AT(stale_evaluations)},
    {"ranks", WHOLE, AT(ranks)},
    {"zero_stage", WHOLE, AT(stage)},
    {"recomputation", WHOLE, AT(recomputation)},
    {"pack_samples", WHOLE, AT(pack_samples)},
    {"pack_tokens", WHOLE, AT(pack_tokens)},
    {"pack_labels", WHOLE, AT(pack_labels)},
    {"pack_patches", WHOLE, AT(pack_patches)},
    {"bf16_state", FLAG, AT(bf16_state)},
    {"resumable", FLAG, AT(resumable)},
    {"finished", FLAG, AT(finished)},
};

void vl_record_init(vl_run_record *record)
{
    *record = (vl_run_record){.evaluated_step = -1,
                              .unlogged_values = json_object(),
                              .history = json_array(),
                              .skipped = json_array()};
}

void vl_record_contents_free(vl_record_contents *contents)
{
    json_decref(contents->state);
    json_decref(contents->model);
    *contents = (vl_record_contents){0};
}

void vl_record_free(vl_run_record *record)
{
    vl_record_contents_free(&record->contents);
    json_decref(record->unlogged_values);
    json_decref(record->method_state);
    json_decref(record->history);
    json_decref(record->skipped);
    free(record->media_digest);
    vl_fingerprint_free(&record->settings);
    vl_fingerprint_free(&record->data);
    *record = (vl_run_record){0};
}

double vl_record_epochs(const vl_run_record *record)
{
    return (double)record->epoch + (double)record->samples / (double)VL_MAX(record->epoch_samples, 1);
}

void vl_record_set_plan(vl_run_record *record, const vl_memory_plan *plan)
{
    record->ranks = plan->state.ranks;
    record->stage = plan->state.stage;
    record->bf16_state = plan->state.state_dtype == VL_BF16;
    record->recomputation = plan->model.recomputation;
    record->pack_samples = plan->model.limits.samples;
    record->pack_tokens = plan->model.limits.tokens;
    record->pack_labels = plan->model.limits.labels;
    record->pack_patches = plan->model.limits.patches;
    record->planned_bytes = plan->total_bytes;
}

vl_pack_limits vl_record_limits(const vl_run_record *record)
{
    return (vl_pack_limits){(int32_t)record->pack_samples, (int32_t)record->pack_tokens,
                            (int32_t)record->pack_labels, (int32_t)record->pack_patches};
}

static json_t *own_keys(const vl_run_record *record)
{
    json_t *json = json_pack("{s:i}", "version", VL_RECORD_VERSION);
    for (const field *f = fields; f < fields + VL_COUNT(fields); f++) {
        const void *value = (const char *)record + f->offset;
        json_object_set_new(json, f->name,
                            f->type == WHOLE  ? json_integer(*(const int64_t *)value)
                            : f->type == REAL ? vl_json_number(*(const double *)value)
                                              : json_boolean(*(const bool *)value));
    }
    json_object_set_new(json, "settings", vl_fingerprint_to_json(&record->settings));
    json_object_set_new(json, "data", vl_fingerprint_to_json(&record->data));
    json_object_set_new(json, "media_digest", json_pack("s?", record->media_digest));
    json_object_set_new(json, "skipped", json_deep_copy(record->skipped));
    if (json_object_size(record->unlogged_values))
        json_object_set_new(json, "unlogged_values", json_deep_copy(record->unlogged_values));
    if (record->method_state)
        json_object_set_new(json, "method_state", json_deep_copy(record->method_state));
    return json;
}

static void add_best(json_t *json, const vl_run_record *record, const char *output_dir)
{
    bool has_best = record->best_step > 0;
    char *folder = vl_checkpoint_path(output_dir, record->best_step);
    bool saved = has_best && (record->best_step == record->step || vl_is_folder(folder));
    json_object_set_new(json, "best_metric", has_best ? vl_json_number(record->best_metric) : json_null());
    json_object_set_new(json, "best_global_step", has_best ? json_integer(record->best_step) : json_null());
    json_object_set_new(json, "best_model_checkpoint", saved ? json_string(folder) : json_null());
    free(folder);
}

json_t *vl_record_to_json(const vl_run_record *record, const vl_settings *settings)
{
    const char *run_name = settings->training.run_name;
    json_t *json = json_object();
    json_object_set_new(json, "run_name", run_name ? json_string(run_name) : json_null());
    json_object_set_new(json, "model_name_or_path", json_string(settings->model.model_name_or_path));
    json_object_set_new(json, "global_step", json_integer(record->step));
    json_object_set_new(json, "max_steps", json_integer(record->total_steps));
    json_object_set_new(json, "epoch", json_real(vl_record_epochs(record)));
    json_object_set_new(json, "num_input_tokens_seen", json_integer(record->tokens));
    json_object_set_new(json, "total_flos", vl_json_number(record->flops));
    json_object_set_new(json, "train_loss", vl_json_number(record->loss.sum / (double)record->loss.steps));
    json_object_set_new(json, "train_runtime", vl_json_number(record->seconds));
    json_object_set_new(json, "planned_memory_bytes", json_integer(record->planned_bytes));
    json_object_set_new(json, "peak_memory_bytes", json_integer(record->peak_bytes));
    json_object_set_new(json, "allocated_memory_bytes", json_integer(record->allocated_bytes));
    add_best(json, record, settings->training.output_dir);
    json_object_set_new(json, "log_history", json_deep_copy(record->history));
    json_object_set_new(json, "vltune", own_keys(record));
    return json;
}

/* Of values and not of text, since releases of jansson print a number differently. */
static uint64_t hash_json(json_t *json, uint64_t seed)
{
    if (json_is_string(json))
        return XXH3_64bits_withSeed(json_string_value(json), json_string_length(json), seed);
    uint64_t sum = json_is_true(json);
    if (json_is_number(json))
        memcpy(&sum, &(double){json_number_value(json)}, sizeof sum);
    for (size_t i = 0; i < json_array_size(json); i++)
        sum += hash_json(json_array_get(json, i), i);
    const char *key;
    json_t *value;
    json_object_foreach (json, key, value)
        sum += hash_json(value, XXH3_64bits(key, strlen(key)));
    return XXH3_64bits_withSeed(&sum, sizeof sum, seed);
}

/* Of a record that does not hold it. */
static json_t *checksum_of(json_t *json)
{
    uint64_t history = hash_json(json_object_get(json, "log_history"), 0);
    return vl_checksum_to_json(hash_json(json_object_get(json, "vltune"), history));
}

vl_status vl_record_write(json_t *json, const vl_record_contents *contents, const char *folder, vl_error *err)
{
    json_t *own = json_object_get(json, "vltune");
    json_object_set_new(own, "contents",
                        json_pack("{s:O*, s:O*}", "state", contents->state, "model", contents->model));
    json_object_set_new(own, "checksum", checksum_of(json));
    return vl_json_write_in(folder, VL_RECORD_FILE, json, err);
}

bool vl_record_exists(const char *folder)
{
    return vl_folder_has(folder, VL_RECORD_FILE);
}

static bool read_field(const json_t *json, const field *f, vl_run_record *record)
{
    void *value = (char *)record + f->offset;
    if (f->type == FLAG) {
        *(bool *)value = json_is_true(json);
        return json_is_boolean(json);
    }
    if (f->type == REAL) {
        *(double *)value = json_number_value(json);
        return json_is_number(json);
    }
    int64_t whole = *(int64_t *)value = json_integer_value(json);
    return json_is_integer(json) && whole >= (f->offset == AT(evaluated_step) ? -1 : 0) && whole < 1LL << 60;
}

static vl_status read_objects(json_t *list, const char *name, json_t *out, vl_error *err)
{
    bool valid = json_is_array(list);
    for (size_t i = 0; i < json_array_size(list); i++)
        valid = valid && json_is_object(json_array_get(list, i));
    if (!valid)
        return vl_fail(err, VL_BAD_DATA, "\"%s\" is not a list of objects", name);
    json_array_extend(out, list);
    return VL_OK;
}

static bool take_checksum(json_t *json, json_t *own)
{
    json_t *stored = json_incref(json_object_get(own, "checksum"));
    json_object_del(own, "checksum");
    json_t *found = checksum_of(json);
    bool right = json_equal(stored, found);
    json_decref(stored);
    json_decref(found);
    return right;
}

static vl_status from_json(json_t *json, vl_run_record *record, vl_error *err)
{
    json_t *own = json_object_get(json, "vltune");
    json_int_t version = json_integer_value(json_object_get(own, "version"));
    if (version < 1)
        return vl_fail(err, VL_FAILED,
                       "another trainer wrote this; to go on from its weights, give them as "
                       "--model_name_or_path, with a new --output_dir");
    if (version > VL_RECORD_VERSION)
        return vl_fail(err, VL_FAILED, "this has format version %lld, and this vltune reads up to %d",
                       (long long)version, VL_RECORD_VERSION);
    if (version > 1 && !take_checksum(json, own))
        return vl_fail(err, VL_BAD_DATA, "the checksum is wrong, so this is damaged or was edited");
    const json_t *contents = json_object_get(own, "contents");
    record->contents = (vl_record_contents){json_incref(json_object_get(contents, "state")),
                                            json_incref(json_object_get(contents, "model"))};
    for (const field *f = fields; f < fields + VL_COUNT(fields); f++)
        if (!read_field(json_object_get(own, f->name), f, record))
            return vl_fail(err, VL_BAD_DATA, "\"%s\" is missing or damaged", f->name);
    VL_TRY(read_objects(json_object_get(json, "log_history"), "log_history", record->history, err));
    json_object_update(record->unlogged_values, json_object_get(own, "unlogged_values"));
    record->method_state = json_incref(json_object_get(own, "method_state"));
    const char *digest = json_string_value(json_object_get(own, "media_digest"));
    record->media_digest = digest ? vl_copy_text(digest) : NULL;
    VL_TRY(read_objects(json_object_get(own, "skipped"), "skipped", record->skipped, err));
    VL_TRY(vl_fingerprint_from_json(json_object_get(own, "settings"), &record->settings, err));
    return vl_fingerprint_from_json(json_object_get(own, "data"), &record->data, err);
}

vl_status vl_record_read(const char *folder, vl_run_record *record, vl_error *err)
{
    vl_record_free(record);
    vl_record_init(record);
    char *path = vl_path_join(folder, VL_RECORD_FILE);
    json_t *json = NULL;
    vl_status status = vl_json_read(path, &json, err);
    if (status == VL_OK && from_json(json, record, err) != VL_OK)
        status = vl_error_locate(err, "%s", path);
    json_decref(json);
    free(path);
    return status;
}

static void add_comparable(vl_fingerprint *out, const vl_run_record *record, const vl_run_record *other)
{
    for (size_t i = 0; i < record->settings.count; i++) {
        const vl_fingerprint_field *setting = &record->settings.items[i];
        if (vl_fingerprint_get(&other->settings, setting->name))
            vl_fingerprint_set(out, setting->name, "%s", setting->value);
    }
    for (size_t i = 0; i < record->data.count; i++) {
        const vl_fingerprint_field *fact = &record->data.items[i];
        bool is_flag = !strchr(fact->name, ' ');
        if (is_flag || vl_fingerprint_get(&other->data, fact->name))
            vl_fingerprint_set(out, fact->name, "%s", fact->value);
    }
}

vl_status vl_record_compare(const vl_run_record *stored, const vl_run_record *current, vl_error *err)
{
    vl_fingerprint before = {0}, now = {0};
    add_comparable(&before, stored, current);
    add_comparable(&now, current, stored);
    vl_status status = vl_fingerprint_compare(&before, "there", &now, "now", err);
    vl_fingerprint_free(&before);
    vl_fingerprint_free(&now);
    return status;
}

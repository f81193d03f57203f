#include "train/inference/output.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/files/json.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

struct vl_output {
    FILE *file;
    const char *name;
    int64_t done, last_record; /* of what was there */
    int64_t whole_bytes;       /* up to the end of that record */
    int64_t next;              /* the ordinal that is due */
    json_t *waiting;           /* the lines of later samples, by ordinal */
};

/* The settings */

/* Some values of every tensor, since the folder of a model that was trained again keeps its name. */
static vl_status hash_weights(const vl_loader *loader, uint64_t *hash, vl_error *err)
{
    float values[256];
    size_t count;
    const vl_origin *origins = vl_loader_origins(loader, &count);
    for (size_t i = 0; i < count; i++) {
        int64_t elements = vl_piece_elements(origins[i].piece),
                taken = VL_MIN(elements, (int64_t)VL_COUNT(values));
        VL_TRY(vl_loader_read(loader, origins[i].piece, (elements - taken) / 2, taken, values, VL_F32, err));
        *hash = XXH3_64bits_withSeed(values, (size_t)taken * sizeof *values, *hash);
    }
    return VL_OK;
}

static vl_status describe(const vl_session *session, vl_fingerprint *out, vl_error *err)
{
    const vl_settings *settings = session->settings;
    const vl_fingerprint *data = &session->summary->fingerprint;
    for (size_t i = 0; i < data->count; i++)
        vl_fingerprint_set(out, data->items[i].name, "%s", data->items[i].value);
    vl_describe_generation(settings, out);
    char *metrics = vl_strings_join(&settings->training.metrics, ",");
    vl_fingerprint_set(out, "metrics", "%s", *metrics ? metrics : "none");
    free(metrics);
    vl_fingerprint_set(out, "num_return_sequences", "%" PRId64, settings->command.num_return_sequences);
    vl_fingerprint_set(out, "logprobs", "%s", settings->command.logprobs ? "true" : "false");
    vl_fingerprint_set(out, "output_format", "%s",
                       settings->command.output_format == VL_AS_RECORDS ? "records" : "answers");
    vl_fingerprint_set(out, "bits", "%" PRId64, settings->tuning.bits);
    vl_fingerprint_set(out, "quant_type", "%s", vl_quant_type_name(settings->tuning.quant_type));
    vl_fingerprint_set(out, "double_quant", "%s", settings->tuning.double_quant ? "true" : "false");
    if (settings->tuning.quantize_vision_tower)
        vl_fingerprint_set(out, "quantize_vision_tower", "true");
    vl_fingerprint_set(out, "fp8", "%s", settings->training.fp8 ? "true" : "false");
    uint64_t hash = 0;
    VL_TRY(hash_weights(session->loader, &hash, err));
    vl_fingerprint_set(out, "the weights' hash", "%016" PRIx64, hash);
    return VL_OK;
}

static vl_status compare_settings(const char *path, const vl_fingerprint *current, vl_error *err)
{
    json_t *json;
    VL_TRY(vl_json_read(path, &json, err));
    vl_fingerprint stored = {0};
    vl_status status = vl_fingerprint_from_json(json, &stored, err);
    if (status == VL_OK)
        status = vl_fingerprint_compare(&stored, "in the file", current, "here", err);
    vl_fingerprint_free(&stored);
    json_decref(json);
    return status;
}

static vl_status keep_settings(const vl_session *session, const vl_output *self, vl_error *err)
{
    char *folder = vl_path_folder(self->name),
         *path = vl_format("%s/.%s.settings", folder, vl_path_name(self->name));
    vl_fingerprint current = {0};
    vl_status status = describe(session, &current, err);
    if (status == VL_OK && (!self->done || session->settings->training.allow_changes)) {
        json_t *json = vl_fingerprint_to_json(&current);
        status = vl_json_write(path, json, err);
        json_decref(json);
    } else if (status == VL_OK && !vl_is_file(path)) {
        vl_warn("%s is missing, so nothing says whether %s was begun with these settings", path, self->name);
    } else if (status == VL_OK && compare_settings(path, &current, err) != VL_OK) {
        vl_error_locate(err, "%s has answers from another run", self->name);
        status = vl_error_advise(err, "remove it, name another file, or pass --allow_changes to continue it");
    }
    vl_fingerprint_free(&current);
    free(path);
    free(folder);
    return status;
}

/* The lines that are there */

/* Records that train as they are give their `index`, since a sample with a fault has no line among them. */
static bool count_line(vl_output *self, const char *text, size_t size, int32_t copies, int64_t end)
{
    json_t *line = json_loadb(text, size, JSON_ALLOW_NUL, NULL);
    json_int_t record = -1, index = self->done, sequence = 0;
    json_unpack(line, "{s:I, s?I, s?I}", "record", &record, "index", &index, "sequence", &sequence);
    json_decref(line);
    if (record < 0 || index < self->done || index == INT64_MAX || sequence >= copies)
        return false;
    if (sequence == copies - 1) {
        self->done = index + 1;
        self->last_record = record;
        self->whole_bytes = end;
    }
    return true;
}

/* A stopped run may have left a last line without its end. */
static bool could_begin_a_line(const char *text, size_t size)
{
    static const char start[] = "{\"record\": ";
    return memcmp(text, start, VL_MIN(size, strlen(start))) == 0;
}

static vl_status find_place(vl_output *self, int32_t copies, int64_t samples, vl_error *err)
{
    char *text = NULL;
    size_t capacity = 0;
    int64_t lines = 0, end = 0;
    bool is_ours = true;
    for (ssize_t size; is_ours && (size = getline(&text, &capacity, self->file)) > 0; lines++) {
        end += size;
        is_ours = text[size - 1] == '\n' ? count_line(self, text, (size_t)size, copies, end)
                                         : could_begin_a_line(text, (size_t)size);
    }
    free(text);
    if (ferror(self->file))
        return vl_fail_errno(err, "read", self->name);
    if (!is_ours)
        return vl_fail(err, VL_FAILED,
                       "%s:%" PRId64
                       ": this command would not write that line; remove the file, or name another",
                       self->name, lines);
    if (self->done > samples)
        return vl_fail(err, VL_FAILED,
                       "%s answers %" PRId64 " records, but the data has %" PRId64
                       "; remove the file, or name another",
                       self->name, self->done, samples);
    self->next = VL_MAX(self->done - 1, 0);
    return VL_OK;
}

static vl_status open_file(const vl_session *session, int32_t copies, vl_output *self, vl_error *err)
{
    char *folder = vl_path_folder(self->name);
    vl_status status = vl_folder_make(folder, err);
    free(folder);
    VL_TRY(status);
    struct stat kind;
    if (stat(self->name, &kind) == 0 && !S_ISREG(kind.st_mode))
        return vl_fail(
            err, VL_USAGE,
            "--output_file: %s is not a regular file; without the flag, answers go to standard output",
            self->name);
    if (!(self->file = fopen(self->name, "a+e")))
        return vl_fail_errno(err, "open", self->name);
    if (flock(fileno(self->file), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return vl_fail(err, VL_FAILED, "%s: another process is writing it", self->name);
    VL_TRY(find_place(self, copies, session->summary->splits[vl_inference_split(session)].samples, err));
    return keep_settings(session, self, err);
}

vl_status vl_output_open(const vl_session *session, int32_t copies, vl_output **out, vl_error *err)
{
    const char *path = session->settings->command.output_file;
    vl_output *self = *out = vl_allocate(1, sizeof *self);
    *self = (vl_output){path ? NULL : stdout, path ? path : "standard output", .waiting = json_object()};
    return path ? open_file(session, copies, self, err) : VL_OK;
}

void vl_output_close(vl_output *output)
{
    if (!output)
        return;
    if (output->file && output->file != stdout)
        fclose(output->file);
    json_decref(output->waiting);
    free(output);
}

int64_t vl_output_done(const vl_output *output)
{
    return output->done;
}

/* Writing */

static vl_status write_due(vl_output *self, vl_error *err)
{
    for (;; self->next++) {
        char key[24];
        snprintf(key, sizeof key, "%" PRId64, self->next);
        const json_t *lines = json_object_get(self->waiting, key);
        if (!lines)
            return fflush(self->file) == 0 && !ferror(self->file) ? VL_OK
                                                                  : vl_fail_errno(err, "write", self->name);
        if (self->next == self->done && self->file != stdout &&
            ftruncate(fileno(self->file), self->whole_bytes) != 0)
            return vl_fail_errno(err, "write", self->name);
        for (size_t i = 0; self->next >= self->done && i < json_array_size(lines); i++) {
            json_dumpf(json_array_get(lines, i), self->file, 0);
            putc('\n', self->file);
        }
        json_object_del(self->waiting, key);
    }
}

vl_status vl_output_add(vl_output *output, const vl_pack_entry *entry, json_t *lines, vl_error *err)
{
    char key[24];
    snprintf(key, sizeof key, "%" PRId64, entry->ordinal);
    json_object_set_new(output->waiting, key, lines);
    if (entry->ordinal == output->done - 1 && entry->sample.record != output->last_record)
        return vl_fail(err, VL_FAILED,
                       "%s ends with record %" PRId64 ", where this data has record %" PRId64
                       "; remove the file, or name another",
                       output->name, output->last_record, entry->sample.record);
    return write_due(output, err);
}

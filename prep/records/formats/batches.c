#include "prep/records/formats/batches.h"

#include "prep/records/fields.h"
#include "prep/records/remote.h"
#include "shared/base/log.h"
#include "shared/options/value.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const vl_data_file *file;
    vl_record_span span;
    bool is_usable, is_requested;
} result;

typedef struct {
    size_t first, end; /* its files: those of the results, then those of the requests */
    int64_t size;      /* the most requests with an answer to take; 0 takes all */
    json_t *places;    /* in `results`, by id */
    VL_LIST(result) results;
    int64_t answered;
    const vl_data_file *last_file; /* with the next: the last request within the size; NULL if all are */
    int64_t last_offset;
} source;

typedef struct {
    const vl_data_files *files;
    VL_LIST(source) sources;
} batches;

/* Files */

static vl_status add_files(const vl_data_options *options, const char *pattern, vl_split split,
                           bool has_results, vl_data_files *files, vl_error *err)
{
    vl_strings paths = {0};
    vl_status status = vl_data_paths(options, pattern, split, &paths, err);
    for (size_t i = 0; i < paths.count; i++)
        vl_data_files_add(files, paths.items[i], NULL, split)->is_companion = has_results;
    vl_strings_free(&paths);
    return status;
}

static vl_status list_split(const vl_data_options *options, vl_split split, vl_data_files *files,
                            vl_error *err)
{
    bool train = split == VL_TRAIN_SPLIT;
    const vl_strings *requests = train ? &options->data_path : &options->eval_path;
    const vl_strings *results = train ? &options->olmocr.results_path : &options->olmocr.eval_results_path;
    const vl_strings *sizes = train ? &options->olmocr.source_sizes : &options->olmocr.eval_source_sizes;
    if (results->count != requests->count || (sizes->count && sizes->count != requests->count))
        return vl_fail(err, VL_USAGE,
                       "each --%s_path needs one --%sresults_path, and one of --%ssource_sizes if any has; "
                       "quote patterns",
                       train ? "data" : "eval", train ? "" : "eval_", train ? "" : "eval_");
    for (size_t i = 0; i < requests->count; i++) {
        VL_TRY(add_files(options, results->items[i], split, true, files, err));
        VL_TRY(add_files(options, requests->items[i], split, false, files, err));
        if (!train && vl_strings_find(&options->data_path, requests->items[i]) >= 0)
            vl_warn("%s is both training and evaluation data", requests->items[i]);
    }
    return VL_OK;
}

vl_status vl_batches_list_files(const vl_data_options *options, vl_data_files *files, vl_error *err)
{
    if (options->data_weights.count)
        return vl_fail(err, VL_USAGE, "batches of requests take no --data_weights; see --source_sizes");
    VL_TRY(list_split(options, VL_TRAIN_SPLIT, files, err));
    return list_split(options, VL_EVAL_SPLIT, files, err);
}

/* Results */

static vl_status parse_at(const vl_data_file *file, vl_record_span span, json_t **out, vl_error *err)
{
    vl_record record = {0};
    vl_status status = file->container->read(file, span, &record, err);
    *out = record.fields;
    return status == VL_OK ? VL_OK : vl_error_locate(err, "%s:%u", file->path, span.line);
}

static json_t *answer_in(const json_t *line, const char **lack)
{
    json_t *choices = vl_member(vl_member(vl_member(line, "response"), "body"), "choices");
    json_t *answer = vl_member(vl_member(json_array_get(choices, 0), "message"), "content");
    const char *reason = json_string_value(vl_member(json_array_get(choices, 0), "finish_reason"));
    *lack = !json_is_string(answer)                  ? "its result holds no answer"
            : !reason || strcmp(reason, "stop") != 0 ? "its result's finish_reason is not \"stop\""
                                                     : NULL;
    return *lack ? NULL : answer;
}

/* The scan of one of a source's files. */
typedef struct {
    const vl_data_options *options;
    source *source;
    const vl_data_file *file;
    vl_error failure; /* the first */
} scan;

/* The request of a broken result is then listed as one without a result. */
static void refuse_result(scan *at, vl_error *err)
{
    if (err->status == VL_BAD_DATA && at->options->on_bad_record == VL_BAD_RECORD_SKIP)
        vl_warn("%s; this result is skipped", err->message);
    else if (at->failure.status == VL_OK)
        at->failure = *err;
}

static void add_result(void *context, vl_record_span span)
{
    scan *at = context;
    json_t *line = NULL;
    vl_error err;
    vl_status status = parse_at(at->file, span, &line, &err);
    const char *id = json_string_value(vl_member(line, "custom_id")), *lack;
    if (status == VL_OK && !id)
        status = vl_fail(&err, VL_BAD_DATA, "%s:%u: no \"custom_id\"", at->file->path, span.line);
    if (status == VL_OK) {
        json_object_set_new(at->source->places, id, json_integer((json_int_t)at->source->results.count));
        VL_PUSH(&at->source->results, (result){at->file, span, answer_in(line, &lack) != NULL});
    } else {
        refuse_result(at, &err);
    }
    json_decref(line);
}

static result *find_result(const source *from, const char *id)
{
    json_t *place = id ? json_object_get(from->places, id) : NULL;
    return place ? &from->results.items[json_integer_value(place)] : NULL;
}

/* Requests */

/* A request is megabytes of base64 that usually follow its id, so the head is tried first. */
static json_t *read_id(const vl_data_file *file, vl_record_span span, vl_error *err)
{
    enum { HEAD_BYTES = 1024 };
    static const char opening[] = "{\"custom_id\":";
    char head[HEAD_BYTES + 1] = "";
    json_t *id = NULL, *request = NULL;
    if (vl_data_file_read(file, head, VL_MIN(span.size, HEAD_BYTES), span.offset, err) == VL_OK &&
        vl_starts_with(head, opening))
        id = json_loads(head + strlen(opening), JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, NULL);
    if (!id && parse_at(file, span, &request, err) == VL_OK)
        id = json_incref(vl_member(request, "custom_id"));
    json_decref(request);
    return id;
}

/* A broken request is reported when it is read as a record. */
static void meet_request(void *context, vl_record_span span)
{
    scan *at = context;
    vl_error err = {0};
    json_t *id = read_id(at->file, span, &err);
    result *found = find_result(at->source, json_string_value(id));
    json_decref(id);
    if (err.status != VL_OK && err.status != VL_BAD_DATA && at->failure.status == VL_OK)
        at->failure = err;
    if (!found)
        return;
    found->is_requested = true;
    if (found->is_usable && ++at->source->answered == at->source->size) {
        at->source->last_file = at->file;
        at->source->last_offset = span.offset;
    }
}

/* Joining */

static vl_status report_strays(const source *joined, const vl_data_file *requests, vl_error *err)
{
    size_t strays = 0;
    const char *first_id = NULL;
    for (void *at = json_object_iter(joined->places); at; at = json_object_iter_next(joined->places, at))
        if (!find_result(joined, json_object_iter_key(at))->is_requested && !strays++)
            first_id = json_object_iter_key(at);
    if (!strays)
        return VL_OK;
    const result *first = find_result(joined, first_id);
    vl_error_set(err, VL_BAD_DATA,
                 "%s:%u: no request has the custom_id \"%.100s\"; %zu of %zu results have no request",
                 first->file->path, first->span.line, first_id, strays, json_object_size(joined->places));
    if (strays == json_object_size(joined->places))
        return vl_error_advise(err, "are they the results of %s?", requests->path);
    vl_warn("%s", err->message);
    *err = (vl_error){0};
    return VL_OK;
}

static vl_status join(const vl_data_options *options, vl_data_files *files, source *joined, vl_error *err)
{
    for (size_t i = joined->first; i < joined->end; i++) {
        vl_data_file *file = &files->items[i];
        if (file->is_companion) {
            file->container = &vl_json_lines_container;
            VL_TRY(vl_data_file_open(file, options, false, err));
        }
        scan at = {options, joined, file};
        VL_TRY(file->container->scan(file, file->is_companion ? add_result : meet_request, &at, err));
        if (at.failure.status != VL_OK) {
            *err = at.failure;
            return err->status;
        }
    }
    return report_strays(joined, &files->items[joined->end - 1], err);
}

/* Sources are counted through both splits. */
static vl_status read_size(const vl_data_options *options, size_t number, int64_t *size, vl_error *err)
{
    bool train = number < options->data_path.count;
    const vl_strings *sizes = train ? &options->olmocr.source_sizes : &options->olmocr.eval_source_sizes;
    if (!sizes->count)
        return VL_OK;
    vl_strings word = {&sizes->items[train ? number : number - options->data_path.count], 1};
    if (vl_value_set(&(vl_option){.type = VL_INT}, size, &word, err) != VL_OK)
        return vl_error_locate(err, "the size of a source");
    return VL_OK;
}

vl_status vl_batches_open(const vl_data_options *options, vl_data_files *files, void **state, vl_error *err)
{
    batches *all = *state = vl_allocate(1, sizeof *all);
    all->files = files;
    for (size_t i = 0; i < files->count; i++) {
        if (i == 0 || (files->items[i].is_companion && !files->items[i - 1].is_companion))
            VL_PUSH(&all->sources, (source){.first = i, .places = json_object()});
        all->sources.items[all->sources.count - 1].end = i + 1;
    }
    for (size_t i = 0; i < all->sources.count; i++) {
        VL_TRY(read_size(options, i, &all->sources.items[i].size, err));
        VL_TRY(join(options, files, &all->sources.items[i], err));
    }
    return VL_OK;
}

void vl_batches_close(void *state)
{
    batches *all = state;
    for (size_t i = 0; i < all->sources.count; i++) {
        json_decref(all->sources.items[i].places);
        free(all->sources.items[i].results.items);
    }
    free(all->sources.items);
    free(all);
}

static const source *source_of(const vl_reading *reading)
{
    const batches *all = reading->state;
    const source *found = all->sources.items;
    while (reading->file >= all->files->items + found->end)
        found++;
    return found;
}

bool vl_batches_is_record(const vl_reading *reading, vl_record_span span)
{
    const source *from = source_of(reading);
    return !from->last_file || reading->file < from->last_file ||
           (reading->file == from->last_file && span.offset <= from->last_offset);
}

vl_status vl_batches_answer(const vl_reading *reading, const char *id, json_t **answer, const char **lack,
                            vl_error *err)
{
    const result *found = find_result(source_of(reading), id);
    *answer = NULL;
    *lack = "the request has no result";
    if (!found)
        return VL_OK;
    json_t *line = NULL;
    vl_status status = parse_at(found->file, found->span, &line, err);
    const char *own_id = json_string_value(vl_member(line, "custom_id"));
    if (status == VL_BAD_DATA || (status == VL_OK && (!own_id || strcmp(own_id, id) != 0)))
        status = vl_fail(err, VL_FAILED, "%s has changed since this program started", found->file->path);
    if (status == VL_OK)
        *answer = json_incref(answer_in(line, lack));
    json_decref(line);
    return status;
}

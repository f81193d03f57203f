#include "shared/data/summary.h"

#include "shared/base/log.h"
#include "shared/data/listing.h"
#include "shared/files/files.h"
#include "shared/options/catalog.h"
#include "shared/text/chat_files.h"

#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

static void log_files(const vl_summary *summary)
{
    enum { NAMED = 3 };
    vl_buffer line = {0};
    vl_buffer_printf(&line, "Data: %" PRId64 " record%s in", summary->records, vl_plural(summary->records));
    for (size_t i = 0; i < VL_MIN(summary->files.count, NAMED); i++)
        vl_buffer_printf(&line, "%s %s", i ? "," : "", summary->files.items[i]);
    if (summary->files.count > NAMED)
        vl_buffer_printf(&line, " and %zu more", summary->files.count - NAMED);
    if (summary->skipped_count)
        vl_buffer_printf(&line, "; %" PRId64 " skipped (%" PRId64 " bad, %" PRId64 " too long)",
                         summary->skipped_count, summary->bad_count, summary->overlong_count);
    vl_log("%s", line.data);
    vl_buffer_free(&line);
}

static void log_classes(const vl_summary *summary)
{
    enum { NAMED = 12 };
    vl_buffer line = {0};
    for (size_t i = 0; i < VL_MIN(summary->classes.count, NAMED); i++)
        vl_buffer_printf(&line, "%s%s (%" PRId64 ")", i ? ", " : "", summary->classes.items[i],
                         summary->class_counts[i]);
    vl_log("  %zu classes: %s%s", summary->classes.count, line.data,
           summary->classes.count > NAMED ? ", ..." : "");
    vl_buffer_free(&line);
}

static void log_samples(const vl_split_summary *split, const char *heading, const char *labels)
{
    if (split->samples)
        vl_log("  %s%" PRId64 " sample%s; tokens: median %d, largest %d, total %" PRId64 " (%" PRId64 " %s)",
               heading, split->samples, vl_plural(split->samples), split->median.tokens,
               split->largest.tokens, split->tokens, split->labels, labels);
}

/* Flags that limit a frame take the place of a family's limits on a whole clip. */
static void log_video_limits(const vl_summary *summary)
{
    const char *min = vl_fingerprint_get(&summary->fingerprint, "video_min_pixels");
    const char *max = vl_fingerprint_get(&summary->fingerprint, "video_max_pixels");
    const vl_pixel_range *range = &summary->video_pixels;
    if ((min && strtoll(min, NULL, 10) != range->min) || (max && strtoll(max, NULL, 10) != range->max))
        vl_log("  video pixel limits: %s to %s for each frame", min ? min : "the default",
               max ? max : "the default");
    else
        vl_log("  video pixel limits: %" PRId64 " to %" PRId64, range->min, range->max);
}

static void log_pixel_limits(const vl_summary *summary)
{
    if (summary->has_images || !summary->has_videos)
        vl_log("  pixel limits: %" PRId64 " to %" PRId64 ", from %s", summary->image_pixels.min,
               summary->image_pixels.max, summary->pixel_source);
    if (summary->has_videos)
        log_video_limits(summary);
}

static void log_tiling(const vl_summary *summary)
{
    const vl_tiling_config *tiling = &summary->tiling;
    const char *cutting = tiling->splits_images ? "split into tiles" : "one tile each";
    if (tiling->keeps_size)
        vl_log("  pictures: at their own size, since do_resize is false; %s", cutting);
    else
        vl_log("  pictures: longest edge %d, from %s; %s", tiling->longest_edge, summary->pixel_source,
               cutting);
    if (summary->has_videos)
        vl_log("  video: %g frames a second, at most %d", tiling->fps, tiling->max_frames);
}

static void log_limits_and_warnings(const vl_summary *summary)
{
    if (summary->tiling.longest_edge)
        log_tiling(summary);
    else
        log_pixel_limits(summary);
    for (size_t i = 0; i < summary->notes.count; i++)
        vl_log("  %s", summary->notes.items[i]);
    for (size_t i = 0; i < summary->warnings.count; i++)
        vl_warn("%s", summary->warnings.items[i]);
}

void vl_summary_log(const vl_summary *summary)
{
    log_files(summary);
    log_samples(&summary->splits[VL_TRAIN_SPLIT], "training: ", "trained");
    log_samples(&summary->splits[VL_EVAL_SPLIT], "evaluation: ", "trained");
    if (summary->classes.count)
        log_classes(summary);
    log_limits_and_warnings(summary);
}

void vl_summary_log_split(const vl_summary *summary, vl_split split)
{
    log_files(summary);
    log_samples(&summary->splits[split], "", "labels");
    log_limits_and_warnings(summary);
}

/* Of a folder too, whose path may end in a slash. */
static char *last_name(const char *path)
{
    char *copy = vl_copy_text(path), *name = vl_copy_text(basename(copy));
    free(copy);
    return name;
}

void vl_summary_add_folders(vl_summary *summary, const vl_strings *patterns)
{
    for (size_t i = 0; i < patterns->count; i++) {
        const char *pattern = patterns->items[i];
        if (vl_is_folder(pattern) ||
            (strstr(pattern, "://") && !vl_names_data(pattern) && !strchr(pattern, '*')))
            vl_strings_take(&summary->folders, last_name(pattern));
    }
}

static vl_status check_file_names(const vl_summary *summary, const char *flag, const vl_strings *patterns,
                                  vl_error *err)
{
    for (size_t i = 0; i < patterns->count; i++) {
        char *name = last_name(patterns->items[i]);
        bool fits = strpbrk(name, "*?[{") || vl_strings_find(&summary->files, name) >= 0 ||
                    vl_strings_find(&summary->folders, name) >= 0;
        free(name);
        if (fits)
            continue;
        char *files = vl_strings_join(&summary->files, ", ");
        vl_error_set(err, VL_FAILED, "%s is %s in the prepared data but %s here", flag, files,
                     vl_path_name(patterns->items[i]));
        free(files);
        return VL_FAILED;
    }
    return VL_OK;
}

/* Adds the files' field to `own` if this host has them all. */
static vl_status describe_files(const vl_summary *summary, const vl_data_options *options, vl_split split,
                                vl_fingerprint *own, vl_error *err)
{
    const char *flag = split == VL_TRAIN_SPLIT ? "data_path" : "eval_path";
    const vl_strings *patterns = split == VL_TRAIN_SPLIT ? &options->data_path : &options->eval_path;
    if (vl_fingerprint_get(&summary->fingerprint, "listed files"))
        return VL_OK; /* only the format's reader can tell which files the flag leads to */
    vl_strings paths = {0};
    vl_status status = VL_OK;
    for (size_t i = 0; i < patterns->count && status == VL_OK; i++)
        status = vl_pattern_expand(patterns->items[i], split, &paths, &(size_t){0}, err);
    status = status == VL_OK ? vl_fingerprint_add_files(own, flag, &paths, split, options->index_dir, err)
                             : check_file_names(summary, flag, patterns, err);
    vl_strings_free(&paths);
    return status;
}

static vl_status check_chat_template(const vl_summary *summary, const char *path, vl_error *err)
{
    char *text;
    VL_TRY(vl_chat_template_file_read(path, &text, err));
    bool is_same = summary->chat_template && strcmp(text, summary->chat_template) == 0;
    free(text);
    return is_same
               ? VL_OK
               : vl_fail(err, VL_FAILED, "the data was prepared with another chat_template than %s", path);
}

vl_status vl_summary_check_flags(const vl_summary *summary, const vl_settings *settings, vl_error *err)
{
    if (settings->data.chat_template)
        VL_TRY(check_chat_template(summary, settings->data.chat_template, err));
    vl_fingerprint own = {0}, given = {0}, prepared = {0};
    vl_fingerprint_add_options(&own, settings);
    for (size_t i = 0; i < summary->fingerprint.count; i++) { /* a switch that is off has no field */
        const vl_fingerprint_field *field = &summary->fingerprint.items[i];
        if (strcmp(field->value, "true") == 0 && !vl_fingerprint_get(&own, field->name))
            vl_fingerprint_set(&own, field->name, "false");
    }
    vl_status status = describe_files(summary, &settings->data, VL_TRAIN_SPLIT, &own, err);
    if (status == VL_OK)
        status = describe_files(summary, &settings->data, VL_EVAL_SPLIT, &own, err);

    for (size_t i = 0; i < own.count; i++) {
        const vl_fingerprint_field *field = &own.items[i];
        const char *value = vl_fingerprint_get(&summary->fingerprint, field->name);
        if (!vl_settings_chosen(settings, field->name)) /* a host may have overridden a recipe's default */
            continue;
        vl_fingerprint_set(&given, field->name, "%s", field->value);
        if (value)
            vl_fingerprint_set(&prepared, field->name, "%s", value);
    }
    if (status == VL_OK)
        status = vl_fingerprint_compare(&prepared, "in the prepared data", &given, "here", err);
    vl_fingerprint_free(&prepared);
    vl_fingerprint_free(&given);
    vl_fingerprint_free(&own);
    return status;
}

void vl_summary_set_policy(vl_summary *summary, const vl_data_options *options)
{
    summary->skip_bad_records = options->on_bad_record == VL_BAD_RECORD_SKIP;
    summary->max_bad_records =
        options->max_bad_records ? options->max_bad_records : VL_MAX(100, summary->records / 20);
}

void vl_summary_override_policy(vl_summary *summary, const vl_settings *settings, vl_option_origin least)
{
    if (vl_settings_origin(settings, VL_OPTION(data.on_bad_record)) >= least)
        summary->skip_bad_records = settings->data.on_bad_record == VL_BAD_RECORD_SKIP;
    if (vl_settings_origin(settings, VL_OPTION(data.max_bad_records)) >= least)
        summary->max_bad_records = settings->data.max_bad_records;
}

int vl_skipped_compare(const void *first, const void *second)
{
    int64_t a = ((const vl_skipped *)first)->record, b = ((const vl_skipped *)second)->record;
    return (a > b) - (a < b);
}

vl_status vl_summary_admit_fault(const vl_summary *summary, const char *place, const char *cause,
                                 int64_t earlier, vl_error *err)
{
    if (!summary->skip_bad_records)
        return vl_fail(err, VL_BAD_DATA, "%s: %s; repair it or pass --on_bad_record skip", place, cause);
    if (summary->bad_count + earlier >= summary->max_bad_records)
        return vl_fail(err, VL_BAD_DATA,
                       "%s: %s; that makes more than %lld bad records; raise --max_bad_records to go on",
                       place, cause, (long long)summary->max_bad_records);
    return VL_OK;
}

const char *vl_cause_missing_folder(const char *cause)
{
    const char *mark = strstr(cause, VL_MISSING_FOLDER);
    return mark ? mark + strlen(VL_MISSING_FOLDER) : NULL;
}

const vl_skipped *vl_summary_find_missing_folder(const vl_summary *summary)
{
    vl_strings folders = {0};
    const vl_skipped *found = NULL;
    for (size_t i = 0; !found && i < summary->skipped.count && folders.count < 1000; i++) {
        const char *folder = vl_cause_missing_folder(summary->skipped.items[i].cause);
        if (folder && vl_strings_find(&folders, folder) >= 0)
            found = &summary->skipped.items[i];
        else if (folder)
            vl_strings_add(&folders, folder);
    }
    vl_strings_free(&folders);
    return found;
}

const vl_skipped *vl_summary_find_skipped(const vl_summary *summary, int64_t record)
{
    if (!summary->skipped.count)
        return NULL;
    return bsearch(&(vl_skipped){.record = record}, summary->skipped.items, summary->skipped.count,
                   sizeof(vl_skipped), vl_skipped_compare);
}

void vl_summary_free(vl_summary *summary)
{
    for (size_t i = 0; i < summary->skipped.count; i++) {
        free(summary->skipped.items[i].place);
        free(summary->skipped.items[i].cause);
    }
    free(summary->skipped.items);
    vl_fingerprint_free(&summary->fingerprint);
    vl_strings_free(&summary->files);
    vl_strings_free(&summary->classes);
    vl_strings_free(&summary->added_tokens);
    vl_strings_free(&summary->folders);
    vl_strings_free(&summary->notes);
    vl_strings_free(&summary->warnings);
    free(summary->class_counts);
    free(summary->pixel_source);
    free(summary->media_digest);
    free(summary->chat_template);
    free(summary->chat_template_kwargs);
    *summary = (vl_summary){0};
}

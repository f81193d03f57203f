#include "prep/records/reader.h"

#include "prep/image/source.h"
#include "prep/records/choice.h"
#include "prep/records/remote.h"
#include "shared/files/files.h"

#include <stdlib.h>

static const void *const readers[] = {
    &vl_chat_reader,   &vl_mplug_owl_reader,        &vl_aguvis_reader,        &vl_streaming_vlm_reader,
    &vl_olmocr_reader, &vl_qwen_vl_finetune_reader, &vl_llama_factory_reader, &vl_ms_swift_reader,
};

vl_status vl_reader_find(const char *name, const vl_reader **out, vl_error *err)
{
    *out = vl_choose("data_format", name, readers, VL_COUNT(readers), err);
    return *out ? VL_OK : VL_USAGE;
}

static vl_status add_matches(const vl_data_options *options, const char *pattern, const char *media_folder,
                             vl_split split, vl_file_selection selection, vl_data_files *files, vl_error *err)
{
    vl_strings paths = {0};
    vl_status status = vl_data_paths(options, pattern, split, &paths, err);
    for (size_t i = 0; i < paths.count; i++)
        vl_data_files_add(files, paths.items[i], media_folder, split)->selection =
            selection.count ? vl_select_exactly(selection.count, i, paths.count) : selection;
    vl_strings_free(&paths);
    return status;
}

static vl_status read_weight(const char *text, vl_file_selection *selection, vl_error *err)
{
    enum { MAX_WEIGHT = 10000 };
    char *end;
    if (*text == '#') {
        selection->count = strtoll(text + 1, &end, 10);
        if (*end || selection->count < 1 || selection->count > INT32_MAX)
            return vl_fail(err, VL_USAGE, "--data_weights: %s is not a count from 1 to %d", text, INT32_MAX);
        return VL_OK;
    }
    selection->weight = strtod(text, &end);
    if (end == text || *end || !(selection->weight >= 0 && selection->weight <= MAX_WEIGHT))
        return vl_fail(err, VL_USAGE, "--data_weights: %s is not a number from 0 to %d", text, MAX_WEIGHT);
    return VL_OK;
}

vl_status vl_list_named_files(const vl_data_options *options, vl_data_files *files, vl_error *err)
{
    const vl_strings *weights = &options->data_weights;
    if (weights->count && weights->count != options->data_path.count)
        return vl_fail(err, VL_USAGE,
                       "%zu --data_weights for %zu --data_path; quote a pattern to weigh it as one",
                       weights->count, options->data_path.count);
    for (size_t i = 0; i < options->data_path.count; i++) {
        vl_file_selection weight = {.weight = 1};
        if (weights->count)
            VL_TRY(read_weight(weights->items[i], &weight, err));
        VL_TRY(add_matches(options, options->data_path.items[i], options->image_folder, VL_TRAIN_SPLIT,
                           weight, files, err));
    }
    const char *eval_folder = options->eval_image_folder ? options->eval_image_folder : options->image_folder;
    for (size_t i = 0; i < options->eval_path.count; i++)
        VL_TRY(add_matches(options, options->eval_path.items[i], eval_folder, VL_EVAL_SPLIT,
                           (vl_file_selection){.weight = 1}, files, err));
    return VL_OK;
}

vl_source vl_reader_locate(const vl_reader *reader, const vl_data_file *file, vl_source reference)
{
    if (reference.bytes)
        return (vl_source){vl_copy_text(reference.location), reference.bytes, reference.size};
    bool stands = reader->tries_paths_as_given && vl_is_file(reference.location);
    return vl_source_locate(stands ? "." : file->media_folder, reference.location);
}

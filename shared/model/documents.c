#include "shared/model/documents.h"

#include "shared/base/files.h"
#include "shared/base/json.h"
#include "shared/model/fields.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { PILLOW_BICUBIC = 3 };

const char *vl_document_name(vl_document document)
{
    static const char *const names[VL_DOCUMENTS] = {"config.json", "generation_config.json",
                                                    "processor_config.json", "preprocessor_config.json",
                                                    "video_preprocessor_config.json"};
    return names[document];
}

vl_status vl_documents_read(const char *folder, vl_model_documents *documents, vl_error *err)
{
    vl_model_documents found = {0};
    vl_status status = VL_OK;
    for (vl_document i = 0; i < VL_DOCUMENTS && status == VL_OK; i++) {
        char *path = vl_path_join(folder, vl_document_name(i));
        if (vl_is_file(path) || (i == VL_CONFIG_FILE && !documents->files[i]))
            status = vl_json_read(path, &found.files[i], err);
        free(path);
    }
    bool has_processor = vl_documents_processor(&found, false, NULL);
    for (vl_document i = 0; i < VL_DOCUMENTS; i++)
        if (found.files[i] || (has_processor && i >= VL_PROCESSOR_FILE)) {
            json_decref(documents->files[i]);
            documents->files[i] = found.files[i];
        }
    return status;
}

void vl_documents_free(vl_model_documents *documents)
{
    for (vl_document i = 0; i < VL_DOCUMENTS; i++)
        json_decref(documents->files[i]);
    *documents = (vl_model_documents){0};
}

json_t *vl_documents_processor(const vl_model_documents *documents, bool video, vl_document *holder)
{
    json_t *nested =
        json_object_get(documents->files[VL_PROCESSOR_FILE], video ? "video_processor" : "image_processor");
    vl_document document = json_is_object(nested)                               ? VL_PROCESSOR_FILE
                           : video && documents->files[VL_VIDEO_PROCESSOR_FILE] ? VL_VIDEO_PROCESSOR_FILE
                                                                                : VL_IMAGE_PROCESSOR_FILE;
    if (holder)
        *holder = document;
    return document == VL_PROCESSOR_FILE ? nested : documents->files[document];
}

static vl_processor_config default_processor(const vl_model_config *config)
{
    static const char source[] = "the family's default";
    if (config->family == VL_QWEN3_VL)
        return (vl_processor_config){
            {65536, 16777216, source}, {4096, 25165824, source}, {0.5f, 0.5f, 0.5f}, {0.5f, 0.5f, 0.5f}};
    vl_processor_config clip = {{56 * 56, 1280 * 28 * 28, source},
                                {128 * 28 * 28, 768 * 28 * 28, source},
                                {0.48145466f, 0.4578275f, 0.40821073f},
                                {0.26862954f, 0.26130258f, 0.27577711f}};
    int64_t area = (int64_t)config->tower.image_size * config->tower.image_size;
    if (area)
        clip.image = clip.video = (vl_pixel_limits){area, area, vl_document_name(VL_CONFIG_FILE)};
    return clip;
}

static int64_t read_limit(vl_fields settings, const char *key, const char *edge_key, int64_t fallback)
{
    vl_fields size = {vl_field(settings, "size"), "size.", settings.err};
    const int64_t most = (int64_t)1 << 40;
    fallback = vl_field_integer(size, key, fallback, 1, most);
    fallback = vl_field_integer(size, edge_key, fallback, 1, most);
    return vl_field_integer(settings, key, fallback, 1, most);
}

static void read_limits(vl_fields settings, const char *source, vl_pixel_limits *limits)
{
    int64_t min = read_limit(settings, "min_pixels", "shortest_edge", 0);
    int64_t max = read_limit(settings, "max_pixels", "longest_edge", 0);
    if (min || max)
        *limits = (vl_pixel_limits){min ? min : limits->min_pixels, max ? max : limits->max_pixels, source};
    if (limits->min_pixels > limits->max_pixels)
        vl_field_fault(settings, "min_pixels", "is %" PRId64 ", which is above max_pixels, %" PRId64,
                       limits->min_pixels, limits->max_pixels);
}

static void read_colour(vl_fields settings, const char *key, double above, float colour[3])
{
    const json_t *value = vl_field(settings, key);
    for (size_t i = 0; value && i < 3; i++) {
        const json_t *channel = json_array_size(value) == 3 ? json_array_get(value, i) : value;
        if (json_is_number(channel) && json_number_value(channel) > above && json_number_value(channel) < 1e6)
            colour[i] = (float)json_number_value(channel);
        else
            vl_field_fault(settings, key, "must be three numbers above %g", above);
    }
}

static void read_colours(vl_fields settings, vl_processor_config *processor)
{
    read_colour(settings, "image_mean", -1, processor->mean);
    read_colour(settings, "image_std", 1e-6, processor->deviation);
    for (int i = 0; i < 3 && !vl_field_flag(settings, "do_normalize", true); i++) {
        processor->mean[i] = 0;
        processor->deviation[i] = 1;
    }
    double factor = vl_field_number(settings, "rescale_factor", 1 / 255.0);
    if (!vl_field_flag(settings, "do_rescale", true) || fabs(factor * 255 - 1) > 1e-6)
        vl_field_fault(settings, "rescale_factor", "must be 1/255, and do_rescale true");
    if (vl_field_integer(settings, "resample", PILLOW_BICUBIC, 0, 5) != PILLOW_BICUBIC)
        vl_field_fault(settings, "resample", "is not supported: it must be 3, which is bicubic");
}

static void check_size(vl_fields settings, const char *key, int32_t expected)
{
    int32_t size = vl_field_size(settings, key, expected, INT32_MAX);
    if (size != expected)
        vl_field_fault(settings, key, "is %d, but config.json has %d", size, expected);
}

static vl_status parse_processor(const vl_model_documents *documents, bool video, vl_model_config *config,
                                 vl_error *err)
{
    vl_document holder;
    vl_fields settings = {vl_documents_processor(documents, video, &holder), "", err};
    vl_processor_config *processor = &config->processor;
    err->status = VL_OK;
    if (!video)
        read_colours(settings, processor);
    if (config->family != VL_MPLUG_OWL) {
        read_limits(settings, vl_document_name(holder), video ? &processor->video : &processor->image);
        check_size(settings, "patch_size", config->tower.patch_size);
        check_size(settings, "temporal_patch_size", config->tower.temporal_patch_size);
        check_size(settings, "merge_size", config->tower.merge_size);
    }
    return err->status == VL_OK ? VL_OK : vl_error_locate(err, "%s", vl_document_name(holder));
}

vl_status vl_processor_config_parse(const vl_model_documents *documents, vl_model_config *config,
                                    vl_error *err)
{
    config->processor = default_processor(config);
    VL_TRY(parse_processor(documents, false, config, err));
    return parse_processor(documents, true, config, err);
}

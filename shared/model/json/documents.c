#include "shared/model/json/documents.h"

#include "shared/files/files.h"
#include "shared/files/json.h"
#include "shared/model/folder.h"
#include "shared/model/json/fields.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { PILLOW_BICUBIC = 3 };

const char *vl_document_name(vl_document document)
{
    static const char *const names[VL_DOCUMENTS] = {"config.json", "generation_config.json",
                                                    "processor_config.json", "preprocessor_config.json",
                                                    "video_preprocessor_config.json"};
    return names[document];
}

static vl_status read_folder(const char *folder, vl_model_documents *documents, vl_error *err)
{
    for (vl_document i = 0; i < VL_DOCUMENTS; i++)
        VL_TRY(vl_json_read_in(folder, vl_document_name(i), &documents->files[i], err));
    return VL_OK;
}

vl_status vl_documents_read(const char *folder, const char *adapter, vl_model_documents *documents,
                            vl_error *err)
{
    VL_TRY(read_folder(folder, documents, err));
    if (!documents->files[VL_CONFIG_FILE] && vl_folder_has(folder, VL_ADAPTER_CONFIG))
        return vl_fail(
            err, VL_BAD_DATA,
            "%s: this is an adapter; give it as --adapter, and its base model as --model_name_or_path",
            folder);
    if (!documents->files[VL_CONFIG_FILE])
        return vl_fail(err, VL_BAD_DATA, "%s: not a model's folder: there is no config.json", folder);
    vl_model_documents own = {0};
    vl_status status = adapter ? read_folder(adapter, &own, err) : VL_OK;
    /* A configuration that was saved during QLoRA describes that run, and not the base model's files. */
    json_object_del(own.files[VL_CONFIG_FILE], "quantization_config");
    /* Processor files go as a set, since one that stayed could hide another. */
    bool has_processor = vl_documents_processor(&own, false, NULL);
    for (vl_document i = 0; i < VL_DOCUMENTS; i++)
        if (own.files[i] || (has_processor && i >= VL_PROCESSOR_FILE)) {
            json_decref(documents->files[i]);
            documents->files[i] = own.files[i];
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

/* The shortest decimal that gives this float, so that 0.4578275 is not written with its rounding error. */
static json_t *colour_document(const float colour[3])
{
    json_t *list = json_array();
    for (int i = 0; i < 3; i++) {
        char text[32];
        snprintf(text, sizeof text, "%.8g", colour[i]);
        json_array_append_new(list, json_real(strtod(text, NULL)));
    }
    return list;
}

static json_t *processor_document(const vl_model_config *config, bool video)
{
    static const char *const classes[VL_FAMILIES] = {"Qwen2VLProcessor", "Qwen2_5_VLProcessor",
                                                     "Qwen3VLProcessor"};
    const char *video_type =
        config->family == VL_QWEN3_VL ? "Qwen3VLVideoProcessor" : "Qwen2VLVideoProcessor";
    return json_pack("{s:s, s:s, s:i, s:i, s:i, s:o, s:o}", "processor_class", classes[config->family],
                     video ? "video_processor_type" : "image_processor_type",
                     video ? video_type : "Qwen2VLImageProcessor", "patch_size", config->tower.patch_size,
                     "temporal_patch_size", config->tower.temporal_patch_size, "merge_size",
                     config->tower.merge_size, "image_mean", colour_document(config->processor.mean),
                     "image_std", colour_document(config->processor.deviation));
}

void vl_documents_set_limits(vl_model_documents *documents, const vl_model_config *config, bool video,
                             int64_t min_pixels, int64_t max_pixels)
{
    if (config->family == VL_MPLUG_OWL || (!min_pixels && !max_pixels))
        return;
    const vl_pixel_limits *before = video ? &config->processor.video : &config->processor.image;
    json_int_t max = max_pixels ? max_pixels : before->max_pixels;
    json_int_t min = VL_MIN(min_pixels ? min_pixels : before->min_pixels, max);
    vl_document holder, own = video ? VL_VIDEO_PROCESSOR_FILE : VL_IMAGE_PROCESSOR_FILE;
    if (!vl_documents_processor(documents, video, &holder) || (holder != own && holder != VL_PROCESSOR_FILE))
        documents->files[own] = processor_document(config, video);

    /* Releases differ in which copy and which keys they read, so all that are there get the limits. */
    json_t *copies[] = {vl_documents_processor(documents, video, NULL), documents->files[own]};
    for (size_t i = 0; i < VL_COUNT(copies); i++) {
        if (config->family != VL_QWEN3_VL || json_object_get(copies[i], "max_pixels") ||
            json_object_get(copies[i], "min_pixels")) {
            json_object_set_new(copies[i], "min_pixels", json_integer(min));
            json_object_set_new(copies[i], "max_pixels", json_integer(max));
        }
        json_object_set_new(copies[i], "size",
                            json_pack("{s:I, s:I}", "shortest_edge", min, "longest_edge", max));
    }
}

vl_status vl_documents_write(const vl_model_documents *documents, const char *folder, vl_error *err)
{
    vl_status status = VL_OK;
    for (vl_document i = 0; i < VL_DOCUMENTS && status == VL_OK; i++)
        if (documents->files[i])
            status = vl_json_write_in(folder, vl_document_name(i), documents->files[i], err);
    return status;
}

vl_status vl_json_write_in(const char *folder, const char *name, const json_t *value, vl_error *err)
{
    char *path = vl_path_join(folder, name);
    vl_status status = vl_json_write(path, value, err);
    free(path);
    return status;
}

vl_status vl_json_read_in(const char *folder, const char *name, json_t **out, vl_error *err)
{
    char *path = vl_path_join(folder, name);
    *out = NULL;
    vl_status status = vl_is_file(path) ? vl_json_read(path, out, err) : VL_OK;
    free(path);
    return status;
}

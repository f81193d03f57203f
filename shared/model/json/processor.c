/* What the processor files say about pictures and video, read as transformers 5.17 reads it. */
#include "shared/model/json/documents.h"
#include "shared/model/json/fields.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PILLOW_BICUBIC = 3 };
enum { DEFAULT_FPS = 2, DEFAULT_MIN_FRAMES = 4, DEFAULT_MAX_FRAMES = 768, DEFAULT_FRAME_MAX_TOKENS = 768 };

typedef struct {
    float mean[3], deviation[3];
} colours;

static const colours clip_colours = {{0.48145466f, 0.4578275f, 0.40821073f},
                                     {0.26862954f, 0.26130258f, 0.27577711f}};
static const colours halves = {{0.5f, 0.5f, 0.5f}, {0.5f, 0.5f, 0.5f}};

/* The settings for pictures or for video. */
typedef struct {
    vl_fields fields;
    const char *file;
    vl_processor_config *processor;
} reading;

vl_status vl_unmet_key_refuse(const vl_unmet_key *unmet, vl_error *err)
{
    return unmet->key ? vl_fail(err, VL_FAILED, "%s: %s %s", unmet->file, unmet->key, unmet->cause) : VL_OK;
}

/* `key` may be NULL. The first one stays. */
static void note_unmet(const reading *self, vl_media_aspect aspect, const char *key, const char *cause)
{
    if (key && !self->processor->unmet[aspect].key)
        self->processor->unmet[aspect] = (vl_unmet_key){self->file, key, cause};
}

static bool has_key(vl_fields settings, const char *key)
{
    return json_object_get(settings.object, key) != NULL;
}

/* To transformers, a null is off, and only an absent key has the default. */
static bool is_on(vl_fields settings, const char *key, bool by_default)
{
    return has_key(settings, key) ? vl_field_flag(settings, key, false) : by_default;
}

/* Colours */

static const colours *family_colours(const vl_model_config *config)
{
    return config->family == VL_QWEN3_VL ? &halves : &clip_colours;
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

static colours read_colours(vl_fields settings, const colours *fallback)
{
    colours found = *fallback;
    read_colour(settings, "image_mean", -1, found.mean);
    read_colour(settings, "image_std", 1e-6, found.deviation);
    return is_on(settings, "do_normalize", true) ? found : (colours){{0, 0, 0}, {1, 1, 1}};
}

static const char rescaling_cause[] = "is not supported: levels must be rescaled, and by 1/255";

/* The key that asks for another scale, or NULL. */
static const char *other_rescaling(vl_fields settings)
{
    if (!is_on(settings, "do_rescale", true))
        return "do_rescale";
    double factor = vl_field_number(settings, "rescale_factor", 1 / 255.0);
    return fabs(factor * 255 - 1) > 1e-6 ? "rescale_factor" : NULL;
}

static bool same_colour(const float first[3], const float second[3])
{
    for (int i = 0; i < 3; i++)
        if (fabsf(first[i] - second[i]) > 1e-6f)
            return false;
    return true;
}

/* The trainer normalises all media alike. */
static void compare_video_colours(const reading *self, const vl_model_config *config)
{
    colours video = read_colours(self->fields, family_colours(config));
    const char *key = !same_colour(video.mean, self->processor->mean)             ? "image_mean"
                      : !same_colour(video.deviation, self->processor->deviation) ? "image_std"
                                                                                  : NULL;
    if (key && !is_on(self->fields, "do_normalize", true))
        key = "do_normalize";
    note_unmet(self, VL_VIDEO_COLOURS, key,
               "normalises video otherwise than pictures, which is not supported");
    note_unmet(self, VL_VIDEO_COLOURS, other_rescaling(self->fields), rescaling_cause);
}

/* Sizes */

static void set_default_limits(vl_model_config *config)
{
    static const char source[] = "the family's default";
    vl_processor_config *processor = &config->processor;
    int64_t area = (int64_t)config->tower.image_size * config->tower.image_size;
    if (area) {
        processor->image = processor->video = (vl_pixel_limits){area, area, vl_document_name(VL_CONFIG_FILE)};
    } else if (config->family == VL_QWEN3_VL) {
        processor->image = (vl_pixel_limits){65536, 16777216, source};
        processor->video = (vl_pixel_limits){4096, 25165824, source};
    } else {
        processor->image = (vl_pixel_limits){56 * 56, 1280 * 28 * 28, source};
        processor->video = (vl_pixel_limits){128 * 28 * 28, 768 * 28 * 28, source};
    }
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

static void check_size(vl_fields settings, const char *key, int32_t expected)
{
    int32_t size = vl_field_size(settings, key, expected, INT32_MAX);
    if (size != expected)
        vl_field_fault(settings, key, "is %d, but config.json has %d", size, expected);
}

static const char filter_cause[] = "is not supported: it must be 3, which is bicubic";

static bool is_bicubic(vl_fields settings)
{
    return vl_field_integer(settings, "resample", PILLOW_BICUBIC, 0, 5) == PILLOW_BICUBIC;
}

/* Gives the file's name if it turns resizing off, and else NULL. */
static const char *read_sizes(const reading *self, const vl_tower_config *tower, vl_media_aspect aspect,
                              vl_pixel_limits *limits)
{
    read_limits(self->fields, self->file, limits);
    check_size(self->fields, "patch_size", tower->patch_size);
    check_size(self->fields, "temporal_patch_size", tower->temporal_patch_size);
    check_size(self->fields, "merge_size", tower->merge_size);
    if (!is_on(self->fields, "do_resize", true))
        return self->file;
    if (vl_field(self->fields, "size") && limits->source != self->file)
        note_unmet(self, aspect, "size", "must hold shortest_edge and longest_edge, which limit the area");
    if (!is_bicubic(self->fields))
        note_unmet(self, aspect, "resample", filter_cause);
    return NULL;
}

/* Unlike the others, Qwen3-VL's video processor takes its limits from `size` alone. */
static void read_qwen3_clip_sizes(const reading *self)
{
    static const char *const keys[][2] = {{"min_pixels", "shortest_edge"}, {"max_pixels", "longest_edge"}};
    for (size_t i = 0; i < VL_COUNT(keys); i++) {
        const json_t *limit = vl_field(self->fields, keys[i][0]);
        const json_t *edge = json_object_get(vl_field(self->fields, "size"), keys[i][1]);
        if (limit && json_number_value(limit) != json_number_value(edge))
            note_unmet(self, VL_VIDEO_SIZE, keys[i][0],
                       "differs from size, which alone limits a clip in transformers; make them agree");
    }
    if (vl_field_flag(self->fields, "cap_pixels_per_frame", false))
        self->processor->frame_max_tokens =
            vl_field_size(self->fields, "max_video_tokens", DEFAULT_FRAME_MAX_TOKENS, INT32_MAX);
}

/* Frames */

/* The flags choose the frames, so the file may only repeat their defaults. */
static void compare_sampling(const reading *self, bool samples_by_default)
{
    static const char rate_cause[] = "asks for other frames than the default; pass --fps or --nframes";
    vl_fields settings = self->fields;
    if (!is_on(settings, "do_sample_frames", samples_by_default)) {
        note_unmet(self, VL_FRAME_RATE, samples_by_default ? "do_sample_frames" : NULL, rate_cause);
        return;
    }
    if (vl_field(settings, "num_frames"))
        note_unmet(self, VL_FRAME_RATE, "num_frames", rate_cause);
    bool has_rate = has_key(settings, "fps");
    if (has_rate ? vl_field_number(settings, "fps", 0) != DEFAULT_FPS : !samples_by_default)
        note_unmet(self, VL_FRAME_RATE, has_rate ? "fps" : "do_sample_frames", rate_cause);
    if (vl_field_number(settings, "min_frames", DEFAULT_MIN_FRAMES) != DEFAULT_MIN_FRAMES)
        note_unmet(self, VL_FEWEST_FRAMES, "min_frames", "is not the default; pass --min_frames");
    if (vl_field_number(settings, "max_frames", DEFAULT_MAX_FRAMES) != DEFAULT_MAX_FRAMES)
        note_unmet(self, VL_MOST_FRAMES, "max_frames", "is not the default; pass --max_frames");
}

/* Reading */

static void read_image_settings(const reading *self, const vl_model_config *config)
{
    vl_processor_config *processor = self->processor;
    /* Qwen3-VL has Qwen2-VL's image processor, whose defaults fill the gaps in a file. */
    colours found = read_colours(self->fields, self->fields.object ? &clip_colours : family_colours(config));
    memcpy(processor->mean, found.mean, sizeof found.mean);
    memcpy(processor->deviation, found.deviation, sizeof found.deviation);
    if (other_rescaling(self->fields))
        vl_field_fault(self->fields, other_rescaling(self->fields), rescaling_cause);
    if (!is_bicubic(self->fields))
        vl_field_fault(self->fields, "resample", filter_cause);
    if (config->family != VL_MPLUG_OWL)
        processor->images_unresized_by = read_sizes(self, &config->tower, VL_IMAGE_SIZE, &processor->image);
}

static void read_video_settings(const reading *self, const vl_model_config *config)
{
    vl_processor_config *processor = self->processor;
    if (config->family == VL_MPLUG_OWL)
        return;
    compare_video_colours(self, config);
    compare_sampling(self, config->family == VL_QWEN3_VL);
    processor->video_unresized_by = read_sizes(self, &config->tower, VL_VIDEO_SIZE, &processor->video);
    if (config->family == VL_QWEN3_VL && !processor->video_unresized_by)
        read_qwen3_clip_sizes(self);
}

static vl_status parse_processor(const vl_model_documents *documents, bool video, vl_model_config *config,
                                 vl_error *err)
{
    vl_document holder;
    const json_t *settings = vl_documents_processor(documents, video, &holder);
    reading self = {{settings, "", err}, vl_document_name(holder), &config->processor};
    err->status = VL_OK;
    (video ? read_video_settings : read_image_settings)(&self, config);
    return err->status == VL_OK ? VL_OK : vl_error_locate(err, "%s", self.file);
}

vl_status vl_processor_config_parse(const vl_model_documents *documents, vl_model_config *config,
                                    vl_error *err)
{
    config->processor = (vl_processor_config){0};
    set_default_limits(config);
    VL_TRY(parse_processor(documents, false, config, err));
    return parse_processor(documents, true, config, err);
}

/* Writing */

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

    /* Other limits than the file's came from flags, and those resize whatever the file says. */
    bool resizes_now = !video && config->processor.images_unresized_by &&
                       (min != before->min_pixels || max != before->max_pixels);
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
        if (resizes_now)
            json_object_set_new(copies[i], "do_resize", json_true());
    }
}

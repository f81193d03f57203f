#include "prep/samples/pixels/rule.h"

#include "prep/image/fit.h"
#include "prep/records/choice.h"
#include "shared/model/family.h"

#include <inttypes.h>
#include <math.h>

enum { FRAME_MIN_TOKENS = 128, FRAME_MAX_TOKENS = 768 };

static const void *const rules[] = {
    &vl_qwen2_pixels,         &vl_qwen3_pixels,       &vl_mplug_owl_pixels, &vl_tile_pixels,
    &vl_qwen_vl_utils_pixels, &vl_qwen_vl_cls_pixels, &vl_aguvis_pixels,    &vl_olmocr_pixels,
    &vl_llama_factory_pixels, &vl_ms_swift_pixels,
};

/* A limit that the user gave moves an inherited one out of its way. */
static vl_status settle_range(const char *prefix, int64_t min, int64_t max, vl_pixel_range inherited,
                              vl_pixel_range *range, vl_error *err)
{
    if (max && min > max)
        return vl_fail(err, VL_USAGE, "--%smin_pixels %" PRId64 " is above --%smax_pixels %" PRId64, prefix,
                       min, prefix, max);
    range->max = max ? max : VL_MAX(inherited.max, min);
    range->min = min ? min : VL_MIN(inherited.min, range->max);
    return VL_OK;
}

static void inherit_from_files(const vl_settings *settings, vl_sizing *sizing)
{
    const vl_processor_config *files = &sizing->config->processor;
    const vl_data_options *options = sizing->options;
    if (!options->min_pixels && !options->max_pixels)
        sizing->images_unresized_by = files->images_unresized_by;
    const bool overridden[VL_MEDIA_ASPECTS] = {
        [VL_IMAGE_SIZE] = options->min_pixels || options->max_pixels,
        [VL_FRAME_RATE] = options->nframes || VL_GIVEN(settings, data.fps),
        [VL_FEWEST_FRAMES] = options->nframes || VL_GIVEN(settings, data.min_frames),
        [VL_MOST_FRAMES] = options->nframes || options->max_frames,
    };
    for (vl_media_aspect aspect = 0; aspect < VL_MEDIA_ASPECTS; aspect++)
        if (!overridden[aspect])
            sizing->unmet[aspect] = files->unmet[aspect];
}

vl_status vl_sizing_settle(const vl_settings *settings, const vl_model_config *config, vl_sizing *sizing,
                           vl_error *err)
{
    const vl_data_options *options = &settings->data;
    const char *name = options->pixel_rule ? options->pixel_rule : config->family->pixel_rule;
    const vl_pixel_rule *rule = vl_choose("pixel_rule", name, rules, VL_COUNT(rules), err);
    if (!rule)
        return VL_USAGE;
    *sizing =
        (vl_sizing){.rule = rule,
                    .options = options,
                    .config = config,
                    .reading = {.ignore_exif = options->ignore_exif,
                                .drop_alpha = options->drop_alpha,
                                .allow_cut_off = options->allow_cut_off_images,
                                .allow_http = options->allow_http,
                                .pdf_dpi = (double)options->pdf_dpi},
                    .frame_limits = {options->video_min_pixels, options->video_max_pixels},
                    .fps = options->fps,
                    .min_frames = (int32_t)options->min_frames,
                    .max_frames = (int32_t)options->max_frames,
                    .inherits_max_pixels = !options->max_pixels,
                    .is_random = options->random_crop > 0 || options->random_flip || options->rand_augment,
                    .augmenting = {options->random_crop, options->random_flip, options->rand_augment}};
    if (sizing->rule->has_one_size != (config->tower.image_size > 0))
        return vl_fail(err, VL_USAGE, "the %s pixel rule does not suit a %s model", sizing->rule->name,
                       config->family->name);
    if (!options->image_resized_width != !options->image_resized_height ||
        !options->video_resized_width != !options->video_resized_height)
        return vl_fail(err, VL_USAGE, "a --*_resized_width and its --*_resized_height go together");

    const vl_pixel_limits *image = &config->processor.image;
    int64_t token_area = (int64_t)vl_medium_side_multiple(config) * vl_medium_side_multiple(config);
    VL_TRY(settle_range("", options->min_pixels, options->max_pixels,
                        (vl_pixel_range){image->min_pixels, image->max_pixels}, &sizing->image_pixels, err));
    VL_TRY(settle_range("video_", options->video_min_pixels, options->video_max_pixels,
                        (vl_pixel_range){FRAME_MIN_TOKENS * token_area, FRAME_MAX_TOKENS * token_area},
                        &sizing->video_pixels, err));
    inherit_from_files(settings, sizing);
    if (sizing->rule->adjust)
        VL_TRY(sizing->rule->adjust(settings, sizing, err));
    if (!sizing->tiling.longest_edge && (options->longest_edge || options->do_image_splitting))
        return vl_fail(err, VL_USAGE, "--%s is for models that see tiles, and the %s pixel rule cuts none",
                       options->longest_edge ? "longest_edge" : "do_image_splitting", sizing->rule->name);
    return VL_OK;
}

vl_medium vl_sizing_image_shape(const vl_sizing *sizing, vl_extent size)
{
    if (!sizing->rule->count_tiles)
        return (vl_medium){.frames = 1, .height = size.height, .width = size.width};
    int32_t side = sizing->config->tower.image_size;
    return (vl_medium){.frames = sizing->rule->count_tiles(sizing, size), .height = side, .width = side};
}

vl_status vl_keep_size(const vl_sizing *sizing, const char *file, vl_extent source, vl_extent *size,
                       vl_error *err)
{
    int32_t multiple = vl_medium_side_multiple(sizing->config);
    if (source.height % multiple != 0 || source.width % multiple != 0)
        return vl_fail(err, VL_BAD_DATA,
                       "%s: do_resize is false, but the sides of %dx%d are not multiples of %d", file,
                       source.width, source.height, multiple);
    return vl_fit(&(vl_fit_rule){multiple, 0, INFINITY}, source, size, err);
}

bool vl_limits_size(const vl_video_rule *rule)
{
    return rule->min_pixels > 0 || rule->max_pixels > 0 || rule->resized.height;
}

static double first_set(double wish, double flag)
{
    return wish > 0 ? wish : flag;
}

vl_video_rule vl_sizing_video_rule(const vl_sizing *sizing, const vl_video_rule *wishes)
{
    const vl_data_options *options = sizing->options;
    vl_video_rule rule = *wishes;
    if (!rule.resized.height)
        rule.resized =
            (vl_extent){(int32_t)options->video_resized_height, (int32_t)options->video_resized_width};
    rule.factor = vl_medium_side_multiple(sizing->config);
    rule.frame_factor = sizing->config->tower.temporal_patch_size;
    rule.keeps_cap = sizing->rule->caps_frames;
    rule.fps = first_set(wishes->fps, sizing->fps);
    rule.frames = (int32_t)first_set(wishes->frames, wishes->fps > 0 ? 0 : (double)options->nframes);
    rule.min_frames = (int32_t)first_set(wishes->min_frames, sizing->min_frames);
    rule.max_frames = (int32_t)first_set(wishes->max_frames, sizing->max_frames);
    rule.min_pixels = first_set(wishes->min_pixels, (double)sizing->frame_limits.min);
    rule.max_pixels = first_set(wishes->max_pixels, (double)sizing->frame_limits.max);
    rule.total_pixels = first_set(wishes->total_pixels, (double)options->video_total_pixels);
    return rule;
}

vl_status vl_sizing_admit_clip(const vl_sizing *sizing, const vl_video_rule *wishes, bool is_frame_list,
                               vl_error *err)
{
    vl_video_rule rule = vl_sizing_video_rule(sizing, wishes);
    bool sized_by_file = sizing->rule->is_family_rule && !vl_limits_size(&rule);
    bool chosen_by_file = sized_by_file && !is_frame_list && !wishes->is_paced && !wishes->frames;
    const bool applies[VL_MEDIA_ASPECTS] = {
        [VL_VIDEO_COLOURS] = true,
        [VL_VIDEO_SIZE] = sized_by_file,
        [VL_FRAME_RATE] = chosen_by_file && wishes->fps <= 0,
        [VL_FEWEST_FRAMES] = chosen_by_file && !wishes->min_frames,
        [VL_MOST_FRAMES] = chosen_by_file && !wishes->max_frames,
    };
    for (vl_media_aspect aspect = 0; aspect < VL_MEDIA_ASPECTS; aspect++)
        if (applies[aspect])
            VL_TRY(vl_unmet_key_refuse(&sizing->unmet[aspect], err));
    return VL_OK;
}

void vl_sizing_append_key(const vl_sizing *sizing, vl_buffer *text)
{
    const vl_processor_config *files = &sizing->config->processor;
    if (files->images_unresized_by || files->video_unresized_by || files->frame_max_tokens)
        vl_buffer_printf(text, "\nsizes %d %d %d %d", !files->images_unresized_by,
                         !sizing->images_unresized_by, !files->video_unresized_by, files->frame_max_tokens);
    for (vl_media_aspect aspect = 0; aspect < VL_MEDIA_ASPECTS; aspect++)
        if (sizing->unmet[aspect].key)
            vl_buffer_printf(text, "\nunmet %d", aspect);
}

static char *pixel_source(const vl_sizing *sizing)
{
    const vl_data_options *options = sizing->options;
    const char *inherited = sizing->config->processor.image.source;
    if (sizing->rule->has_one_size || (!options->max_pixels && !sizing->inherits_max_pixels))
        return vl_format("the %s rule", sizing->rule->name);
    if (sizing->images_unresized_by && sizing->rule->is_family_rule)
        return vl_format("%s, but its do_resize is false", sizing->images_unresized_by);
    if (!options->min_pixels && !options->max_pixels)
        return vl_copy_text(inherited);
    return vl_format("%s and %s", options->min_pixels ? "--min_pixels" : inherited,
                     options->max_pixels ? "--max_pixels" : inherited);
}

void vl_sizing_describe(const vl_sizing *sizing, vl_summary *summary)
{
    summary->image_pixels = sizing->image_pixels;
    summary->video_pixels = sizing->video_pixels;
    summary->pixel_source = pixel_source(sizing);
    summary->varies_by_epoch = sizing->is_random;

    int64_t side = vl_medium_side_multiple(sizing->config), frame_cap = FRAME_MAX_TOKENS * side * side;
    if (sizing->rule->caps_frames &&
        sizing->options->video_max_pixels > VL_MAX(frame_cap, sizing->options->video_min_pixels))
        vl_strings_take(&summary->warnings,
                        vl_format("frames stay within %" PRId64 " pixels, as in qwen-vl-utils, "
                                  "unless --video_min_pixels is higher too",
                                  frame_cap));

    vl_fingerprint *fingerprint = &summary->fingerprint;
    vl_fingerprint_set(fingerprint, "pixel_rule", "%s", sizing->rule->name);
    vl_fingerprint_set(fingerprint, "min_pixels", "%" PRId64, sizing->image_pixels.min);
    vl_fingerprint_set(fingerprint, "max_pixels", "%" PRId64, sizing->image_pixels.max);
    vl_fingerprint_set(fingerprint, "the range of video pixels", "%" PRId64 " to %" PRId64,
                       sizing->video_pixels.min, sizing->video_pixels.max);
    if (sizing->rule->describe)
        sizing->rule->describe(sizing, summary);
}

/* Qwen's pixel rules. Pictures follow transformers. Clips follow qwen-vl-utils in Qwen2-VL and Qwen2.5-VL,
 * and transformers in Qwen3-VL, whose limits are on a whole clip. */
#include "prep/image/fit.h"
#include "prep/samples/pixels/rule.h"

#include <math.h>

enum { CLIP_MAX_TOKENS = 16384, CLIP_MAX_FRAMES = 768 };

vl_status vl_qwen_fit_image(const vl_sizing *sizing, const vl_video_rule *wishes, vl_extent source,
                            vl_extent *size, vl_error *err)
{
    if (!vl_limits_size(wishes)) {
        VL_TRY(vl_unmet_key_refuse(&sizing->unmet[VL_IMAGE_SIZE], err));
        if (sizing->images_unresized_by)
            return vl_keep_size(sizing, sizing->images_unresized_by, source, size, err);
    }
    vl_fit_rule rule = {vl_medium_side_multiple(sizing->config), (double)sizing->image_pixels.min,
                        (double)sizing->image_pixels.max};
    if (wishes->min_pixels > 0) {
        rule.min_pixels = wishes->min_pixels;
        rule.max_pixels = fmax(rule.max_pixels, rule.min_pixels);
    }
    if (wishes->max_pixels > 0) {
        rule.max_pixels = wishes->max_pixels;
        rule.min_pixels = fmin(rule.min_pixels, rule.max_pixels);
    }
    return vl_fit(&rule, wishes->resized.height ? wishes->resized : source, size, err);
}

const vl_pixel_rule vl_qwen2_pixels = {
    .name = "qwen2-vl",
    .is_family_rule = true,
    .fit_image = vl_qwen_fit_image,
    .choose_clip = vl_clip_choose,
};

static vl_status adjust_qwen3(const vl_settings *settings, vl_sizing *sizing, vl_error *err)
{
    (void)settings, (void)err;
    const vl_pixel_limits *inherited = &sizing->config->processor.video;
    int64_t side = vl_medium_side_multiple(sizing->config), pair = sizing->config->tower.temporal_patch_size;
    int64_t given = sizing->options->video_total_pixels * pair;
    sizing->video_pixels.max =
        given ? given : VL_MIN(inherited->max_pixels, CLIP_MAX_TOKENS * side * side * pair);
    sizing->video_pixels.min = VL_MIN(inherited->min_pixels, sizing->video_pixels.max);
    return VL_OK;
}

/* The count may be odd. The tower then repeats the last frame. */
static vl_status choose_qwen3_clip(const vl_timeline *timeline, const vl_video_rule *rule, vl_clip *clip,
                                   vl_error *err)
{
    vl_video_rule singly = *rule;
    if (!vl_limits_size(rule)) {
        singly.frame_factor = 1;
        singly.max_frames = rule->max_frames ? rule->max_frames : CLIP_MAX_FRAMES;
    }
    return vl_clip_choose(timeline, &singly, clip, err);
}

static vl_extent scale_sides(vl_extent size, double scale)
{
    return (vl_extent){(int32_t)(size.height * scale), (int32_t)(size.width * scale)};
}

static vl_status refit_qwen3_clip(const vl_sizing *sizing, const vl_video_rule *rule, vl_extent source,
                                  int32_t frames, vl_clip *clip, vl_error *err)
{
    vl_extent *size = &clip->size;
    if (vl_limits_size(rule))
        return VL_OK;
    const vl_processor_config *files = &sizing->config->processor;
    if (files->video_unresized_by && rule->total_pixels <= 0) {
        VL_TRY(vl_keep_size(sizing, files->video_unresized_by, source, size, err));
        return vl_clip_check_size(frames, *size, err);
    }

    double factor = rule->factor, count = VL_MAX(frames, rule->frame_factor);
    if (VL_MIN(source.height, source.width) < factor)
        source = scale_sides(source, factor / VL_MIN(source.height, source.width));
    VL_TRY(vl_fit(&(vl_fit_rule){rule->factor, 0, INFINITY}, source, size, err));

    double max =
        rule->total_pixels > 0 ? rule->total_pixels * rule->frame_factor : (double)sizing->video_pixels.max;
    double min = fmin((double)sizing->video_pixels.min, max);
    if (files->frame_max_tokens)
        max = count *
              fmax(fmin(files->frame_max_tokens * factor * factor, floor(max / count)), floor(min * 1.05));
    double rounded = nearbyint(count / rule->frame_factor) * rule->frame_factor * size->height * size->width;
    double volume = count * source.height * source.width;
    if (rounded > max) {
        double shrink = sqrt(volume / max);
        size->height = (int32_t)(fmax(floor(source.height / shrink / factor), 1) * factor);
        size->width = (int32_t)(fmax(floor(source.width / shrink / factor), 1) * factor);
    } else if (rounded < min) {
        double grow = sqrt(min / volume);
        size->height = (int32_t)(ceil(source.height * grow / factor) * factor);
        size->width = (int32_t)(ceil(source.width * grow / factor) * factor);
    }
    return vl_clip_check_size(frames, *size, err);
}

const vl_pixel_rule vl_qwen3_pixels = {
    .name = "qwen3-vl",
    .is_family_rule = true,
    .adjust = adjust_qwen3,
    .fit_image = vl_qwen_fit_image,
    .choose_clip = choose_qwen3_clip,
    .refit_clip = refit_qwen3_clip,
};

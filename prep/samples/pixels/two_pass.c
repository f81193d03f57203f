/* Rules of scripts that resize a picture themselves before transformers' processor sees it. Each pass rounds
 * to 8 bits, so both are needed for the same pixels. */
#include "prep/image/fit.h"
#include "prep/samples/pixels/rule.h"

#include <math.h>

enum { WIDEST_MIN_TOKENS = 4, WIDEST_MAX_TOKENS = 16384 }; /* qwen-vl-utils' defaults */

/* How a rule takes its two passes. */
typedef struct {
    vl_status (*first)(const vl_sizing *sizing, vl_extent source, vl_extent *size, vl_error *err);
    vl_filter first_filter;
    vl_status (*second)(const vl_sizing *sizing, vl_extent source, vl_extent *size,
                        vl_error *err); /* or NULL */
} passes;

static vl_status fit_within(const vl_sizing *sizing, vl_pixel_range range, bool as_utils, vl_extent source,
                            vl_extent *size, vl_error *err)
{
    vl_fit_rule rule = {vl_medium_side_multiple(sizing->config), (double)range.min, (double)range.max,
                        as_utils};
    return vl_fit(&rule, source, size, err);
}

/* The size that the flags put in the source's place, or else 0 x 0. */
static vl_extent asked_size(const vl_sizing *sizing)
{
    return (vl_extent){(int32_t)sizing->options->image_resized_height,
                       (int32_t)sizing->options->image_resized_width};
}

static vl_status utils_by_default(const vl_sizing *sizing, vl_extent source, vl_extent *size, vl_error *err)
{
    int64_t side = vl_medium_side_multiple(sizing->config);
    vl_pixel_range widest = {WIDEST_MIN_TOKENS * side * side, WIDEST_MAX_TOKENS * side * side};
    return fit_within(sizing, widest, true, asked_size(sizing).height ? asked_size(sizing) : source, size,
                      err);
}

static vl_status utils_by_flags(const vl_sizing *sizing, vl_extent source, vl_extent *size, vl_error *err)
{
    return asked_size(sizing).height ? utils_by_default(sizing, source, size, err)
                                     : fit_within(sizing, sizing->image_pixels, true, source, size, err);
}

static vl_status processor_by_flags(const vl_sizing *sizing, vl_extent source, vl_extent *size, vl_error *err)
{
    VL_TRY(vl_unmet_key_refuse(&sizing->unmet[VL_IMAGE_SIZE], err));
    if (sizing->images_unresized_by)
        return vl_keep_size(sizing, sizing->images_unresized_by, source, size, err);
    return fit_within(sizing, sizing->image_pixels, false, source, size, err);
}

static vl_status processor_by_checkpoint(const vl_sizing *sizing, vl_extent source, vl_extent *size,
                                         vl_error *err)
{
    const vl_processor_config *files = &sizing->config->processor;
    VL_TRY(vl_unmet_key_refuse(&files->unmet[VL_IMAGE_SIZE], err));
    if (files->images_unresized_by)
        return vl_keep_size(sizing, files->images_unresized_by, source, size, err);
    const vl_pixel_limits *limits = &files->image;
    return fit_within(sizing, (vl_pixel_range){limits->min_pixels, limits->max_pixels}, false, source, size,
                      err);
}

/* A page of about the expected size is halved. Any other is brought to the size that such a page gets. */
static vl_status halve_page(const vl_sizing *sizing, vl_extent source, vl_extent *size, vl_error *err)
{
    enum { SHORTEST = 1800, EXPECTED = 2048, LONGEST = 2200 };
    (void)err;
    int64_t longer = VL_MAX(source.height, source.width);
    int64_t divisor = longer >= SHORTEST && longer <= LONGEST ? EXPECTED : longer;
    *size = (vl_extent){(int32_t)VL_MAX((int64_t)source.height * (EXPECTED / 2) / divisor, 1),
                        (int32_t)VL_MAX((int64_t)source.width * (EXPECTED / 2) / divisor, 1)};
    *size = asked_size(sizing).height ? asked_size(sizing) : *size;
    return VL_OK;
}

/* LLaMA-Factory's: into the range by area, and then to sides and a shape that Qwen's processor takes. */
static vl_extent scale_into(vl_pixel_range range, vl_extent size)
{
    enum { SHORTEST_SIDE = 28, MENDED_RATIO = 180 };
    for (int is_max = 1; is_max >= 0; is_max--) {
        double area = (double)size.width * size.height, limit = (double)(is_max ? range.max : range.min);
        double scale = (is_max ? area > limit : area < limit) ? sqrt(limit / area) : 1;
        size = (vl_extent){(int32_t)fmax(size.height * scale, 1), (int32_t)fmax(size.width * scale, 1)};
    }
    size = (vl_extent){VL_MAX(size.height, SHORTEST_SIDE), VL_MAX(size.width, SHORTEST_SIDE)};
    if (size.width > (int64_t)VL_MAX_ASPECT_RATIO * size.height)
        size.width = size.height * MENDED_RATIO;
    if (size.height > (int64_t)VL_MAX_ASPECT_RATIO * size.width)
        size.height = size.width * MENDED_RATIO;
    return size;
}

static vl_status scale_by_flags(const vl_sizing *sizing, vl_extent source, vl_extent *size, vl_error *err)
{
    (void)err;
    *size = asked_size(sizing).height ? asked_size(sizing) : scale_into(sizing->image_pixels, source);
    return VL_OK;
}

/* The count may be odd. The tower then repeats the last frame. */
static vl_status choose_singly(const vl_timeline *timeline, const vl_video_rule *rule, vl_clip *clip,
                               vl_error *err)
{
    vl_video_rule singly = *rule;
    singly.frame_factor = 1;
    return vl_clip_choose(timeline, &singly, clip, err);
}

static vl_status scale_frames(const vl_sizing *sizing, const vl_video_rule *rule, vl_extent source,
                              int32_t frames, vl_clip *clip, vl_error *err)
{
    if (rule->resized.height)
        return VL_OK;
    vl_pixel_range any = {0, INT32_MAX};
    VL_TRY(fit_within(sizing, any, false, scale_into(sizing->video_pixels, source), &clip->size, err));
    return vl_clip_check_size(frames, clip->size, err);
}

/* The processor enlarges what the first pass leaves below its own limit, and so must a server. */
static void keep_checkpoint_minimum(const vl_sizing *sizing, vl_summary *summary)
{
    vl_pixel_range *range = &summary->image_pixels;
    range->min = VL_MAX(range->min, sizing->config->processor.image.min_pixels);
    range->max = VL_MAX(range->max, range->min);
}

static vl_status fit_image(const vl_sizing *sizing, const vl_video_rule *wishes, vl_extent source,
                           vl_extent *size, vl_error *err)
{
    const passes *steps = sizing->rule->details;
    if (wishes->min_pixels > 0 || wishes->max_pixels > 0 ||
        !vl_extent_equal(wishes->resized, asked_size(sizing)))
        return vl_fail(err, VL_BAD_DATA, "the %s pixel rule takes no sizes from a record",
                       sizing->rule->name);
    VL_TRY(steps->first(sizing, source, size, err));
    return steps->second ? steps->second(sizing, *size, size, err) : VL_OK;
}

static void shape_image(const vl_sizing *sizing, vl_image *image, vl_extent size)
{
    const passes *steps = sizing->rule->details;
    vl_extent between;
    vl_error ignored; /* fit_image() has accepted this size */
    if (steps->first(sizing, image->size, &between, &ignored) == VL_OK)
        vl_image_resize(image, between, steps->first_filter);
    vl_image_resize(image, size, VL_FILTER_BICUBIC);
}

const vl_pixel_rule vl_qwen_vl_utils_pixels = {
    .name = "qwen-vl-utils",
    .fit_image = fit_image,
    .shape_image = shape_image,
    .choose_clip = vl_clip_choose,
    .caps_frames = true,
    .details = &(const passes){utils_by_flags, VL_FILTER_BICUBIC},
};

const vl_pixel_rule vl_qwen_vl_cls_pixels = {
    .name = "qwen-vl-cls",
    .fit_image = fit_image,
    .shape_image = shape_image,
    .choose_clip = vl_clip_choose,
    .caps_frames = true,
    .details = &(const passes){utils_by_flags, VL_FILTER_BICUBIC, processor_by_checkpoint},
};

const vl_pixel_rule vl_aguvis_pixels = {
    .name = "aguvis",
    .fit_image = fit_image,
    .shape_image = shape_image,
    .details = &(const passes){utils_by_default, VL_FILTER_BICUBIC, processor_by_flags},
};

const vl_pixel_rule vl_olmocr_pixels = {
    .name = "olmocr",
    .fit_image = fit_image,
    .shape_image = shape_image,
    .details = &(const passes){halve_page, VL_FILTER_LANCZOS, processor_by_flags},
};

const vl_pixel_rule vl_llama_factory_pixels = {
    .name = "llama-factory",
    .describe = keep_checkpoint_minimum,
    .fit_image = fit_image,
    .shape_image = shape_image,
    .choose_clip = choose_singly,
    .refit_clip = scale_frames,
    .details = &(const passes){scale_by_flags, VL_FILTER_BICUBIC, processor_by_checkpoint},
};

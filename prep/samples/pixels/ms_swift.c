/* ms-swift's sizes: those of qwen-vl-utils, whose limits are whole numbers of tokens. */
#include "prep/image/fit.h"
#include "prep/samples/pixels/rule.h"

#include <math.h>
#include <stdlib.h>

enum { IMAGE_MIN_TOKENS = 4, IMAGE_MAX_TOKENS = 16384, FRAME_MIN_TOKENS = 128 };

/* A count of tokens goes before an area. Without either, it gives `otherwise` tokens' worth. */
static int64_t limit(const vl_sizing *sizing, int64_t tokens, int64_t pixels, int64_t otherwise)
{
    int64_t side = vl_medium_side_multiple(sizing->config), area = side * side;
    return area * (tokens ? tokens : pixels ? VL_MAX(pixels / area, 1) : otherwise);
}

static vl_status adjust(const vl_settings *settings, vl_sizing *sizing, vl_error *err)
{
    (void)err;
    const vl_data_options *options = &settings->data;
    const vl_ms_swift_options *own = &options->ms_swift;
    vl_pixel_range *image = &sizing->image_pixels, *frame = &sizing->frame_limits;
    image->max = limit(sizing, own->image_max_token_num, options->max_pixels, IMAGE_MAX_TOKENS);
    image->min =
        VL_MIN(limit(sizing, own->image_min_token_num, options->min_pixels, IMAGE_MIN_TOKENS), image->max);
    sizing->inherits_max_pixels = false;

    frame->min = limit(sizing, own->video_min_token_num, options->video_min_pixels, FRAME_MIN_TOKENS);
    frame->max = limit(sizing, own->video_max_token_num, options->video_max_pixels, 0);
    /* qwen-vl-utils leaves room for rounding above the lower limit. An upper limit below it is meant, though.
     */
    if (frame->max >= frame->min)
        frame->max = VL_MAX(frame->max, (int64_t)((double)frame->min * 1.05));
    else if (frame->max)
        frame->min = frame->max;
    sizing->video_pixels = (vl_pixel_range){frame->min, frame->max ? frame->max : sizing->video_pixels.max};
    return VL_OK;
}

/* No limit is the checkpoint's. */
static void describe(const vl_sizing *sizing, vl_summary *summary)
{
    free(summary->pixel_source);
    summary->pixel_source = vl_format("the %s rule and its settings", sizing->rule->name);
}

static vl_status fit_image(const vl_sizing *sizing, const vl_video_rule *wishes, vl_extent source,
                           vl_extent *size, vl_error *err)
{
    if (vl_limits_size(wishes))
        return vl_qwen_fit_image(sizing, wishes, source, size, err);
    double most = (double)sizing->options->ms_swift.shrink_to_pixels;
    if (most > 0 && (double)source.width * source.height > most) {
        double ratio = (double)source.width / source.height, height = sqrt(most / ratio);
        source = (vl_extent){(int32_t)fmax(height, 1), (int32_t)fmax(height * ratio, 1)};
    }
    vl_fit_rule rule = {vl_medium_side_multiple(sizing->config), (double)sizing->image_pixels.min,
                        (double)sizing->image_pixels.max, true};
    return vl_fit(&rule, source, size, err);
}

const vl_pixel_rule vl_ms_swift_pixels = {
    .name = "ms-swift",
    .adjust = adjust,
    .describe = describe,
    .fit_image = fit_image,
    .choose_clip = vl_clip_choose,
};

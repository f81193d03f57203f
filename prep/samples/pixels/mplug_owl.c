/* mPLUG-Owl's pixel rule: every picture is stretched to the tower's one size. */
#include "prep/samples/pixels/rule.h"

static vl_status adjust(const vl_settings *settings, vl_sizing *sizing, vl_error *err)
{
    (void)settings, (void)err;
    int64_t side = sizing->config->tower.image_size;
    sizing->image_pixels = (vl_pixel_range){side * side, side * side};
    return VL_OK;
}

static vl_status fit_image(const vl_sizing *sizing, const vl_video_rule *wishes, vl_extent source,
                           vl_extent *size, vl_error *err)
{
    (void)source;
    *size = (vl_extent){sizing->config->tower.image_size, sizing->config->tower.image_size};
    if (wishes->resized.height && !vl_extent_equal(wishes->resized, *size))
        return vl_fail(err, VL_USAGE, "the size %dx%d is asked for, but the model takes only %dx%d",
                       wishes->resized.width, wishes->resized.height, size->width, size->height);
    return VL_OK;
}

const vl_pixel_rule vl_mplug_owl_pixels = {
    .name = "mplug-owl",
    .has_one_size = true,
    .adjust = adjust,
    .fit_image = fit_image,
};

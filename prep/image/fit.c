#include "prep/image/fit.h"

#include <math.h>

vl_status vl_fit(const vl_fit_rule *rule, vl_extent size, vl_extent *fitted, vl_error *err)
{
    double height = size.height, width = size.width, factor = rule->factor;
    if (size.height < 1 || size.width < 1)
        return vl_fail(err, VL_BAD_DATA, "a size of %dx%d holds no pixel", size.width, size.height);
    if (fmax(height, width) / fmin(height, width) > VL_MAX_ASPECT_RATIO)
        return vl_fail(err, VL_BAD_DATA, "%dx%d has an aspect ratio over %d", size.width, size.height,
                       VL_MAX_ASPECT_RATIO);

    double least = rule->round_up_thin_sides ? 1 : 0;
    double rows = fmax(least, rint(height / factor)), columns = fmax(least, rint(width / factor));
    double area = rows * factor * columns * factor;
    if (area > rule->max_pixels) {
        double shrink = sqrt(height * width / rule->max_pixels);
        rows = floor(height / shrink / factor);
        columns = floor(width / shrink / factor);
    } else if (area < rule->min_pixels) {
        double grow = sqrt(rule->min_pixels / (height * width));
        rows = ceil(height * grow / factor);
        columns = ceil(width * grow / factor);
    }
    height = fmax(rows, 1) * factor;
    width = fmax(columns, 1) * factor;
    if (height * width > VL_IMAGE_MAX_PIXELS)
        return vl_fail(err, VL_BAD_DATA, "a resize to %.0fx%.0f is over the limit of %d pixels", width,
                       height, VL_IMAGE_MAX_PIXELS);
    *fitted = (vl_extent){(int32_t)height, (int32_t)width};
    return VL_OK;
}

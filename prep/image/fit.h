/* Qwen's rule for the size at which the tower sees a picture. */
#pragma once

#include "prep/image/pixels/pixels.h"

enum { VL_MAX_ASPECT_RATIO = 200 };

typedef struct {
    int32_t factor; /* sides become multiples of this: patch size x merge size */
    double min_pixels, max_pixels;
    /* A side of half the factor or less rounds to 0 in transformers, which then scales up to min_pixels.
     * qwen-vl-utils rounds it to the factor; this asks for that. */
    bool round_up_thin_sides;
} vl_fit_rule;

/* An aspect ratio above the limit is bad data. The message does not name the file. */
vl_status vl_fit(const vl_fit_rule *rule, vl_extent size, vl_extent *fitted, vl_error *err);

/* The boxes and points in a text, in the forms that models write them:
 *
 *     (1,2),(3,4)    [1, 2, 3, 4]    <loc_1><loc_2><loc_3><loc_4>    x=0.1, y=0.2    {"x1": 1, "y1": 2, ...}
 *
 * Numbers with only such punctuation between them form a run. A run of four, or of a multiple of four, is
 * boxes by their corners; any other even run is points. A text may also hold dates and prices, so runs that
 * start without a bracket, an axis or <loc_ count only if there is no other. */
#pragma once

#include "train/scores/text.h"

typedef struct {
    double left, top, right, bottom; /* a point has the same two twice */
    bool is_point;
} vl_region;

typedef VL_LIST(vl_region) vl_regions;

/* In the text's order. Free `items`. */
vl_regions vl_regions_in(vl_passage text);
vl_regions vl_boxes_in(vl_passage text); /* without the points */

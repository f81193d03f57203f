/* ScreenSpot's accuracy: whether the answer's first point, or the centre of its first box, lies in one of the
 * reference's boxes or on its edge. */
#include "train/scores/regions.h"
#include "train/scores/score.h"

#include <stdlib.h>

static bool holds_centre(vl_region box, vl_region region)
{
    double x = (region.left + region.right) / 2, y = (region.top + region.bottom) / 2;
    return box.left <= x && x <= box.right && box.top <= y && y <= box.bottom;
}

static vl_grade compare(vl_passage answer, vl_passage reference)
{
    vl_regions given = vl_regions_in(answer), wanted = vl_boxes_in(reference);
    bool hits = false;
    for (size_t i = 0; given.count && i < wanted.count; i++)
        hits |= holds_centre(wanted.items[i], given.items[0]);
    free(given.items);
    free(wanted.items);
    return wanted.count ? vl_graded(hits) : (vl_grade){0};
}

const vl_score vl_point_in_box_score = {"point_in_box", compare, .reads_boxes = true, .needs = "a box"};

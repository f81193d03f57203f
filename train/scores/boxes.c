/* The scores of boxes and points. */
#include "train/scores/regions.h"
#include "train/scores/score.h"

#include <math.h>
#include <stdlib.h>

/* Intersection over union. Several boxes are paired off, the best overlap first, and one left over counts 0.
 */

static double area(vl_region box)
{
    return fmax(box.right - box.left, 0) * fmax(box.bottom - box.top, 0);
}

static double overlap(vl_region a, vl_region b)
{
    double shared = area((vl_region){fmax(a.left, b.left), fmax(a.top, b.top), fmin(a.right, b.right),
                                     fmin(a.bottom, b.bottom)});
    return shared > 0 ? shared / (area(a) + area(b) - shared) : 0;
}

/* Empties the two boxes of the best pair. */
static double take_best_pair(vl_regions *given, vl_regions *wanted)
{
    double best = 0;
    vl_region *pair[2] = {0};
    for (size_t i = 0; i < given->count; i++) {
        for (size_t j = 0; j < wanted->count; j++) {
            double value = overlap(given->items[i], wanted->items[j]);
            if (value > best) {
                best = value;
                pair[0] = &given->items[i];
                pair[1] = &wanted->items[j];
            }
        }
    }
    if (pair[0])
        *pair[0] = *pair[1] = (vl_region){0};
    return best;
}

static vl_grade compare_boxes(vl_passage answer, vl_passage reference)
{
    vl_regions given = vl_boxes_in(answer), wanted = vl_boxes_in(reference);
    double sum = 0;
    for (double best; (best = take_best_pair(&given, &wanted)) > 0;)
        sum += best;
    free(given.items);
    free(wanted.items);
    return wanted.count ? vl_graded(sum / (double)VL_MAX(given.count, wanted.count)) : (vl_grade){0};
}

const vl_score vl_iou_score = {"iou", compare_boxes, .reads_boxes = true, .needs = "a box"};

/* ScreenSpot's accuracy: whether the answer's first point, or the centre of its first box, lies in one of the
 * reference's boxes or on its edge. */

static bool holds_centre(vl_region box, vl_region region)
{
    double x = (region.left + region.right) / 2, y = (region.top + region.bottom) / 2;
    return box.left <= x && x <= box.right && box.top <= y && y <= box.bottom;
}

static vl_grade compare_point(vl_passage answer, vl_passage reference)
{
    vl_regions given = vl_regions_in(answer), wanted = vl_boxes_in(reference);
    bool hits = false;
    for (size_t i = 0; given.count && i < wanted.count; i++)
        hits |= holds_centre(wanted.items[i], given.items[0]);
    free(given.items);
    free(wanted.items);
    return wanted.count ? vl_graded(hits) : (vl_grade){0};
}

const vl_score vl_point_in_box_score = {"point_in_box", compare_point, .reads_boxes = true, .needs = "a box"};

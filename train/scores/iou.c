/* Intersection over union. Several boxes are paired off, the best overlap first, and one left over counts 0.
 */
#include "train/scores/regions.h"
#include "train/scores/score.h"

#include <math.h>
#include <stdlib.h>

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

static vl_grade compare(vl_passage answer, vl_passage reference)
{
    vl_regions given = vl_boxes_in(answer), wanted = vl_boxes_in(reference);
    double sum = 0;
    for (double best; (best = take_best_pair(&given, &wanted)) > 0;)
        sum += best;
    free(given.items);
    free(wanted.items);
    return wanted.count ? vl_graded(sum / (double)VL_MAX(given.count, wanted.count)) : (vl_grade){0};
}

const vl_score vl_iou_score = {"iou", compare, .reads_boxes = true, .needs = "a box"};

#include "train/model/layers/rotary.h"

#include "kernels/operations/rotary.h"

#include <math.h>

void vl_rotary_reserve(vl_rotary *rotary, vl_staging *stage, int head_size)
{
    rotary->pairs = head_size / 2;
    rotary->axes = vl_stage_take(stage, rotary->pairs, sizeof(int32_t));
    rotary->frequencies = vl_stage_take(stage, rotary->pairs, sizeof(float));
}

void vl_rotary_set(vl_rotary *rotary, int pair, int axis, double base, int step, int steps)
{
    /* In float32 at each step, as the models were trained. */
    ((float *)rotary->frequencies.host)[pair] = 1 / powf((float)base, (float)step / (float)steps);
    ((int32_t *)rotary->axes.host)[pair] = axis;
}

void vl_rotary_scale(vl_rotary *rotary, const vl_rotary_scaling *scaling)
{
    float *frequencies = rotary->frequencies.host;
    for (int pair = 0; scaling->factor > 0 && pair < rotary->pairs; pair++) {
        double turns = scaling->context * frequencies[pair] / (2 * M_PI);
        double kept = fmin(fmax((turns - scaling->low) / (scaling->high - scaling->low), 0), 1);
        frequencies[pair] = (float)(frequencies[pair] * (kept + (1 - kept) / scaling->factor));
    }
}

vl_tensor vl_rotary_angles(vl_runner *run, const vl_rotary *rotary, vl_staged positions, int axes,
                           int64_t rows)
{
    vl_tensor angles = vl_take_as(run, VL_F32, rows, 2 * (int64_t)rotary->pairs, VL_KEPT);
    vl_op_rotary_angles(run->k, angles, vl_matrix(positions.device, VL_F32, axes, rows), rotary->axes.device,
                        rotary->frequencies.device);
    return angles;
}

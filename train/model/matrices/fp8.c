/* Which of a linear layer's matmuls run in FP8, and their operands: W and x in E4M3, and dy in E5M2. FP8
 * matmuls read both operands along the sum, so the backward pass needs transposed copies. */
#include "train/model/matrices/operands.h"

/* A stack is deep from this many blocks on. In a shallower one, the ends would be much of the work. */
enum { FP8_MULTIPLE = 16, DEEP_STACK = 8 };

/* The matmuls whose rounding turns the gradient most for the time that it saves, by
 * scripts/bench/fp8_scales.py. An error in the forward pass reaches every gradient, and one in the queries or
 * keys is exponentiated. A tower's own gradients suffer far more from its errors than the decoder's do. */
static bool is_sensitive(const vl_linear *linear, vl_direction direction)
{
    const vl_layer *layer = linear->layer;
    bool in_decoder = layer->part == VL_DECODER, deep = linear->stack_depth >= DEEP_STACK;
    if (direction == VL_BACKWARD)
        return in_decoder && linear->place == VL_INTO_MIXER;
    if (deep && layer->from_top == linear->stack_depth)
        return true;
    if (in_decoder)
        return linear->place != VL_ELSEWHERE || (deep && layer->from_top == 1);
    return layer->trained || layer->trained_below;
}

bool vl_multiplies_in_fp8(const vl_runner *run, const vl_linear *linear, vl_direction direction)
{
    return run->fp8 && linear->in_block && linear->inputs % FP8_MULTIPLE == 0 &&
           linear->outputs % FP8_MULTIPLE == 0 && !is_sensitive(linear, direction);
}

bool vl_uses_fp8(const vl_runner *run, const vl_linear *linear)
{
    return vl_multiplies_in_fp8(run, linear, VL_BACKWARD);
}

bool vl_keeps_fp8_input(const vl_runner *run, const vl_linear *linear)
{
    return vl_multiplies_in_fp8(run, linear, VL_FORWARD) && vl_is_trained(linear->weight) &&
           run->keeping == VL_KEEP_ALL;
}

static vl_tensor take_plain(vl_runner *run, vl_tensor x, vl_dtype dtype)
{
    return vl_take_as(run, dtype, x.rows, x.columns, VL_SCRATCH);
}

static vl_tensor take_transposed(vl_runner *run, vl_tensor x, vl_dtype dtype, vl_life life)
{
    return vl_take_as(run, dtype, x.columns, vl_round_up(x.rows, FP8_MULTIPLE), life);
}

/* Rounds x into those of the copies that have room. `life` is that of the scale that they share. */
static vl_fp8_copies round_into(vl_runner *run, vl_fp8_copies copies, vl_tensor x, vl_life life)
{
    if (!copies.plain.data && !copies.transposed.data)
        return copies;
    copies.plain.largest = copies.transposed.largest = vl_take_bytes(run, sizeof(float), life);
    vl_op_to_fp8(run->k, copies.plain, copies.transposed, x);
    return copies;
}

vl_fp8_copies vl_fp8_input(vl_runner *run, const vl_linear *linear, vl_tensor x)
{
    if (!vl_multiplies_in_fp8(run, linear, VL_FORWARD))
        return (vl_fp8_copies){x};
    vl_fp8_copies room = {take_plain(run, x, VL_F8_E4M3)};
    if (vl_keeps_fp8_input(run, linear))
        room.transposed = take_transposed(run, x, VL_F8_E4M3, VL_KEPT);
    return round_into(run, room, x, vl_kept_until(run, VL_KEEP_ALL));
}

vl_tensor vl_fp8_transposed_input(vl_runner *run, const vl_linear *linear, vl_tensor x)
{
    if (linear->saved.transposed_x.data)
        return linear->saved.transposed_x;
    vl_fp8_copies room = {.transposed = take_transposed(run, x, VL_F8_E4M3, VL_SCRATCH)};
    return round_into(run, room, x, VL_SCRATCH).transposed;
}

vl_fp8_copies vl_fp8_gradient(vl_runner *run, const vl_linear *linear, vl_tensor dy, bool for_input)
{
    vl_fp8_copies room = {for_input ? take_plain(run, dy, VL_F8_E5M2) : VL_NONE};
    if (vl_is_trained(linear->weight))
        room.transposed = take_transposed(run, dy, VL_F8_E5M2, VL_SCRATCH);
    return round_into(run, room, dy, VL_SCRATCH);
}

/* W is measured only at its first use after an update. */
vl_tensor vl_fp8_matrix(vl_runner *run, vl_linear *linear, vl_direction direction)
{
    vl_tensor weights = vl_linear_matrix(run, linear);
    bool forward = direction == VL_FORWARD;
    vl_tensor codes = forward ? take_plain(run, weights, VL_F8_E4M3)
                              : take_transposed(run, weights, VL_F8_E4M3, VL_SCRATCH);
    codes.largest = run->largest_weights + linear->number;
    if (linear->measured_version == run->weights_version)
        weights.largest = codes.largest;
    linear->measured_version = run->weights_version;
    vl_op_to_fp8(run->k, forward ? codes : VL_NONE, forward ? VL_NONE : codes, weights);
    return codes;
}

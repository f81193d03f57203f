#include "train/model/run/run.h"

enum { ALIGNMENT = 256 };

void vl_rehearsal_start(vl_rehearsal *rehearsal, vl_dtype dtype)
{
    rehearsal->k = (vl_kernels){
        .dtype = dtype, .rehearses = true, .flops = rehearsal->has_spans ? &rehearsal->flops : NULL};
    rehearsal->run.k = &rehearsal->k;
    /* Any address serves as the arena's, since nothing reads or writes it. */
    rehearsal->run.arena = (char *)rehearsal;
    rehearsal->run.size = INT64_C(1) << 60;
}

void *vl_take_bytes(vl_runner *run, int64_t bytes, vl_life life)
{
    bytes = vl_round_up(VL_MAX(bytes, 1), ALIGNMENT);
    VL_ASSERT(run->kept + run->scratch + bytes <= run->size);
    *(life == VL_KEPT ? &run->kept : &run->scratch) += bytes;
    run->peak = VL_MAX(run->peak, run->kept + run->scratch);
    return run->arena + (life == VL_KEPT ? run->kept - bytes : run->size - run->scratch);
}

vl_tensor vl_take_as(vl_runner *run, vl_dtype dtype, int64_t rows, int64_t columns, vl_life life)
{
    void *data = vl_take_bytes(run, rows * columns * (int64_t)vl_dtype_size(dtype), life);
    return (vl_tensor){
        data, dtype, .kept = life == VL_KEPT, .rows = rows, .columns = columns, .stride = columns};
}

vl_tensor vl_take(vl_runner *run, int64_t rows, int64_t columns, vl_life life)
{
    return vl_take_as(run, run->k->dtype, rows, columns, life);
}

vl_tensor vl_take_with_margin(vl_runner *run, int64_t rows, int64_t columns, int64_t margin, vl_life life)
{
    vl_tensor tensor = vl_columns(vl_take(run, rows, columns + margin, life), 0, columns);
    tensor.margin = (uint16_t)VL_MIN(margin, UINT16_MAX);
    return tensor;
}

vl_tensor vl_take_dense(vl_runner *run, vl_tensor tensor)
{
    return tensor.margin ? vl_take(run, tensor.rows, tensor.columns, VL_SCRATCH) : tensor;
}

vl_tensor vl_with_largest(vl_runner *run, vl_tensor tensor, vl_life life)
{
    if (run->fp8)
        tensor.largest = vl_take_bytes(run, sizeof(float), life);
    return tensor;
}

vl_tensor vl_take_gradient(vl_runner *run, int64_t rows, int64_t columns)
{
    return vl_with_largest(run, vl_take(run, rows, columns, VL_SCRATCH), VL_SCRATCH);
}

vl_tensor vl_take_reordered(vl_runner *run, vl_tensor tensor, int64_t columns, vl_life life)
{
    vl_tensor reordered = vl_take(run, tensor.rows * tensor.columns / columns, columns, life);
    reordered.largest = tensor.largest;
    return reordered;
}

vl_mark vl_mark_arena(const vl_runner *run)
{
    return (vl_mark){run->kept, run->scratch};
}

void vl_drop_scratch(vl_runner *run, vl_mark mark)
{
    run->scratch = mark.scratch;
}

vl_visit vl_enter(vl_runner *run, const vl_layer *layer, vl_direction direction)
{
    if (!run->k->rehearses) {
        run->k->range(run->k, layer->name);
        vl_unit_acquire(layer->unit, direction);
    }
    if (direction == VL_BACKWARD)
        run->keeping = VL_KEEP_ALL;
    else
        run->keeping = vl_has_backward(run, layer) ? run->recomputation : VL_KEEP_NOTHING;
    run->margins_written[VL_FORWARD] = run->repeats;
    run->margins_written[VL_BACKWARD] = false;
    run->row_keys = layer->row_keys ? layer->row_keys->device : NULL;
    return (vl_visit){layer, direction, vl_mark_arena(run)};
}

void vl_leave(vl_runner *run, vl_visit visit)
{
    vl_drop_scratch(run, visit.mark);
    if (visit.direction == VL_BACKWARD)
        run->kept = visit.mark.kept;
    if (!run->k->rehearses) {
        vl_unit_release(visit.layer->unit);
        run->k->range(run->k, NULL);
    }
}

static vl_tensor stand_in(const vl_runner *run, const vl_parameter *parameter)
{
    return vl_matrix(run->arena, run->k->dtype, parameter->rows, parameter->columns);
}

vl_tensor vl_weights_in(const vl_runner *run, const vl_parameter *parameter)
{
    if (!parameter)
        return VL_NONE;
    return run->k->rehearses ? stand_in(run, parameter) : vl_weights(parameter);
}

vl_accumulator vl_gradient_in(const vl_runner *run, const vl_parameter *parameter)
{
    if (!vl_is_trained(parameter))
        return vl_onto(VL_NONE);
    return run->k->rehearses ? vl_onto(stand_in(run, parameter)) : vl_gradient(parameter);
}

vl_tensor vl_reshape(vl_tensor tensor, int64_t columns)
{
    if (!tensor.data)
        return tensor;
    VL_ASSERT(tensor.stride == tensor.columns && tensor.rows * tensor.columns % columns == 0);
    tensor.rows = tensor.rows * tensor.columns / columns;
    tensor.stride = tensor.columns = columns;
    return vl_piecemeal(tensor);
}

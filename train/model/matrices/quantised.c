/* A quantised matrix is written out to scratch for each matmul. Where memory is shortest, that goes in slabs:
 * each gives some columns of the result, so no sum is split. */
#include "train/model/matrices/operands.h"

/* A slab holds about SQUARES squares of the matrix's shorter side. Its width is a multiple of the CPU's
 * tiles, which keeps the results of the whole matmul. */
enum { SQUARES = 3, MOST_SLABS = 4, SLAB_MULTIPLE = 256 };

int64_t vl_slab_width(const vl_runner *run, const vl_parameter *weight, int64_t columns)
{
    if (!weight->quantised || run->recomputation < VL_KEEP_INPUT)
        return columns;
    int64_t longer = VL_MAX(weight->rows, weight->columns), shorter = VL_MIN(weight->rows, weight->columns);
    int64_t slabs = VL_MIN(vl_divide_up(longer, SQUARES * shorter), MOST_SLABS);
    return VL_MIN(vl_round_up(vl_divide_up(columns, slabs), SLAB_MULTIPLE), columns);
}

void vl_dequantise(const vl_runner *run, const vl_parameter *weight, int piece, vl_submatrix part,
                   vl_tensor out)
{
    vl_quantised codes =
        run->k->rehearses ? vl_quantised_form(weight, piece) : vl_quantised_weights(weight, piece);
    vl_op_dequantise(run->k, out, &codes, part);
}

/* Fills `out` with the padded matrix from that row and column on. */
static void write_part(const vl_runner *run, const vl_parameter *weight, int64_t row, int64_t column,
                       vl_tensor out)
{
    int64_t elements = 0;
    for (int i = 0; i < weight->piece_count; i++)
        elements += weight->pieces[i].rows * weight->pieces[i].columns;
    if (elements < weight->rows * weight->columns)
        vl_op_zero(run->k, out);
    for (int i = 0; i < weight->piece_count; i++) {
        const vl_piece *piece = &weight->pieces[i];
        int64_t top = VL_MAX(row, piece->first_row);
        int64_t rows = VL_MIN(row + out.rows, piece->first_row + piece->rows) - top;
        int64_t columns = VL_MIN(out.columns, piece->columns - column);
        vl_submatrix part = {(top - piece->first_row) * piece->columns + column, piece->columns};
        if (rows > 0 && columns > 0)
            vl_dequantise(run, weight, i, part, vl_columns(vl_rows(out, top - row, rows), 0, columns));
    }
}

vl_tensor vl_dequantised_slab(vl_runner *run, const vl_linear *linear, vl_direction direction, vl_slab slab,
                              vl_tensor joined)
{
    bool forward = direction == VL_FORWARD;
    int64_t rows = forward ? slab.count : linear->outputs + joined.rows;
    int64_t columns = forward ? linear->inputs + joined.columns : slab.count;
    int64_t stride = joined.data ? vl_round_up(columns, VL_PADDED_WIDTH) : columns;
    vl_tensor out = vl_columns(vl_take(run, rows, stride, VL_SCRATCH), 0, columns);
    if (forward)
        write_part(run, linear->weight, slab.first, 0, vl_columns(out, 0, linear->inputs));
    else
        write_part(run, linear->weight, 0, slab.first, vl_rows(out, 0, linear->outputs));
    if (joined.data && forward)
        vl_copy(run, vl_columns(out, linear->inputs, joined.columns),
                vl_rows(joined, slab.first, slab.count));
    else if (joined.data)
        vl_copy(run, vl_rows(out, linear->outputs, joined.rows), vl_columns(joined, slab.first, slab.count));
    return out;
}

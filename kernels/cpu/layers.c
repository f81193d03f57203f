/* The light layers between matmuls: patches, rotary positions, activations and dropout. */
#include "kernels/common/dropped.h"
#include "kernels/cpu/operations.h"

typedef struct {
    vl_tensor out;
    const vl_patching *patching;
    float values[3][256];
} patch_pass;

static void patch_row(const void *context, int64_t row)
{
    const patch_pass *pass = context;
    const vl_patching *patching = pass->patching;
    vl_patch_corner corner = vl_patch_corner_of(patching, (int)row);
    float *out = vl_cpu_row(pass->out, row), *end = out + pass->out.columns;
    VL_ASSERT(out);
    for (int channel = 0; channel < 3; channel++)
        for (int time = 0; time < patching->temporal_patch_size; time++)
            for (int y = 0; y < patching->patch_size; y++) {
                int64_t frame = VL_MIN(corner.frame + time, patching->frames - 1);
                int64_t first = (frame * patching->height + corner.y + y) * patching->width + corner.x;
                for (int x = 0; x < patching->patch_size; x++)
                    *out++ = pass->values[channel][patching->pixels[(first + x) * 3 + channel]];
            }
    while (out < end)
        *out++ = 0;
}

static void patches(const vl_kernels *k, vl_tensor out, const vl_patching *patching)
{
    VL_ASSERT(out.columns >= 3 * patching->temporal_patch_size * patching->patch_size * patching->patch_size);
    patch_pass pass = {out, patching};
    for (int channel = 0; channel < 3; channel++)
        for (int level = 0; level < 256; level++)
            pass.values[channel][level] =
                vl_pixel_value(level, patching->mean[channel], patching->deviation[channel]);
    vl_cpu_each_row(k, out, patch_row, &pass);
}

typedef struct {
    vl_tensor angles, positions;
    const int32_t *axes;
    const float *frequencies;
} angle_pass;

static void angle_row(const void *context, int64_t row)
{
    const angle_pass *pass = context;
    int64_t half = pass->angles.columns / 2;
    float *angles = vl_cpu_row(pass->angles, row);
    for (int64_t i = 0; i < half; i++)
        sincosf(vl_cpu_row(pass->positions, pass->axes[i])[row] * pass->frequencies[i], &angles[half + i],
                &angles[i]);
}

static void rotary_angles(const vl_kernels *k, vl_tensor angles, vl_tensor positions, const int32_t *axes,
                          const float *frequencies)
{
    vl_cpu_each_row(k, angles, angle_row, &(angle_pass){angles, positions, axes, frequencies});
}

typedef struct {
    vl_tensor x, angles;
    int64_t head_size;
    float direction;
} rotary_pass;

static void rotate_row(const void *context, int64_t row)
{
    const rotary_pass *pass = context;
    int64_t half = pass->angles.columns / 2;
    const float *cosines = vl_cpu_row(pass->angles, row), *sines = cosines + half;
    for (int64_t first = 0; first < pass->x.columns; first += pass->head_size) {
        float *head = vl_cpu_row(pass->x, row) + first;
        for (int64_t i = 0; i < half; i++) {
            float low = head[i], high = head[half + i], sine = pass->direction * sines[i];
            head[i] = low * cosines[i] - high * sine;
            head[half + i] = high * cosines[i] + low * sine;
        }
    }
}

static void rotary(const vl_kernels *k, vl_tensor x, int head_size, vl_tensor angles, bool inverse)
{
    VL_ASSERT(angles.rows >= x.rows && x.columns % head_size == 0 && angles.columns <= head_size);
    vl_cpu_each_row(k, x, rotate_row, &(rotary_pass){x, angles, head_size, inverse ? -1 : 1});
    vl_cpu_raise_largest(x);
}

typedef struct {
    vl_activation kind;
    vl_tensor out, x, gradient;
} activation_pass;

static void activate_row(const void *context, int64_t row)
{
    const activation_pass *pass = context;
    float *out = vl_cpu_row(pass->out, row), *x = vl_cpu_row(pass->x, row);
    for (int64_t i = 0; i < pass->x.columns; i++)
        out[i] = vl_activation_at(pass->kind, x[i]).value;
}

static void activate(const vl_kernels *k, vl_activation kind, vl_tensor out, vl_tensor x)
{
    VL_ASSERT(vl_same_shape(out, x));
    vl_cpu_each_row(k, x, activate_row, &(activation_pass){kind, out, x});
    vl_cpu_note_largest(out);
}

static void activate_backward_row(const void *context, int64_t row)
{
    const activation_pass *pass = context;
    float *gradient = vl_cpu_row(pass->gradient, row), *x = vl_cpu_row(pass->x, row);
    for (int64_t i = 0; i < pass->x.columns; i++)
        gradient[i] *= vl_activation_at(pass->kind, x[i]).slope;
}

static void activate_backward(const vl_kernels *k, vl_activation kind, vl_tensor gradient, vl_tensor x)
{
    VL_ASSERT(vl_same_shape(gradient, x));
    vl_cpu_each_row(k, x, activate_backward_row, &(activation_pass){kind, .x = x, .gradient = gradient});
    vl_cpu_note_largest(gradient);
}

static void swiglu_row(const void *context, int64_t row)
{
    const activation_pass *pass = context;
    float *out = vl_cpu_row(pass->out, row), *gate = vl_cpu_row(pass->x, row), *up = gate + pass->out.columns;
    for (int64_t i = 0; i < pass->out.columns; i++)
        out[i] = vl_activation_at(VL_SILU, gate[i]).value * up[i];
}

static void swiglu(const vl_kernels *k, vl_tensor out, vl_tensor gate_up)
{
    VL_ASSERT(out.rows == gate_up.rows && 2 * out.columns == gate_up.columns);
    vl_cpu_each_row(k, out, swiglu_row, &(activation_pass){VL_SILU, out, gate_up});
    vl_cpu_note_largest(out);
}

static void swiglu_backward_row(const void *context, int64_t row)
{
    const activation_pass *pass = context;
    float *gate = vl_cpu_row(pass->x, row), *up = gate + pass->gradient.columns;
    float *out = vl_cpu_row(pass->out, row), *gradients = vl_cpu_row(pass->gradient, row);
    for (int64_t i = 0; i < pass->gradient.columns; i++) {
        vl_activated silu = vl_activation_at(VL_SILU, gate[i]);
        float gradient = gradients[i];
        if (out)
            out[i] = silu.value * up[i];
        gate[i] = gradient * up[i] * silu.slope;
        up[i] = gradient * silu.value;
    }
}

static void swiglu_backward(const vl_kernels *k, vl_tensor gate_up, vl_tensor out_gradient, vl_tensor out)
{
    VL_ASSERT(out_gradient.rows == gate_up.rows && 2 * out_gradient.columns == gate_up.columns);
    VL_ASSERT(vl_absent_or_like(out, out_gradient));
    vl_cpu_each_row(k, gate_up, swiglu_backward_row, &(activation_pass){VL_SILU, out, gate_up, out_gradient});
    vl_cpu_note_largest(gate_up);
    vl_cpu_note_largest(out);
}

typedef struct {
    const vl_dropout *dropout;
    vl_accumulator out;
    vl_tensor x;
} dropout_pass;

static void drop_run(const void *context, vl_cpu_run run)
{
    const dropout_pass *pass = context;
    float values[VL_RUN], probability = pass->dropout->probability, scale = vl_dropout_scale(probability);
    uint64_t key = pass->dropout->row_keys[run.row] + pass->dropout->key;
    uint32_t threshold = vl_dropout_threshold(probability);
    vl_cpu_load(values, pass->x, run);
    for (int i = 0; i < run.count; i++)
        values[i] = vl_dropped(key, run.column + i, threshold) ? 0 : values[i] * scale;
    vl_cpu_accumulate(&pass->out, run, values);
}

static void drop_out(const vl_kernels *k, const vl_dropout *dropout, vl_accumulator out, vl_tensor x)
{
    VL_ASSERT(vl_same_shape(out.tensor, x));
    vl_cpu_each_run(k, x, drop_run, &(dropout_pass){dropout, out, x});
}

void vl_cpu_add_layers(vl_kernels *k)
{
    static const vl_patches_kernels patches_kernels = {.cut = patches};
    static const vl_rotary_kernels rotary_kernels = {.angles = rotary_angles, .rotate = rotary};
    static const vl_activation_kernels activation_kernels = {.forward = activate,
                                                             .backward = activate_backward,
                                                             .swiglu = swiglu,
                                                             .swiglu_backward = swiglu_backward};
    static const vl_dropout_kernels dropout_kernels = {.run = drop_out};
    static const vl_dropped_matmul_kernels dropped_matmul_kernels = {.forward = vl_drop_then_matmul,
                                                                     .backward = vl_matmul_then_drop,
                                                                     .accumulate = vl_drop_then_accumulate};
    k->patches = &patches_kernels;
    k->rotary = &rotary_kernels;
    k->activation = &activation_kernels;
    k->dropout = &dropout_kernels;
    k->dropped_matmul = &dropped_matmul_kernels;
}

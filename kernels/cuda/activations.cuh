/* Activations and their gradients, a chunk at a time: for kernels of their own, and for products' epilogues.
 */
#pragma once

#include "kernels/cuda/elements.cuh"

/* Calls `use(i, activated)` for each element. The kind is looked at once, outside the loop. */
template <bool FAST, typename Use>
static inline __device__ void each_activated(vl_activation kind, const chunk<FAST> &x, Use use)
{
    auto apply = [&](vl_activation constant) {
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            use(i, vl_activation_at(constant, x[i]));
    };
    if (kind == VL_QUICK_GELU)
        apply(VL_QUICK_GELU);
    else if (kind == VL_GELU_TANH)
        apply(VL_GELU_TANH);
    else if (kind == VL_GELU)
        apply(VL_GELU);
    else
        apply(VL_SILU);
}

template <bool FAST>
static inline __device__ void write_activation(vl_activation kind, const vl_tensor &out, place at,
                                               const chunk<FAST> &x, peak &written)
{
    float values[CHUNK];
    each_activated(kind, x, [&](int i, vl_activated y) { values[i] = y.value; });
    written.see(values);
    store<FAST>(out, at, values);
}

/* Writes x's gradient, and the output again if `out` is there. The peaks are theirs, in that order. */
template <bool FAST>
static inline __device__ void write_activation_gradient(vl_activation kind, const vl_tensor &x_gradient,
                                                        const vl_tensor &out, place at, const chunk<FAST> &x,
                                                        const chunk<FAST> &gradient, peak *peaks)
{
    float of_x[CHUNK], values[CHUNK];
    each_activated(kind, x, [&](int i, vl_activated y) {
        of_x[i] = gradient[i] * y.slope;
        values[i] = y.value;
    });
    peaks[0].see(of_x);
    peaks[1].see(values);
    store<FAST>(x_gradient, at, of_x);
    if (out.data)
        store<FAST>(out, at, values);
}

template <bool FAST>
static inline __device__ void write_swiglu(const vl_tensor &out, place at, const chunk<FAST> &gate,
                                           const chunk<FAST> &up, peak &written)
{
    float values[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
        values[i] = vl_activation_at(VL_SILU, gate[i]).value * up[i];
    written.see(values);
    store<FAST>(out, at, values);
}

/* The place in the right half that goes with one in the left. */
static inline __device__ place up_place(const vl_tensor &gate_up, place at)
{
    return {at.row, gate_up.columns / 2 + at.column, at.count};
}

/* As write_activation_gradient(), with the gradient in the place of `gate_up`. */
template <bool FAST>
static inline __device__ void write_swiglu_gradient(const vl_tensor &gate_up, const vl_tensor &out, place at,
                                                    const chunk<FAST> &gate, const chunk<FAST> &up,
                                                    const chunk<FAST> &gradient, peak *peaks)
{
    float of_gate[CHUNK], of_up[CHUNK], values[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        vl_activated silu = vl_activation_at(VL_SILU, gate[i]);
        values[i] = silu.value * up[i];
        of_gate[i] = gradient[i] * up[i] * silu.slope;
        of_up[i] = gradient[i] * silu.value;
    }
    peaks[0].see(of_gate);
    peaks[0].see(of_up);
    peaks[1].see(values);
    store<FAST>(gate_up, at, of_gate);
    store<FAST>(gate_up, up_place(gate_up, at), of_up);
    if (out.data)
        store<FAST>(out, at, values);
}

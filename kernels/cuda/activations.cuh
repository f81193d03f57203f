/* Activations and their gradients, a chunk at a time: for kernels of their own, and for matmuls' epilogues.
 */
#pragma once

#include "kernels/cuda/elements.cuh"

/* Calls `body` with the kind as a constant, so that its loops have no branches. */
template <typename Body> static inline __device__ void with_constant(vl_activation kind, Body body)
{
    if (kind == VL_QUICK_GELU)
        body(VL_QUICK_GELU);
    else if (kind == VL_GELU_TANH)
        body(VL_GELU_TANH);
    else if (kind == VL_GELU)
        body(VL_GELU);
    else
        body(VL_SILU);
}

template <bool FAST>
static inline __device__ void write_activation(vl_activation kind, const vl_tensor &out, place at,
                                               const chunk<FAST> &x, peak &written)
{
    float values[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
        values[i] = vl_activation_at(kind, x[i]).value;
    written.see<FAST>(values, at);
    store<FAST>(out, at, values);
}

/* Writes x's gradient, and the output again if `out` is there. The peaks are theirs, in that order. */
template <bool FAST>
static inline __device__ void write_activation_gradient(vl_activation kind, const vl_tensor &x_gradient,
                                                        const vl_tensor &out, place at, const chunk<FAST> &x,
                                                        const chunk<FAST> &gradient, peak *peaks)
{
    float of_x[CHUNK], values[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        vl_activated y = vl_activation_at(kind, x[i]);
        of_x[i] = gradient[i] * y.slope;
        values[i] = y.value;
    }
    peaks[0].see<FAST>(of_x, at);
    peaks[1].see<FAST>(values, at);
    store<FAST>(x_gradient, at, of_x);
    store<FAST>(out, if_present(out, at), values);
}

template <bool FAST>
static inline __device__ void write_swiglu(const vl_tensor &out, place at, const chunk<FAST> &gate,
                                           const chunk<FAST> &up, peak &written)
{
    float values[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
        values[i] = vl_activation_at(VL_SILU, gate[i]).value * up[i];
    written.see<FAST>(values, at);
    store<FAST>(out, at, values);
}

/* The place in the right half that goes with one in the left. */
static inline __device__ place up_place(const vl_tensor &gate_up, place at)
{
    return {at.row, gate_up.columns / 2 + at.column, at.count, at.streamed};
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
    peaks[0].see<FAST>(of_gate, at);
    peaks[0].see<FAST>(of_up, at);
    peaks[1].see<FAST>(values, at);
    store<FAST>(gate_up, at, of_gate);
    store<FAST>(gate_up, up_place(gate_up, at), of_up);
    store<FAST>(out, if_present(out, at), values);
}

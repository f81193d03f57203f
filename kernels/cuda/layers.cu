/* The light layers between matmuls: patches, rotary positions, activations and dropout. */
#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/rotary.cuh"

namespace
{

struct cut_patches {
    vl_tensor out;
    vl_patching patching;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        const vl_patching &p = patching;
        vl_patch_corner corner = vl_patch_corner_of(&p, int(at.row));
        int x = int(at.column) % p.patch_size, line = int(at.column) / p.patch_size;
        int y = line % p.patch_size, plane = line / p.patch_size;
        int time = plane % p.temporal_patch_size, channel = plane / p.temporal_patch_size;
        float values[CHUNK] = {};
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            if (channel >= 3)
                break;
            int64_t frame = min(corner.frame + time, p.frames - 1);
            int64_t pixel = (frame * p.height + corner.y + y) * p.width + corner.x + x;
            values[i] = vl_pixel_value(p.pixels[pixel * 3 + channel], of_channel(p.mean, channel),
                                       of_channel(p.deviation, channel));
            if (carries(x, p.patch_size) && carries(y, p.patch_size) && carries(time, p.temporal_patch_size))
                channel++;
        }
        store<FAST>(out, at, values);
    }

    static __device__ float of_channel(const float (&values)[3], int channel)
    {
        return channel == 0 ? values[0] : channel == 1 ? values[1] : values[2];
    }

    static __device__ bool carries(int &digit, int base)
    {
        digit = digit + 1 == base ? 0 : digit + 1;
        return digit == 0;
    }
};

void patches(const vl_kernels *k, vl_tensor out, const vl_patching *patching)
{
    VL_ASSERT(out.columns >= 3 * patching->temporal_patch_size * patching->patch_size * patching->patch_size);
    each_chunk<false>(k, "patches", {out.rows, out.columns}, cut_patches{out, *patching});
}

__global__ void angles_kernel(vl_tensor angles, vl_tensor positions, const int32_t *axes,
                              const float *frequencies)
{
    int64_t half = angles.columns / 2, index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    int64_t row = index / half, i = index % half;
    if (row >= angles.rows)
        return;
    float *cosine = address<float>(angles, {row, i});
    sincosf(element(positions, axes[i], row) * frequencies[i], cosine + half, cosine);
}

void rotary_angles(const vl_kernels *k, vl_tensor angles, vl_tensor positions, const int32_t *axes,
                   const float *frequencies)
{
    unsigned blocks = unsigned(vl_divide_up(angles.rows * (angles.columns / 2), CHUNK_THREADS));
    if (blocks > 0)
        angles_kernel<<<blocks, CHUNK_THREADS, 0, vl_cuda_stream(k)>>>(angles, positions, axes, frequencies);
    vl_cuda_check(k, "rotary_angles", cudaGetLastError());
}

/* The grid has a chunk for each chunk of each head's first half. */
struct rotate {
    vl_tensor x, angles;
    unsigned head_size, half, padded_half;
    float direction;

    template <bool FAST> __device__ void run(place at, peak *peaks) const
    {
        unsigned head = unsigned(at.column) / padded_half, first = unsigned(at.column) % padded_half;
        int count = FAST ? CHUNK : min(CHUNK, int(half - first));
        place low_at = {at.row, head * head_size + first, count},
              high_at = {at.row, low_at.column + half, count};
        chunk<FAST> low = load<FAST>(x, low_at), high = load<FAST>(x, high_at);
        chunk<false> cosines = load<false>(angles, {at.row, first, count});
        chunk<false> sines = load<false>(angles, {at.row, half + first, count});
        rotated_chunks rotated(low, high, cosines, sines, direction);
        peaks[0].see<FAST>(rotated.low, low_at);
        peaks[0].see<FAST>(rotated.high, high_at);
        store<FAST>(x, low_at, rotated.low);
        store<FAST>(x, high_at, rotated.high);
    }
};

void rotary(const vl_kernels *k, vl_tensor x, int head_size, vl_tensor angles, bool inverse)
{
    VL_ASSERT(angles.rows >= x.rows && x.columns % head_size == 0 && angles.columns <= head_size);
    int64_t half = angles.columns / 2, padded_half = vl_round_up(half, CHUNK);
    each_chunk(k, "rotary", all_fast(x) && half == padded_half && head_size % CHUNK == 0,
               {x.rows, x.columns / head_size * padded_half, {x.largest}, true},
               rotate{x, angles, unsigned(head_size), unsigned(half), unsigned(padded_half),
                      inverse ? -1.0f : 1.0f});
}

struct activation {
    vl_activation kind;
    vl_tensor out, x;

    template <bool FAST> __device__ void run(place at, peak *peaks) const
    {
        chunk<FAST> inputs = load<FAST>(x, at);
        with_constant(kind,
                      [&](vl_activation constant) { write_activation(constant, out, at, inputs, peaks[0]); });
    }
};

void activate(const vl_kernels *k, vl_activation kind, vl_tensor out, vl_tensor x)
{
    VL_ASSERT(vl_same_shape(out, x));
    each_chunk(k, "activate", all_fast(out, x), {x.rows, x.columns, {out.largest}}, activation{kind, out, x});
}

struct activation_backward {
    vl_activation kind;
    vl_tensor gradient, x;

    template <bool FAST> __device__ void run(place at, peak *peaks) const
    {
        chunk<FAST> inputs = load<FAST>(x, at), gradients = load<FAST>(gradient, at);
        with_constant(kind, [&](vl_activation constant) {
            write_activation_gradient(constant, gradient, {}, at, inputs, gradients, peaks);
        });
    }
};

void activate_backward(const vl_kernels *k, vl_activation kind, vl_tensor gradient, vl_tensor x)
{
    VL_ASSERT(vl_same_shape(gradient, x));
    each_chunk(k, "activate_backward", all_fast(gradient, x), {x.rows, x.columns, {gradient.largest}},
               activation_backward{kind, gradient, x});
}

struct gate_forward {
    vl_tensor out, gate_up;

    template <bool FAST> __device__ void run(place at, peak *peaks) const
    {
        write_swiglu(out, at, load<FAST>(gate_up, at), load<FAST>(gate_up, up_place(gate_up, at)), peaks[0]);
    }
};

void swiglu(const vl_kernels *k, vl_tensor out, vl_tensor gate_up)
{
    VL_ASSERT(out.rows == gate_up.rows && 2 * out.columns == gate_up.columns);
    each_chunk(k, "swiglu", all_fast(out, gate_up), {out.rows, out.columns, {out.largest}},
               gate_forward{out, gate_up});
}

struct gate_backward {
    vl_tensor gate_up, out_gradient, out;

    template <bool FAST> __device__ void run(place at, peak *peaks) const
    {
        write_swiglu_gradient(gate_up, out, at, load<FAST>(gate_up, at),
                              load<FAST>(gate_up, up_place(gate_up, at)), load<FAST>(out_gradient, at),
                              peaks);
    }
};

void swiglu_backward(const vl_kernels *k, vl_tensor gate_up, vl_tensor out_gradient, vl_tensor out)
{
    VL_ASSERT(out_gradient.rows == gate_up.rows && 2 * out_gradient.columns == gate_up.columns);
    VL_ASSERT(vl_absent_or_like(out, out_gradient));
    each_chunk(k, "swiglu_backward", all_fast(gate_up, out_gradient, out),
               {gate_up.rows, out_gradient.columns, {gate_up.largest, out.largest}},
               gate_backward{gate_up, out_gradient, out});
}

struct drop {
    vl_dropout dropout;
    vl_accumulator out;
    vl_tensor x;
    float scale;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        chunk<FAST> inputs = load<FAST>(x, at), before = load_sum<FAST>(out, at);
        uint64_t key = dropout.row_keys[at.row] + dropout.key;
        float values[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = vl_dropped(key, at.column + i, vl_dropout_threshold(dropout.probability))
                            ? 0
                            : inputs[i] * scale;
        accumulate(out, at, before, values);
    }
};

void drop_out(const vl_kernels *k, const vl_dropout *dropout, vl_accumulator out, vl_tensor x)
{
    VL_ASSERT(vl_same_shape(out.tensor, x));
    each_chunk(k, "dropout", all_fast(out.tensor, x), {x.rows, x.columns},
               drop{*dropout, out, x, vl_dropout_scale(dropout->probability)});
}

} // namespace

void vl_cuda_add_layers(vl_kernels *k)
{
    static const vl_patches_kernels patches_kernels = {.cut = patches};
    static const vl_rotary_kernels rotary_kernels = {.angles = rotary_angles, .rotate = rotary};
    static const vl_activation_kernels activation_kernels = {.forward = activate,
                                                             .backward = activate_backward,
                                                             .swiglu = swiglu,
                                                             .swiglu_backward = swiglu_backward};
    static const vl_dropout_kernels dropout_kernels = {.run = drop_out};
    k->patches = &patches_kernels;
    k->rotary = &rotary_kernels;
    k->activation = &activation_kernels;
    k->dropout = &dropout_kernels;
}

/* Output gates, plain and with a norm. */
#include "kernels/cuda/warp_rows.cuh"

extern "C" {
#include "kernels/operations/gate.h"
}

namespace
{

struct open_gate {
    vl_accumulator out;
    vl_gated in;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        bool shared = in.gate.columns == 1;
        chunk<FAST> x = load<FAST>(in.x, at), before = load_sum<FAST>(out, at);
        chunk<FAST> gates = shared ? chunk<FAST>{} : load<FAST>(in.gate, at);
        float values[CHUNK], of_row = shared ? element(in.gate, at.row, 0) : 0;
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = x[i] * vl_sigmoid(1, of_row + gates[i]);
        accumulate(out, at, before, values);
    }
};

void gate(const vl_kernels *k, vl_accumulator out, const vl_gated *in)
{
    VL_ASSERT(vl_same_shape(out.tensor, in->x) && (in->gate.columns == 1 || vl_same_shape(in->gate, in->x)));
    bool fast = all_fast(out.tensor, in->x) && (in->gate.columns == 1 || all_fast(in->gate));
    each_chunk(k, "gate", fast, {in->x.rows, in->x.columns}, open_gate{out, *in});
}

struct gate_gradients {
    vl_gated in;
    vl_gate_gradients g;

    /* Writes x's gradient, and leaves the gate's for each element in `of_gate`. */
    template <bool FAST, typename Gate>
    __device__ void pass(place at, Gate gate_at, float (&of_gate)[CHUNK]) const
    {
        chunk<FAST> x = load<FAST>(in.x, at), given = load<FAST>(g.out, at);
        float of_x[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            float open = vl_sigmoid(1, gate_at(i));
            of_x[i] = given[i] * open;
            of_gate[i] = of_x[i] * x[i] * (1 - open);
        }
        store<FAST>(g.x, at, of_x);
    }

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        chunk<FAST> gates = load<FAST>(in.gate, at);
        float of_gate[CHUNK];
        pass<FAST>(
            at, [&](int i) { return gates[i]; }, of_gate);
        store<FAST>(g.gate, at, of_gate);
    }

    /* With one gate for the row. */
    __device__ void run(int row) const
    {
        float gate = element(in.gate, row, 0), sum[CHUNK] = {};
        for (int column = threadIdx.x % WARP * CHUNK; column < in.x.columns; column += WARP * CHUNK) {
            float of_gate[CHUNK];
            pass<false>(
                {row, column, min(int(in.x.columns) - column, CHUNK)}, [=](int) { return gate; }, of_gate);
#pragma unroll
            for (float value : of_gate)
                sum[0] += value;
        }
        sum[0] = warp_reduce(sum[0], add_up());
        store<false>(g.gate, {row, 0, threadIdx.x % WARP == 0}, sum);
    }
};

void gate_backward(const vl_kernels *k, const vl_gated *in, const vl_gate_gradients *g)
{
    VL_ASSERT(vl_same_shape(g->x, in->x) && vl_same_shape(g->gate, in->gate));
    if (in->gate.columns == 1)
        each_row(k, "gate_backward", in->x.rows, gate_gradients{*in, *g});
    else
        each_chunk(k, "gate_backward", all_fast(in->x, in->gate, g->out, g->x, g->gate),
                   {in->x.rows, in->x.columns}, gate_gradients{*in, *g});
}

/* Going forward, `out` is there. Going backward, each team leaves its sum for the weight in a row of `sums`.
 */
struct norm_job {
    vl_gated_norm norm;
    vl_tensor out, sums;
    vl_gate_gradients g;
    int team;
};

template <bool FAST, bool BACKWARD>
__global__ void __launch_bounds__(ROW_THREADS) norm_kernel(const __grid_constant__ norm_job work)
{
    const vl_gated_norm &norm = work.norm;
    unsigned width = unsigned(norm.weight.columns), per_row = unsigned(norm.x.columns) / width;
    unsigned teams = ROW_THREADS / work.team, team = threadIdx.x / work.team,
             heads = per_row * unsigned(norm.x.rows);
    int column = threadIdx.x % work.team * CHUNK, count = min(int(width) - column, CHUNK);
    await_earlier_kernels();
    chunk<FAST> weight = load_if_any<FAST>(norm.weight, {0, column, count});
    float of_weight[CHUNK] = {};
    for (unsigned first = blockIdx.x * teams; first < heads; first += gridDim.x * teams) {
        unsigned head = first + team;
        place at = {head / per_row, head % per_row * width + column, head < heads ? count : 0};
        chunk<FAST> x = load_if_any<FAST>(norm.x, at), gate = load_if_any<FAST>(norm.gate, at);
        chunk<FAST> given = BACKWARD ? load_if_any<FAST>(work.g.out, at) : chunk<FAST>{};
        float squares = 0, along = 0, values[CHUNK], of_gate[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            squares += x[i] * x[i];
        float inverse = rsqrtf(warp_reduce(squares, add_up(), work.team) / float(width) + norm.epsilon);
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            vl_activated silu = vl_activation_at(VL_SILU, gate[i]);
            float normal = x[i] * inverse;
            values[i] = (BACKWARD ? given[i] : normal) * weight[i] * silu.value;
            of_gate[i] = given[i] * normal * weight[i] * silu.slope;
            of_weight[i] += given[i] * normal * silu.value;
            along += values[i] * normal;
        }
        if (BACKWARD) {
            along = warp_reduce(along, add_up(), work.team) / float(width);
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                values[i] = inverse * (values[i] - x[i] * inverse * along);
            store<FAST>(work.g.gate, at, of_gate);
        }
        store<FAST>(BACKWARD ? work.g.x : work.out, at, values);
    }
    if (BACKWARD && work.sums.data)
        store<false>(work.sums, {blockIdx.x * teams + team, column, count}, of_weight);
}

template <bool BACKWARD> void run_norm(const vl_kernels *k, norm_job work)
{
    const vl_gated_norm &norm = work.norm;
    VL_ASSERT(vl_same_shape(BACKWARD ? work.g.x : work.out, norm.x) && vl_same_shape(norm.gate, norm.x));
    if (!(work.team = team_for(k, "gated_norm", norm.weight.columns)))
        return;
    int64_t teams = ROW_THREADS / work.team, heads = norm.x.rows * (norm.x.columns / norm.weight.columns);
    int64_t blocks =
        VL_MIN(vl_divide_up(heads, teams), BACKWARD ? 4 * vl_cuda_state(k)->processors : INT32_MAX);
    if (work.g.weight.tensor.data)
        work.sums = vl_matrix(vl_cuda_upper_scratch(k), VL_F32, blocks * teams, norm.weight.columns);
    bool fast = all_fast(norm.x, norm.gate, norm.weight, work.out, work.g.out, work.g.x, work.g.gate);
    launch_early(k, "gated_norm", fast ? norm_kernel<true, BACKWARD> : norm_kernel<false, BACKWARD>,
                 {unsigned(blocks), ROW_THREADS}, work);
    if (work.sums.data)
        vl_cuda_sum_rows(k, work.g.weight, work.sums);
}

void gated_norm(const vl_kernels *k, vl_tensor out, const vl_gated_norm *norm)
{
    run_norm<false>(k, {*norm, out});
}

void gated_norm_backward(const vl_kernels *k, const vl_gated_norm *norm, const vl_gate_gradients *gradients)
{
    run_norm<true>(k, {*norm, {}, {}, *gradients});
}

/* A block takes a row, by way of shared memory. Sizes count pieces of type T. */
template <typename T> __global__ void part_kernel(const vl_tensor x, int heads, int head_size, bool inverse)
{
    extern __shared__ uint4 bytes[];
    T *before = reinterpret_cast<T *>(bytes),
      *row = reinterpret_cast<T *>(address<uint16_t>(x, {blockIdx.x, 0}));
    await_earlier_kernels();
    for (int i = threadIdx.x; i < 2 * heads * head_size; i += blockDim.x)
        before[i] = row[i];
    __syncthreads();
    for (int woven = threadIdx.x; woven < 2 * heads * head_size; woven += blockDim.x) {
        int half = woven / head_size,
            parted = (half / 2 + (half % 2 ? 0 : heads)) * head_size + woven % head_size;
        row[inverse ? woven : parted] = before[inverse ? parted : woven];
    }
}

void part_gates(const vl_kernels *k, vl_tensor x, int head_size, bool inverse)
{
    VL_ASSERT(x.dtype == VL_BF16 && x.columns % (2 * head_size) == 0);
    bool fast = all_fast(x) && head_size % CHUNK == 0;
    launch_early(k, "part_gates", fast ? part_kernel<uint4> : part_kernel<uint16_t>,
                 {unsigned(x.rows), ROW_THREADS, int(2 * x.columns)}, x, int(x.columns / 2 / head_size),
                 fast ? head_size / CHUNK : head_size, inverse);
}

} // namespace

void vl_cuda_add_gates(vl_kernels *k)
{
    static const vl_gate_kernels gate_kernels = {.forward = gate,
                                                 .backward = gate_backward,
                                                 .norm = gated_norm,
                                                 .norm_backward = gated_norm_backward,
                                                 .part = part_gates};
    k->gate = &gate_kernels;
}

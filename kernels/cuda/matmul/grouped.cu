/* The table's grouped matmuls, and their engine for every card: each warp makes 64 x 64 with mma.sync. */
#include "kernels/cuda/matmul/grouped.cuh"

namespace grouped
{

/* 16 x 16 of an operand, as the four 8 x 8 blocks of a left operand, whichever way it is stored. */
template <int WIDTH, bool TRANSPOSED>
__device__ operand<16> blocks(const lines<WIDTH, TRANSPOSED> &x, int first, int depth)
{
    int line = (TRANSPOSED ? first / PANEL * PANEL + depth : first) + lane() % 16;
    int piece = (TRANSPOSED ? first % PANEL : depth) / CHUNK + lane() / 16;
    uint32_t from = shared_address(x.bytes) + line * LINE_BYTES + (piece ^ lane() % 8) * 16;
    operand<16> y;
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(y.pairs[0]), "=r"(y.pairs[2]), "=r"(y.pairs[1]), "=r"(y.pairs[3])
                     : "r"(from));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(y.pairs[0]), "=r"(y.pairs[1]), "=r"(y.pairs[2]), "=r"(y.pairs[3])
                     : "r"(from));
    return y;
}

template <bool TRANSPOSED_A, bool TRANSPOSED_B> struct mma_engine {
    using stage_type = stage<TRANSPOSED_A, TRANSPOSED_B>;
    static constexpr int STAGES = 2, AHEAD = 1;
    int warp;
    fragment<PANEL> strips[4];

    __device__ void start(const stage_type &)
    {
        __syncthreads();
    }

    __device__ void finish(const stage_type &from)
    {
#pragma unroll
        for (int depth = 0; depth < PANEL; depth += 16) {
            operand<16> left[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                left[i] = blocks(from.a, row(i), depth);
#pragma unroll
            for (int j = 0; j < PANEL; j += 16) {
                operand<16> right = blocks(from.b, column(0) + j, depth);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    mma(&strips[i].values[j / 2], left[i].pairs, right.pairs[0], right.pairs[2]);
                    mma(&strips[i].values[j / 2 + 4], left[i].pairs, right.pairs[1], right.pairs[3]);
                }
            }
        }
    }

    __device__ void end()
    {
    }

    __device__ const float *sums(int i) const
    {
        return strips[i].values;
    }

    __device__ int row(int i) const
    {
        return warp / 4 * PANEL + 16 * i;
    }

    __device__ int column(int) const
    {
        return warp % 4 * PANEL;
    }
};

namespace
{

/* For operands that are not aligned. */
struct plainly {
    job work;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        int group = work.transposed_a ? int(at.row / work.a.columns) : 0;
        while (!work.transposed_a && work.groups.offsets[group + 1] <= at.row)
            group++;
        group_views views(work, group);
        int row = int(at.row) - views.first_row;
        float sums[CHUNK] = {};
        for (int d = 0; d < views.depth; d++) {
            float a = work.scale * (work.transposed_a ? element(views.a, d, row) : element(views.a, row, d));
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                if (i < at.count)
                    sums[i] += a * (work.transposed_b ? element(views.b, d, at.column + i)
                                                      : element(views.b, at.column + i, d));
        }
        accumulate(work.out, at, load_sum<FAST>(work.out, at), sums);
    }
};

void dispatch(const vl_kernels *k, job work)
{
    vl_tensor out = work.out.tensor;
    VL_ASSERT(work.a.dtype == VL_BF16 && work.b.dtype == VL_BF16);
    work.scale = work.scale == 0 ? 1 : work.scale;
    if (!all_fast(work.a, work.b)) {
        vl_cuda_warn_if_slow(k, VL_SLOW_MATMUL,
                             2.0 * double(work.a.rows * work.a.columns) * double(out.columns),
                             "the experts' widths are not multiples of 8");
        each_chunk<false>(k, "grouped_matmul", {out.rows, out.columns}, plainly{work});
    } else if (vl_cuda_state(k)->capability == 90) {
        run_on_hopper(k, work);
    } else {
        run<mma_engine>(k, work);
    }
}

void multiply(const vl_kernels *k, const vl_grouped_matmul *m)
{
    dispatch(k, {m->groups, m->out, m->a, m->b, false, !m->transpose_b, m->scale});
}

void add_gradient(const vl_kernels *k, vl_row_groups groups, vl_accumulator sum, vl_tensor a, vl_tensor b,
                  float scale)
{
    VL_ASSERT(a.rows == b.rows && sum.tensor.rows == groups.count * a.columns &&
              sum.tensor.columns == b.columns);
    dispatch(k, {groups, sum, a, b, true, true, scale});
}

} // namespace

} // namespace grouped

void vl_cuda_add_grouped_matmuls(vl_kernels *k)
{
    static const vl_grouped_matmul_kernels kernels = {.plain = grouped::multiply,
                                                      .accumulate = grouped::add_gradient};
    k->grouped_matmul = &kernels;
}

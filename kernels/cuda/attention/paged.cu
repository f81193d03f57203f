/* The paged KV cache. Attention over it is bound by reading the cache, so pages go straight to registers.
 *
 * A block takes up to eight query heads of one key head, and its warps take that sequence's pages in turn.
 * With few sequences, several blocks share the pages, and a second kernel joins their results. A lane's 16
 * bytes of a row count as its pairs of four 8 x 8 matrices, which permutes the columns of queries and keys
 * alike. */
#include "kernels/cuda/tensor_cores/fragments.cuh"

extern "C" {
#include "kernels/operations/kv_cache.h"
}

using tensor_cores::lane, tensor_cores::mma, tensor_cores::transposed;

namespace
{

struct store_keys {
    vl_tensor cache, keys, values;
    const int32_t *rows;

    template <bool FAST> __device__ void copy(const vl_tensor &from, place at, int64_t first_column) const
    {
        chunk<FAST> loaded = load<FAST>(from, at);
        float copied[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            copied[i] = loaded[i];
        store<FAST>(cache, {rows[at.row], first_column + at.column, at.count}, copied);
    }

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        if (rows[at.row] < 0)
            return;
        copy<FAST>(keys, at, 0);
        copy<FAST>(values, at, keys.columns);
    }
};

void store_rows(const vl_kernels *k, vl_tensor cache, vl_tensor keys, vl_tensor values, const int32_t *rows)
{
    VL_ASSERT(vl_same_shape(keys, values) && cache.columns == 2 * keys.columns);
    each_chunk(k, "store_keys", all_fast(cache, keys, values), {keys.rows, keys.columns},
               store_keys{cache, keys, values, rows});
}

constexpr int HEADS = 8, WARPS = 4, THREADS = WARPS * WARP, STRIP = 4 * CHUNK, WIDEST = 256, MOST_SPLITS = 32;
constexpr int RESIDENT_BLOCKS = 4;

/* A softmax over some of the keys, in base 2. */
struct part {
    float largest, total;
};

struct job {
    vl_paged_attention a;
    int head_tiles, splits;
    /* For each row, head and split, if there are several. */
    part *parts;
    float *sums;
};

/* One head's columns in a row, as lane 4g + t holds them: 8t to 8t + 7 of every strip. Zero if not `present`.
 */
template <int WIDTH, bool FAST> struct head_row {
    uint32_t pairs[WIDTH / STRIP][4];

    __device__ head_row(const vl_tensor &x, int row, int first_column, int head_size, bool present)
    {
#pragma unroll
        for (int strip = 0; strip < WIDTH / STRIP; strip++) {
            int column = strip * STRIP + lane() % 4 * CHUNK;
            place at = {row, first_column + column, present ? min(head_size - column, CHUNK) : 0};
            uint4 bits = {};
            if constexpr (FAST) {
                load_bits(x, at, bits);
            } else {
                chunk<false> v = load<false>(x, at);
                bits = {bf16_pair(v[0], v[1]), bf16_pair(v[2], v[3]), bf16_pair(v[4], v[5]),
                        bf16_pair(v[6], v[7])};
            }
            pairs[strip][0] = bits.x, pairs[strip][1] = bits.y, pairs[strip][2] = bits.z,
            pairs[strip][3] = bits.w;
        }
    }
};

/* A warp's running softmax. Lane 4g + t has head g's `own`, and sums of heads 2t and 2t + 1. */
template <int WIDTH, bool FAST> struct attender {
    using row = head_row<WIDTH, FAST>;
    part own = {-INFINITY, 0};
    float sums[WIDTH / STRIP][2][4] = {};

    /* This lane's two of the scores of eight keys. */
    static __device__ float2 scores(const row &queries, const row &keys)
    {
        float sum[4] = {};
#pragma unroll
        for (int strip = 0; strip < WIDTH / STRIP; strip++)
#pragma unroll
            for (int j = 0; j < 4; j += 2) {
                const uint32_t left[] = {queries.pairs[strip][j], 0, queries.pairs[strip][j + 1], 0};
                mma(sum, left, keys.pairs[strip][j], keys.pairs[strip][j + 1]);
            }
        return {sum[0], sum[1]};
    }

    __device__ void add_page(const vl_paged_attention &a, const row &queries, int first_row, int filled,
                             int column)
    {
        int g = lane() / 4, t = lane() % 4, values_column = int(a.cache.columns / 2) + column;
        const row keys[] = {{a.cache, first_row + g, column, a.head_size, g < filled},
                            {a.cache, first_row + 8 + g, column, a.head_size, 8 + g < filled}};
        const row values[] = {{a.cache, first_row + g, values_column, a.head_size, g < filled},
                              {a.cache, first_row + 8 + g, values_column, a.head_size, 8 + g < filled}};
        float2 upper = scores(queries, keys[0]), lower = scores(queries, keys[1]);
        float s[] = {upper.x, upper.y, lower.x, lower.y}, largest = own.largest;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            s[i] = i / 2 * 8 + 2 * t + i % 2 < filled ? s[i] * (a.scale * float(M_LOG2E)) : -INFINITY;
            largest = fmaxf(largest, s[i]);
        }
        largest = tensor_cores::quad_maximum(largest);
        float shrink = exp2f(own.largest - largest);
        own = {largest, own.total * shrink};
#pragma unroll
        for (float &score : s)
            own.total += score = exp2f(score - largest);

        const float shrinks[] = {__shfl_sync(ALL_LANES, shrink, 8 * t),
                                 __shfl_sync(ALL_LANES, shrink, 8 * t + 4)};
#pragma unroll
        for (int strip = 0; strip < WIDTH / STRIP; strip++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
#pragma unroll
                for (int i = 0; i < 4; i++)
                    sums[strip][half][i] *= shrinks[i % 2];
                const uint32_t *early = &values[0].pairs[strip][2 * half],
                               *late = &values[1].pairs[strip][2 * half];
                const uint32_t left[] = {transposed(early[0]), transposed(early[1]), transposed(late[0]),
                                         transposed(late[1])};
                mma(sums[strip][half], left, bf16_pair(s[0], s[1]), bf16_pair(s[2], s[3]));
            }
    }

    __device__ void write(part (&parts)[HEADS], float (&to)[HEADS][WIDTH + 4]) const
    {
        int g = lane() / 4, t = lane() % 4;
        parts[g] = {own.largest, tensor_cores::quad_sum(own.total)};
#pragma unroll
        for (int strip = 0; strip < WIDTH / STRIP; strip++)
#pragma unroll
            for (int i = 0; i < 8; i++)
                to[2 * t + i % 2][strip * STRIP + g / 2 * CHUNK + i / 2 * 2 + g % 2] =
                    sums[strip][i / 4][i % 4];
    }
};

/* Joins `count` parts and one column of their sums, which lie so many elements apart. */
struct joined_parts {
    part whole = {-INFINITY, 0};
    float sum = 0;

    __device__ joined_parts(int count, const part *parts, int part_spacing, const float *sums,
                            int sum_spacing)
    {
#pragma unroll 8
        for (int i = 0; i < count; i++)
            whole.largest = fmaxf(whole.largest, parts[i * part_spacing].largest);
#pragma unroll 8
        for (int i = 0; i < count; i++) {
            part one = parts[i * part_spacing];
            float weight = one.total > 0 ? exp2f(one.largest - whole.largest) : 0;
            whole.total += weight * one.total;
            sum += weight * sums[i * sum_spacing];
        }
    }

    __device__ void write(const vl_tensor &out, int row, int column) const
    {
        *address<uint16_t>(out, {row, column}) =
            uint16_t(bf16_pair(whole.total == 0 ? sum : sum / whole.total, 0));
    }
};

template <int WIDTH, bool FAST>
__global__ void __launch_bounds__(THREADS, WIDTH <= 128 ? RESIDENT_BLOCKS : 1)
    attend_kernel(const __grid_constant__ job work)
{
    __shared__ part parts[WARPS][HEADS];
    __shared__ float sums[WARPS][HEADS][WIDTH + 4];
    const vl_paged_attention &a = work.a;
    int warp = threadIdx.x / WARP, row = blockIdx.y, split = blockIdx.z, group = a.heads / a.key_heads;
    int key_head = blockIdx.x / work.head_tiles, in_group = blockIdx.x % work.head_tiles * HEADS;
    int first_head = key_head * group + in_group, heads = min(group - in_group, HEADS);
    await_earlier_kernels();

    vl_cached_sequence sequence = a.sequences[row];
    head_row<WIDTH, FAST> queries(a.queries, row, (first_head + lane() / 4) * a.head_size, a.head_size,
                                  lane() / 4 < heads);
    int prompt_pages = (sequence.prompt + VL_PAGE_TOKENS - 1) / VL_PAGE_TOKENS;
    int pages = prompt_pages + (sequence.answer + VL_PAGE_TOKENS - 1) / VL_PAGE_TOKENS;
    const int32_t *table = a.page_table + int64_t(sequence.slot) * a.slot_pages;
    int index = split * WARPS + warp, spacing = work.splits * WARPS, next = index < pages ? table[index] : 0;
    attender<WIDTH, FAST> mine;
#pragma unroll 1
    for (; index < pages; index += spacing) {
        int page = next;
        next = index + spacing < pages ? table[index + spacing] : 0;
        int filled = index < prompt_pages ? sequence.prompt - index * VL_PAGE_TOKENS
                                          : sequence.answer - (index - prompt_pages) * VL_PAGE_TOKENS;
        mine.add_page(a, queries, page * VL_PAGE_TOKENS, filled, key_head * a.head_size);
    }
    mine.write(parts[warp], sums[warp]);
    __syncthreads();

    for (int i = threadIdx.x; i < heads * a.head_size; i += THREADS) {
        int head = i / a.head_size, column = i % a.head_size;
        joined_parts all(WARPS, &parts[0][head], HEADS, &sums[0][head][column], HEADS * (WIDTH + 4));
        int64_t at = (int64_t(row) * a.heads + first_head + head) * work.splits + split;
        if (work.splits == 1) {
            all.write(a.out, row, first_head * a.head_size + i);
            continue;
        }
        work.sums[at * a.head_size + column] = all.sum;
        if (column == 0)
            work.parts[at] = all.whole;
    }
}

__global__ void join_kernel(const __grid_constant__ job work)
{
    const vl_paged_attention &a = work.a;
    int64_t at = (int64_t(blockIdx.y) * a.heads + blockIdx.x) * work.splits;
    await_earlier_kernels();
    joined_parts(work.splits, work.parts + at, 1, work.sums + at * a.head_size + threadIdx.x, a.head_size)
        .write(a.out, blockIdx.y, blockIdx.x * a.head_size + threadIdx.x);
}

/* Nothing here depends on the sequences' lengths, so that a graph can repeat it. */
void attend(const vl_kernels *k, const vl_paged_attention *attention)
{
    const vl_paged_attention &a = *attention;
    const vl_cuda *cuda = vl_cuda_state(k);
    VL_ASSERT(a.out.dtype == VL_BF16 && a.queries.rows <= UINT16_MAX);
    if (a.head_size > WIDEST)
        return vl_cuda_fail(k, "paged_attention", "its heads are wider than 256");
    int64_t rows = a.queries.rows, tiles = vl_divide_up(a.heads / a.key_heads, HEADS);
    int64_t splits = RESIDENT_BLOCKS * cuda->processors / VL_MAX(rows * a.key_heads * tiles, 1);
    splits = VL_MAX(VL_MIN(VL_MIN(splits, vl_divide_up(a.slot_pages, WARPS)), MOST_SPLITS), 1);
    float *upper_half = static_cast<float *>(vl_cuda_upper_scratch(k));
    job work = {a, int(tiles), int(splits), static_cast<part *>(cuda->scratch), upper_half};

    auto kernel = !all_fast(a.queries, a.cache) || a.head_size % CHUNK ? attend_kernel<WIDEST, false>
                  : a.head_size <= 64                                  ? attend_kernel<64, true>
                  : a.head_size <= 128                                 ? attend_kernel<128, true>
                                                                       : attend_kernel<WIDEST, true>;
    launch_early(k, "paged_attention", kernel,
                 {dim3(unsigned(a.key_heads * tiles), unsigned(rows), unsigned(splits)), THREADS}, work);
    if (splits > 1)
        launch_early(k, "paged_attention", join_kernel,
                     {dim3(unsigned(a.heads), unsigned(rows)), unsigned(a.head_size)}, work);
}

} // namespace

void vl_cuda_add_kv_cache(vl_kernels *k)
{
    static const vl_kv_cache_kernels kv_cache_kernels = {.store = store_rows, .attend = attend};
    k->kv_cache = &kv_cache_kernels;
}

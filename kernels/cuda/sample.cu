/* Picking tokens. A block takes a row, and reads it several times from the L2 cache in place of sorting it.
 */
#include "kernels/cuda/elements.cuh"

extern "C" {
#include "kernels/operations/sample.h"
}

namespace
{

constexpr int THREADS = 1024, DIGIT_BITS = 4, DIGITS = 1 << DIGIT_BITS;

/* Unsigned numbers that order as the floats do. Adding 0 makes one of the two zeros. */
__device__ uint32_t ordered(float value)
{
    uint32_t bits = __float_as_uint(__fadd_rn(value, 0));
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

/* The token with the largest value, the first among equals. */
struct leader {
    float value = -INFINITY;
    int32_t id = INT32_MAX;

    __device__ void see(float other, int32_t other_id)
    {
        if (other > value)
            value = other, id = other_id;
    }

    __device__ leader of_block() const
    {
        float best = block_reduce(value, take_larger());
        return {best,
                block_reduce(value == best ? id : INT32_MAX, [](int32_t a, int32_t b) { return min(a, b); })};
    }
};

template <bool FAST> struct row_of_scores {
    const vl_token_choice &choice;
    uint8_t *seen;

    /* Calls `see(id, logit, score)` for this thread's tokens, in their order. */
    template <typename See> __device__ void each(See see) const
    {
        int count = int(choice.logits.columns);
#pragma unroll 2
        for (int first = threadIdx.x * CHUNK; first < count; first += THREADS * CHUNK) {
            place at = {blockIdx.x, first, min(count - first, CHUNK)};
            chunk<FAST> logits = load<FAST>(choice.logits, at);
            unsigned marks = seen ? seen[first / CHUNK] : 0;
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                if (FAST || i < at.count)
                    see(first + i, logits[i],
                        vl_penalised(logits[i], marks >> i & 1, choice.sampling.repetition_penalty));
        }
    }

    /* The largest ordered score from which on the weights add up to `goal`, found a digit at a time. */
    template <typename Weigh> __device__ uint32_t threshold(float goal, Weigh weigh) const
    {
        uint32_t found = 0;
#pragma unroll 1
        for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
            float sums[DIGITS] = {};
            each([&](int32_t, float, float score) {
                uint32_t digit = (ordered(score) ^ found) >> shift;
                if (digit >= DIGITS)
                    return;
                float weight = weigh(score);
#pragma unroll
                for (int d = 0; d < DIGITS; d++)
                    sums[d] += digit == d ? weight : 0;
            });
            int chosen = -1;
#pragma unroll
            for (int d = DIGITS - 1; d >= 0; d--) {
                if (chosen >= 0)
                    break;
                float sum = block_reduce(sums[d], add_up());
                if ((sum > 0 && sum >= goal) || d == 0)
                    chosen = d;
                else
                    goal -= sum;
            }
            found |= uint32_t(chosen) << shift;
        }
        return found;
    }

    __device__ int32_t draw(float top) const
    {
        const vl_sampling &sampling = choice.sampling;
        float sharpness = 1 / sampling.temperature;
        uint32_t least = 0;
        if (sampling.top_k > 0 && sampling.top_k < choice.logits.columns)
            least = threshold(float(sampling.top_k), [](float) { return 1.0f; });
        if (sampling.top_p < 1) {
            auto weigh = [=](float score) {
                return ordered(score) >= least ? expf((score - top) * sharpness) : 0;
            };
            float total = 0;
            each([&](int32_t, float, float score) { total += weigh(score); });
            least = max(least, threshold(sampling.top_p * block_reduce(total, add_up()), weigh));
        }
        leader mine;
        uint64_t key = choice.keys[blockIdx.x];
        each([&](int32_t id, float, float score) {
            if (ordered(score) >= least)
                mine.see((score - top) * sharpness + vl_gumbel_noise(key, id), id);
        });
        return mine.of_block().id;
    }
};

template <bool FAST>
__global__ void __launch_bounds__(THREADS) draw_kernel(const __grid_constant__ vl_token_choice choice)
{
    await_earlier_kernels();
    int32_t slot = choice.slots[blockIdx.x];
    if (slot < 0)
        return;
    row_of_scores<FAST> row = {choice, choice.seen ? choice.seen + slot * vl_seen_bytes(choice.logits.columns)
                                                   : NULL};
    leader best;
    float largest = -INFINITY, total = 0;
    row.each([&](int32_t id, float logit, float score) {
        largest = fmaxf(largest, logit);
        best.see(score, id);
    });
    largest = block_reduce(largest, take_larger());
    best = best.of_block();
    row.each([&](int32_t, float logit, float) { total += isfinite(logit) ? __expf(logit - largest) : NAN; });
    total = block_reduce(total, add_up());
    int32_t id = isnan(total) ? -1 : choice.sampling.random ? row.draw(best.value) : best.id;
    if (threadIdx.x > 0)
        return;
    choice.draws[blockIdx.x] = {id,
                                id < 0 ? 0 : element(choice.logits, blockIdx.x, id) - largest - logf(total)};
    if (row.seen && id >= 0)
        row.seen[id / 8] |= uint8_t(1 << id % 8);
}

void draw(const vl_kernels *k, const vl_token_choice *choice)
{
    launch_early(k, "sample", all_fast(choice->logits) ? draw_kernel<true> : draw_kernel<false>,
                 {unsigned(choice->logits.rows), THREADS}, *choice);
}

} // namespace

void vl_cuda_add_sampling(vl_kernels *k)
{
    static const vl_sample_kernels sample_kernels = {.draw = draw};
    k->sample = &sample_kernels;
}

/* Picking tokens, with top-k and top-p found by sorting. */
#include "kernels/operations/sample.h"
#include "kernels/cpu/operations.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const vl_kernels *k;
    const vl_token_choice *choice;
} job;

static int falling(const void *left, const void *right)
{
    float a = *(const float *)left, b = *(const float *)right;
    return (a < b) - (a > b);
}

/* The least score that top-k and then top-p keep. `sorted` is room for the scores. */
static float least_kept(const vl_sampling *sampling, const float *scores, float *sorted, int64_t count)
{
    if (sampling->top_k <= 0 && sampling->top_p >= 1)
        return -INFINITY;
    memcpy(sorted, scores, (size_t)count * sizeof *sorted);
    qsort(sorted, (size_t)count, sizeof *sorted, falling);
    while (sampling->top_k > 0 && count > sampling->top_k && sorted[count - 1] < sorted[sampling->top_k - 1])
        count--;
    double all = 0, kept = 0;
    for (int64_t i = 0; i < count; i++)
        all += exp((double)(sorted[i] - sorted[0]) / sampling->temperature);
    for (int64_t i = 0; i < count && sampling->top_p < 1; i++)
        if ((kept += exp((double)(sorted[i] - sorted[0]) / sampling->temperature)) >= sampling->top_p * all)
            return sorted[i];
    return sorted[count - 1];
}

static int32_t first_largest(const float *values, int64_t count)
{
    int32_t best = 0;
    for (int32_t id = 1; id < count; id++)
        best = values[id] > values[best] ? id : best;
    return best;
}

static void draw_row(void *context, int64_t row, int worker)
{
    const job *work = context;
    const vl_token_choice *choice = work->choice;
    const vl_sampling *sampling = &choice->sampling;
    if (choice->slots[row] < 0)
        return;
    int64_t count = choice->logits.columns;
    const float *logits = vl_cpu_row(choice->logits, row);
    uint8_t *seen = choice->seen ? choice->seen + choice->slots[row] * vl_seen_bytes(count) : NULL;
    float *scores = vl_cpu_scratch(work->k, worker, 2 * count),
          largest = logits[first_largest(logits, count)];
    double total = 0;
    for (int32_t id = 0; id < count; id++) {
        total += isfinite(logits[id]) ? expf(logits[id] - largest) : NAN;
        scores[id] =
            vl_penalised(logits[id], seen && seen[id / 8] >> id % 8 & 1, sampling->repetition_penalty);
    }
    if (isnan(total)) {
        choice->draws[row] = (vl_drawn_token){-1};
        return;
    }
    if (sampling->random) {
        float least = least_kept(sampling, scores, scores + count, count);
        float top = scores[first_largest(scores, count)];
        for (int32_t id = 0; id < count; id++)
            scores[id] = scores[id] < least ? -INFINITY
                                            : (scores[id] - top) / sampling->temperature +
                                                  vl_gumbel_noise(choice->keys[row], id);
    }
    int32_t id = first_largest(scores, count);
    choice->draws[row] = (vl_drawn_token){id, logits[id] - largest - (float)log(total)};
    if (seen)
        seen[id / 8] |= (uint8_t)(1 << id % 8);
}

static void draw(const vl_kernels *k, const vl_token_choice *choice)
{
    vl_pool_run(vl_cpu_pool(k), choice->logits.rows, draw_row, &(job){k, choice});
}

void vl_cpu_add_sampling(vl_kernels *k)
{
    static const vl_sample_kernels sample_kernels = {.draw = draw};
    k->sample = &sample_kernels;
}

#include "train/inference/sampler.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    float score;
    int32_t id;
} candidate;

static int by_falling_score(const void *left, const void *right)
{
    const candidate *a = left, *b = right;
    if (a->score != b->score)
        return a->score > b->score ? -1 : 1;
    return (a->id > b->id) - (a->id < b->id);
}

/* Tokens this far below the best have, even all together, no chance that a draw could tell from none. */
#define NEGLIGIBLE_LOG_ODDS (-50.0)

static int32_t draw_token(const vl_sampling *sampling, const float *scores, int32_t vocabulary, float best,
                          double draw)
{
    candidate *candidates = vl_allocate_raw((size_t)vocabulary, sizeof *candidates);
    int32_t count = 0;
    for (int32_t id = 0; id < vocabulary; id++) {
        float score = (float)((scores[id] - best) / sampling->temperature);
        if (score > NEGLIGIBLE_LOG_ODDS)
            candidates[count++] = (candidate){score, id};
    }
    qsort(candidates, (size_t)count, sizeof *candidates, by_falling_score);
    while (sampling->top_k > 0 && count > sampling->top_k &&
           candidates[count - 1].score < candidates[sampling->top_k - 1].score)
        count--;

    double all = 0, kept = 0;
    for (int32_t i = 0; i < count; i++)
        all += exp((double)candidates[i].score);
    int32_t likeliest = 0;
    while (likeliest < count && (likeliest == 0 || kept < sampling->top_p * all))
        kept += exp((double)candidates[likeliest++].score);

    int32_t id = -1;
    double rest = draw * kept;
    for (int32_t i = 0; i < likeliest && rest >= 0; i++) {
        id = candidates[i].id;
        rest -= exp((double)candidates[i].score);
    }
    free(candidates);
    return id;
}

int32_t vl_sample_token(const vl_sampling *sampling, const float *logits, int32_t vocabulary,
                        const vl_tokens *history, double draw)
{
    float *scores = vl_duplicate(logits, (size_t)vocabulary * sizeof *scores);
    float penalty = (float)sampling->repetition_penalty;
    for (size_t i = 0; i < history->count; i++) {
        int32_t id = history->items[i];
        if (id >= 0 && id < vocabulary)
            scores[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
    }
    int32_t best = 0;
    bool finite = true;
    for (int32_t id = 0; id < vocabulary; id++) {
        finite &= isfinite(scores[id]) != 0;
        if (scores[id] > scores[best])
            best = id;
    }
    if (finite && sampling->random)
        best = draw_token(sampling, scores, vocabulary, scores[best], draw);
    free(scores);
    return finite ? best : -1;
}

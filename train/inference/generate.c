#include "train/inference/generate.h"

#include "shared/base/random.h"

#include <stdlib.h>

/* What a sample gives the model next: its prompt, then one token at a time, and nothing once it has ended. */
typedef struct {
    float *positions;
    float next_position;
    uint8_t role; /* VL_TOKEN_TEXT */
} feed;

typedef struct {
    vl_pack pack; /* its samples borrow from the real ones, the feeds and the answers */
    feed *feeds;
    vl_cache_place *places;
} generation;

static void start_sample(vl_sample *next, feed *from, vl_completion *answer)
{
    const vl_sample whole = *next;
    int32_t tokens = VL_MIN(whole.prompt_tokens, whole.tokens);
    from->positions = vl_allocate(3 * (size_t)VL_MAX(tokens, 1), sizeof(float));
    for (int32_t i = 0; i < tokens; i++) {
        VL_PUSH(&answer->tokens, whole.ids[i]);
        for (int64_t axis = 0; axis < 3; axis++) {
            float position = from->positions[axis * tokens + i] = whole.positions[axis * whole.tokens + i];
            from->next_position = VL_MAX(from->next_position, position + 1);
        }
    }
    next->tokens = tokens;
    next->positions = from->positions;
}

bool vl_ends_answer(const vl_model_config *config, int32_t id)
{
    for (int32_t i = 0; i < config->tokens.end_count; i++)
        if (config->tokens.ends[i] == id)
            return true;
    return false;
}

static vl_status advance(const vl_generator *generator, vl_sample *next, feed *from, vl_completion *answer,
                         const float *logits, int32_t step, vl_error *err)
{
    double draw = vl_random_unit(vl_random(generator->seed, (uint64_t)next->record), (uint64_t)step);
    int32_t id = vl_sample_token(&generator->sampling, logits, generator->config->decoder.vocabulary,
                                 &answer->tokens, draw);
    if (id < 0)
        return vl_fail(err, VL_FAILED, "%s: the model's logits are not finite; its weights may be damaged",
                       next->place);
    answer->ended = vl_ends_answer(generator->config, id);
    next->media_count = 0;
    next->tokens = !answer->ended;
    if (answer->ended)
        return VL_OK;
    VL_PUSH(&answer->tokens, id);
    next->ids = &answer->tokens.items[answer->tokens.count - 1];
    next->roles = &from->role;
    from->positions[0] = from->positions[1] = from->positions[2] = from->next_position++;
    return VL_OK;
}

static vl_status continue_all(const vl_generator *generator, generation *state, vl_completion *answers,
                              vl_error *err)
{
    bool going = true;
    vl_model_clear_cache(generator->model);
    for (int32_t step = 0; going && step < generator->new_tokens; step++) {
        const float *logits;
        VL_TRY(vl_model_extend(generator->model, &state->pack, state->places, &logits, err));
        going = false;
        for (int32_t i = 0; i < state->pack.count; i++) {
            vl_sample *next = &state->pack.entries[i].sample;
            if (next->tokens == 0)
                continue;
            state->places[i].filled += next->tokens;
            VL_TRY(advance(generator, next, &state->feeds[i], &answers[i], logits, step, err));
            logits += generator->config->decoder.vocabulary;
            going |= next->tokens > 0;
        }
    }
    return VL_OK;
}

vl_status vl_generate(const vl_generator *generator, const vl_pack *pack, vl_completion *answers,
                      vl_error *err)
{
    size_t count = (size_t)pack->count;
    generation state = {{.count = pack->count, .entries = vl_allocate(count, sizeof(vl_pack_entry))},
                        vl_allocate(count, sizeof(feed)),
                        vl_allocate(count, sizeof(vl_cache_place))};
    int32_t first = 0;
    for (size_t i = 0; i < count; i++) {
        state.pack.entries[i] = pack->entries[i];
        start_sample(&state.pack.entries[i].sample, &state.feeds[i], &answers[i]);
        state.places[i].first = first;
        first += state.pack.entries[i].sample.tokens + generator->new_tokens;
    }
    vl_status status = continue_all(generator, &state, answers, err);
    for (size_t i = 0; i < count; i++)
        free(state.feeds[i].positions);
    free(state.pack.entries);
    free(state.feeds);
    free(state.places);
    return status;
}

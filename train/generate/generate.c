#include "train/generate/generate.h"

#include <stdlib.h>

bool vl_ends_answer(const vl_model_config *config, int32_t id)
{
    for (int32_t i = 0; i < config->tokens.end_count; i++)
        if (config->tokens.ends[i] == id)
            return true;
    return false;
}

static vl_status answer_copy(const vl_generator *generator, const vl_kernels *cpu, const vl_prompt *prompt,
                             int32_t copy, vl_answer *answer, vl_error *err)
{
    const vl_sample *whole = prompt->sample;
    int32_t tokens = VL_MIN(whole->prompt_tokens, whole->tokens), slot = 0;
    int32_t most = vl_model_planned(generator->model)->new_tokens,
            vocabulary = generator->config->decoder.vocabulary;
    most = prompt->new_tokens ? VL_MIN(prompt->new_tokens, most) : most;
    float *positions = vl_allocate(3 * (size_t)tokens + 3, sizeof(float)), position = 0;
    uint8_t *seen = vl_allocate((size_t)vl_seen_bytes(vocabulary), 1), role = VL_TOKEN_TEXT;
    for (int32_t i = 0; i < 3 * tokens; i++) {
        positions[i] = whole->positions[i / tokens * whole->tokens + i % tokens];
        position = VL_MAX(position, positions[i] + 1);
        int32_t id = whole->ids[i % tokens];
        if (id >= 0 && id < vocabulary)
            seen[id / 8] |= (uint8_t)(1 << id % 8);
    }
    *answer = (vl_answer){.tokens = vl_allocate((size_t)most, 4), .log_probs = vl_allocate((size_t)most, 4)};
    vl_pack_entry next = {*whole};
    next.sample.tokens = tokens;
    next.sample.positions = positions;
    vl_cache_place place = {0};
    vl_status status = VL_OK;
    vl_model_clear_cache(generator->model);
    while (tokens && status == VL_OK && answer->count < most && !answer->ended) {
        const float *logits;
        status =
            vl_model_extend(generator->model, &(vl_pack){.count = 1, .entries = &next}, &place, &logits, err);
        if (status != VL_OK)
            break;
        uint64_t key = vl_random(vl_random(prompt->key, (uint64_t)copy), (uint64_t)answer->count);
        vl_drawn_token draw;
        vl_op_sample(cpu,
                     &(vl_token_choice){generator->sampling, vl_matrix((void *)logits, VL_F32, 1, vocabulary),
                                        &key, &draw, seen, &slot});
        if (draw.id < 0)
            status =
                vl_fail(err, VL_FAILED, "%s: the model's logits are not finite; its weights may be damaged",
                        whole->place);
        answer->ended = vl_ends_answer(generator->config, draw.id);
        answer->log_probs[answer->count] = draw.log_prob;
        answer->tokens[answer->count++] = draw.id;
        if (status == VL_OK && generator->grow)
            generator->grow(generator->context, prompt, answer);
        place.filled += next.sample.tokens;
        next.sample = (vl_sample){
            .tokens = 1, .ids = &answer->tokens[answer->count - 1], .roles = &role, .positions = positions};
        positions[0] = positions[1] = positions[2] = position++;
    }
    free(positions);
    free(seen);
    return status;
}

vl_status vl_generate(const vl_generator *generator, vl_error *err)
{
    vl_kernels *cpu = vl_cpu_kernels(&(vl_kernel_settings){.threads = 1});
    vl_status status = VL_OK;
    for (vl_prompt prompt = {0};
         status == VL_OK && (status = generator->next(generator->context, &prompt, err)) == VL_OK &&
         prompt.sample;
         prompt = (vl_prompt){0}) {
        vl_answer *answers = vl_allocate((size_t)prompt.copies, sizeof *answers);
        for (int32_t copy = 0; status == VL_OK && copy < prompt.copies; copy++)
            status = answer_copy(generator, cpu, &prompt, copy, &answers[copy], err);
        if (status == VL_OK)
            status = generator->finish(generator->context, &prompt, answers, err);
        for (int32_t copy = 0; copy < prompt.copies; copy++) {
            free(answers[copy].tokens);
            free(answers[copy].log_probs);
        }
        free(answers);
    }
    cpu->destroy(cpu);
    return status;
}

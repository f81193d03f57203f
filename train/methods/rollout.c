#include "train/methods/rollout.h"

#include "shared/base/random.h"
#include "train/session/signals.h"

#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

static int by_ordinal(const void *left, const void *right)
{
    int64_t a = ((const vl_rolled_prompt *)left)->entry->ordinal,
            b = ((const vl_rolled_prompt *)right)->entry->ordinal;
    return (a > b) - (a < b);
}

static void list_prompts(vl_rollout *rollout)
{
    for (size_t p = 0; p < rollout->packs.count; p++)
        for (int32_t i = 0; i < rollout->packs.items[p].count; i++)
            VL_PUSH(rollout,
                    (vl_rolled_prompt){&rollout->packs.items[p].entries[i],
                                       vl_allocate((size_t)rollout->copies, sizeof(vl_rolled_answer))});
    if (rollout->count)
        qsort(rollout->items, rollout->count, sizeof *rollout->items, by_ordinal);
}

static void free_prompt(vl_rolled_prompt *prompt, int32_t copies)
{
    for (int32_t copy = 0; copy < copies; copy++) {
        free(prompt->answers[copy].tokens);
        free(prompt->answers[copy].sampled);
    }
    free(prompt->answers);
}

void vl_rollout_free(vl_rollout *rollout)
{
    for (size_t i = 0; i < rollout->count; i++)
        free_prompt(&rollout->items[i], rollout->copies);
    free(rollout->items);
    vl_pack_list_free(&rollout->packs);
    *rollout = (vl_rollout){0};
}

/* Generating */

typedef struct {
    vl_rollout *rollout;
    uint64_t key;
    bool masks_cut_answers;
    size_t asked;
} asker;

static vl_status next(void *context, vl_prompt *prompt, vl_error *err)
{
    (void)err;
    asker *self = context;
    if (self->asked < self->rollout->count) {
        vl_rolled_prompt *rolled = &self->rollout->items[self->asked++];
        *prompt = (vl_prompt){&rolled->entry->sample, self->rollout->copies,
                              .key = vl_random(self->key, (uint64_t)rolled->entry->ordinal), .tag = rolled};
    }
    return VL_OK;
}

static vl_status finish(void *context, const vl_prompt *prompt, const vl_answer *answers, vl_error *err)
{
    const asker *self = context;
    const vl_rolled_prompt *rolled = prompt->tag;
    for (int32_t copy = 0; copy < prompt->copies; copy++) {
        const vl_answer *answer = &answers[copy];
        rolled->answers[copy] = (vl_rolled_answer){
            answer->count, answer->ended, .masked = self->masks_cut_answers && !answer->ended,
            .tokens = vl_duplicate(answer->tokens, (size_t)answer->count * sizeof *answer->tokens),
            .sampled = vl_allocate((size_t)answer->count, sizeof(float))};
    }
    return *vl_stop_flag() ? vl_fail(err, VL_STOPPED, "Stopped by a signal") : VL_OK;
}

vl_status vl_rollout_generate(vl_rollout *rollout, vl_session *session, uint64_t key, double *prompt_seconds,
                              vl_error *err)
{
    const vl_settings *settings = session->settings;
    list_prompts(rollout);
    vl_generator generator = {.model = session->model,
                              .config = &session->config,
                              .sampling = session->sampling,
                              .prompt_seconds = prompt_seconds,
                              .context =
                                  &(asker){rollout, key, settings->tuning.rewards.mask_truncated_completions},
                              .next = next,
                              .finish = finish};
    generator.sampling.random = true;
    if (!VL_GIVEN(settings, command.repetition_penalty))
        generator.sampling.repetition_penalty =
            1; /* the model's own would draw from another policy than is trained */
    return vl_generate(&generator, err);
}

/* Keeping. The answers of a prompt follow each other, each as this header, its tokens and their `sampled`. */

typedef struct {
    int64_t ordinal, record;
    double advantage;
    int32_t count, masked;
} kept_answer;

json_t *vl_rollout_keep(const vl_rollout *rollout, vl_ranks *ranks)
{
    vl_buffer mine = {0}, all = {0};
    for (size_t i = 0; i < rollout->count; i++)
        for (int32_t copy = 0; copy < rollout->copies; copy++) {
            const vl_pack_entry *entry = rollout->items[i].entry;
            const vl_rolled_answer *answer = &rollout->items[i].answers[copy];
            kept_answer header = {entry->ordinal, entry->sample.record, answer->advantage, answer->count,
                                  answer->masked};
            vl_buffer_append(&mine, &header, sizeof header);
            vl_buffer_append(&mine, answer->tokens, (size_t)answer->count * sizeof *answer->tokens);
            vl_buffer_append(&mine, answer->sampled, (size_t)answer->count * sizeof *answer->sampled);
        }
    vl_ranks_concatenate(ranks, &all, mine.data, mine.size);
    char *text = vl_allocate(4 * (all.size / 3 + 1) + 1, 1);
    EVP_EncodeBlock((unsigned char *)text, (const unsigned char *)all.data, (int)all.size);
    json_t *kept = json_pack("{s:i, s:f, s:s}", "copies", rollout->copies, "mean_tokens",
                             rollout->mean_tokens, "answers", text);
    free(text);
    vl_buffer_free(&all);
    vl_buffer_free(&mine);
    return kept;
}

static size_t kept_bytes(const kept_answer *header)
{
    return sizeof *header + (size_t)header->count * (sizeof(int32_t) + sizeof(float));
}

/* `size` includes up to two bytes of base64's padding. */
static bool is_sound(const char *bytes, size_t size, int32_t most_tokens)
{
    for (size_t at = 0; at + sizeof(kept_answer) <= size;
         at += kept_bytes((const kept_answer *)(bytes + at))) {
        const kept_answer *header = (const kept_answer *)(bytes + at);
        if (header->count < 1 || header->count > most_tokens || at + kept_bytes(header) > size)
            return false;
    }
    return true;
}

static bool take_answers(vl_rolled_prompt *prompt, int32_t copies, const char *bytes, size_t size)
{
    int32_t found = 0;
    for (size_t at = 0; found < copies && at + sizeof(kept_answer) <= size;
         at += kept_bytes((const kept_answer *)(bytes + at))) {
        const kept_answer *header = (const kept_answer *)(bytes + at);
        const int32_t *tokens = (const int32_t *)(header + 1);
        size_t count = (size_t)header->count;
        if (header->ordinal == prompt->entry->ordinal && header->record == prompt->entry->sample.record)
            prompt->answers[found++] =
                (vl_rolled_answer){header->count,
                                   .masked = header->masked,
                                   .seen = true,
                                   .advantage = header->advantage,
                                   .tokens = vl_duplicate(tokens, count * sizeof *tokens),
                                   .sampled = vl_duplicate(tokens + count, count * sizeof(float))};
    }
    return found == copies;
}

bool vl_rollout_restore(vl_rollout *rollout, const json_t *kept, int32_t most_tokens)
{
    const json_t *text = json_object_get(kept, "answers");
    if (!json_is_string(text) || json_integer_value(json_object_get(kept, "copies")) != rollout->copies)
        return false;
    char *bytes = vl_allocate(json_string_length(text) + 1, 1);
    int size = EVP_DecodeBlock((unsigned char *)bytes, (const unsigned char *)json_string_value(text),
                               (int)json_string_length(text));
    bool restores = size >= 0 && is_sound(bytes, (size_t)size, most_tokens);
    if (restores) {
        rollout->mean_tokens = json_number_value(json_object_get(kept, "mean_tokens"));
        list_prompts(rollout);
        size_t answered = 0;
        for (size_t i = 0; i < rollout->count; i++)
            if (take_answers(&rollout->items[i], rollout->copies, bytes, (size_t)size))
                rollout->items[answered++] = rollout->items[i];
            else
                free_prompt(&rollout->items[i], rollout->copies);
        rollout->count = answered;
    }
    free(bytes);
    return restores;
}

/* Packing */

static int32_t learned_tokens(const vl_rolled_answer *answer)
{
    return answer->masked ? 0 : answer->count;
}

static vl_sample make_group(const vl_sample *prompt, const vl_rolled_answer *answers, int32_t count,
                            int32_t labels)
{
    size_t first = (size_t)prompt->prompt_tokens, tokens = first + (size_t)labels;
    vl_sample group = *prompt;
    group.tokens = (int32_t)tokens;
    group.answer_count = count;
    group.answer_tokens = vl_allocate((size_t)count, sizeof *group.answer_tokens);
    group.ids = memcpy(vl_allocate_raw(tokens, sizeof *group.ids), prompt->ids, first * sizeof *group.ids);
    group.roles = memcpy(memset(vl_allocate_raw(tokens, 1), VL_TOKEN_LABEL, tokens), prompt->roles, first);
    group.positions = vl_allocate_raw(3 * tokens, sizeof *group.positions);
    float position = 0;
    for (size_t axis = 0; axis < 3; axis++)
        for (size_t i = 0; i < first; i++) {
            group.positions[axis * tokens + i] = prompt->positions[axis * (size_t)prompt->tokens + i];
            position = VL_MAX(position, group.positions[axis * tokens + i] + 1);
        }
    for (size_t copy = 0, at = first; copy < (size_t)count; copy++) {
        group.answer_tokens[copy] = learned_tokens(&answers[copy]);
        for (int32_t i = 0; i < group.answer_tokens[copy]; i++, at++) {
            group.ids[at] = answers[copy].tokens[i];
            for (size_t axis = 0; axis < 3; axis++)
                group.positions[axis * tokens + at] = position + (float)i;
        }
    }
    return group;
}

/* How many of the answers fit beside the prompt, which needs `need`, in a pack that holds `used`. */
static int32_t count_fitting(const vl_model_plan *plan, vl_pack_limits used, vl_pack_limits need,
                             const vl_rolled_answer *answers, int32_t count)
{
    if (used.samples >= plan->limits.samples || used.patches + need.patches > plan->limits.patches)
        return 0;
    int32_t room = VL_MIN(plan->limits.tokens - used.tokens - need.tokens, plan->limits.labels - used.labels),
            fitting = 0;
    while (fitting < VL_MIN(count, plan->answers) && (room -= learned_tokens(&answers[fitting])) >= 0)
        fitting++;
    return fitting;
}

void vl_group_packs_add(vl_group_packs *groups, const vl_session *session, const vl_rolled_prompt *prompt,
                        int32_t copies)
{
    const vl_model_plan *plan = &session->plan.model;
    const vl_sample *sample = &prompt->entry->sample;
    vl_pack_limits need = {1, sample->prompt_tokens}, *used = &groups->used;
    for (int32_t i = 0; i < sample->media_count; i++)
        need.patches += (int32_t)vl_medium_patches(&session->config, &sample->media[i]);
    for (int32_t first = 0, count; first < copies; first += count) {
        vl_rolled_answer *answers = prompt->answers + first;
        count = VL_MAX(count_fitting(plan, (vl_pack_limits){0}, need, answers, copies - first), 1);
        if (!groups->packs.count || count_fitting(plan, *used, need, answers, count) < count) {
            VL_PUSH(&groups->packs,
                    (vl_pack){.entries = vl_allocate((size_t)plan->limits.samples, sizeof(vl_pack_entry))});
            *used = (vl_pack_limits){0};
        }
        int32_t labels = 0;
        for (int32_t i = 0; i < count; i++) {
            labels += learned_tokens(&answers[i]);
            VL_PUSH(&groups->answers, &answers[i]);
        }
        vl_pack *pack = &groups->packs.items[groups->packs.count - 1];
        pack->entries[pack->count++] =
            (vl_pack_entry){make_group(sample, answers, count, labels), prompt->entry->ordinal};
        *used = (vl_pack_limits){used->samples + 1, used->tokens + need.tokens + labels,
                                 used->labels + labels, used->patches + need.patches};
    }
}

void vl_group_packs_free(vl_group_packs *groups)
{
    for (size_t p = 0; p < groups->packs.count; p++)
        for (int32_t i = 0; i < groups->packs.items[p].count; i++) {
            vl_sample *group = &groups->packs.items[p].entries[i].sample;
            *group = (vl_sample){.answer_tokens = group->answer_tokens,
                                 .ids = group->ids,
                                 .roles = group->roles,
                                 .positions = group->positions};
        }
    vl_pack_list_free(&groups->packs);
    free(groups->answers.items);
}

/* Continuous batching. A sequence gets all the pages that it can need when it starts, so none is ever
 * evicted.
 *
 * The pass over prompts leaves out each one's last token. That is the first input of decoding, so every token
 * is drawn in the same way, and each answer to a prompt draws its own first token. */
#include "train/generate/generate.h"

#include "shared/base/log.h"
#include "train/generate/pages.h"
#include "train/model/decoding.h"

#include <stdlib.h>

/* Prompts wait until this share of the slots is free, since a pass over a few of them is hardly faster. */
enum { SLOTS_FOR_EACH_FREE = 8 };

typedef struct {
    vl_prompt prompt;
    vl_sample start; /* all but the last token; it owns only its positions */
    float position;  /* of the first new token */
    int32_t new_tokens;
    vl_answer *answers;
    int32_t started, running; /* copies */
} request;

typedef struct {
    request *request;
    int32_t copy;
    int32_t source; /* the slot that its prompt was put into */
} sequence;

typedef struct {
    const vl_generator *generator;
    const vl_model_plan *plan;
    vl_decoding *decoding;
    vl_pages pages;
    request *waiting; /* the next one, of which some copies have not started */
    bool exhausted;
    /* The running batch. */
    sequence *sequences;
    vl_decoding_row *rows;
    int32_t count;
    /* The prompts of the next pass. */
    vl_pack pack;
    vl_cache_place *places;
    int64_t pack_tokens, pack_patches;
} scheduler;

bool vl_ends_answer(const vl_model_config *config, int32_t id)
{
    for (int32_t i = 0; i < config->tokens.end_count; i++)
        if (config->tokens.ends[i] == id)
            return true;
    return false;
}

static void cut_prompt(request *r, const vl_model_config *config)
{
    const vl_sample *whole = r->prompt.sample;
    int32_t tokens = VL_MIN(whole->prompt_tokens, whole->tokens) - 1;
    r->start = *whole;
    r->start.tokens = tokens;
    r->start.answer_count = 0;
    r->start.positions = vl_allocate(3 * (size_t)tokens + 1, sizeof(float));
    for (int64_t axis = 0; axis < 3; axis++)
        for (int32_t i = 0; i <= tokens; i++) {
            float position = whole->positions[axis * whole->tokens + i];
            r->position = VL_MAX(r->position, position + 1);
            if (i < tokens)
                r->start.positions[axis * tokens + i] = position;
        }
    int64_t places = vl_sample_count_role(&r->start, VL_TOKEN_MEDIA);
    for (r->start.media_count = 0; places > 0 && r->start.media_count < whole->media_count;)
        places -= vl_medium_tokens(config, &whole->media[r->start.media_count++]);
}

static void free_request(request *r)
{
    for (int32_t copy = 0; copy < r->prompt.copies; copy++) {
        free(r->answers[copy].tokens);
        free(r->answers[copy].log_probs);
        free(r->answers[copy].logits);
    }
    free(r->answers);
    free(r->start.positions);
    free(r);
}

static vl_status check_prompt(const scheduler *self, const vl_sample *sample, vl_error *err)
{
    int32_t tokens = VL_MIN(sample->prompt_tokens, sample->tokens);
    if (tokens < 1 || sample->roles[tokens - 1] == VL_TOKEN_MEDIA)
        return vl_fail(err, VL_FAILED,
                       "%s: the prompt must end in text, such as the start of the assistant's turn",
                       sample->place);
    if (tokens > self->plan->cache.prompt_tokens)
        return vl_fail(err, VL_FAILED, "%s: the prompt has %d tokens, but memory was planned for %d",
                       sample->place, tokens, self->plan->cache.prompt_tokens);
    return VL_OK;
}

static vl_status fetch(scheduler *self, vl_error *err)
{
    vl_prompt prompt = {0};
    VL_TRY(self->generator->next(self->generator->context, &prompt, err));
    self->exhausted = !prompt.sample;
    if (self->exhausted)
        return VL_OK;
    VL_ASSERT(prompt.copies > 0);
    VL_TRY(check_prompt(self, prompt.sample, err));
    int32_t most = self->plan->cache.new_tokens;
    self->waiting = vl_allocate(1, sizeof *self->waiting);
    *self->waiting =
        (request){prompt, .new_tokens = prompt.new_tokens > 0 ? VL_MIN(prompt.new_tokens, most) : most,
                  .answers = vl_allocate((size_t)prompt.copies, sizeof(vl_answer))};
    cut_prompt(self->waiting, self->generator->config);
    return VL_OK;
}

static vl_status run_prompts(scheduler *self, vl_error *err)
{
    vl_status status =
        self->pack.count ? vl_decoding_prefill(self->decoding, &self->pack, self->places, err) : VL_OK;
    self->pack_tokens = self->pack_patches = self->pack.count = 0;
    return status;
}

static vl_status add_to_pack(scheduler *self, const vl_sample *start, vl_cache_place place, vl_error *err)
{
    vl_pack_limits limits = self->plan->limits;
    int64_t patches = 0;
    for (int32_t i = 0; i < start->media_count; i++)
        patches += vl_medium_patches(self->generator->config, &start->media[i]);
    if (self->pack.count == limits.samples || self->pack_tokens + start->tokens > limits.tokens ||
        self->pack_patches + patches > limits.patches)
        VL_TRY(run_prompts(self, err));
    self->places[self->pack.count] = place;
    self->pack.entries[self->pack.count++] = (vl_pack_entry){*start};
    self->pack_tokens += start->tokens;
    self->pack_patches += patches;
    return VL_OK;
}

/* All of them, so that they share the prompt. Only if the whole cache is too small do they start in parts. */
static int64_t copies_that_fit(const scheduler *self, const request *r)
{
    int64_t left = r->prompt.copies - r->started;
    int64_t room =
        (self->pages.free_page_count - vl_pages_for(r->start.tokens)) / vl_pages_for(r->new_tokens);
    room = VL_MIN(room, self->pages.free_slot_count);
    return room >= left ? left : self->count == 0 ? room : 0;
}

static vl_status start_copies(scheduler *self, request *r, int64_t copies, vl_error *err)
{
    const vl_sample *whole = r->prompt.sample;
    int32_t tokens = r->start.tokens, shared = vl_pages_for(tokens), own = vl_pages_for(r->new_tokens);
    vl_cache_place first = vl_pages_take(&self->pages, (vl_cache_place){0}, 0, shared + own);
    for (int64_t i = 0; i < copies; i++, r->running++) {
        vl_answer *answer = &r->answers[r->started];
        answer->tokens = vl_allocate_raw((size_t)r->new_tokens, sizeof *answer->tokens);
        answer->log_probs = vl_allocate_raw((size_t)r->new_tokens, sizeof *answer->log_probs);
        if (self->generator->keeps_logits)
            answer->logits = vl_allocate_raw(
                (size_t)r->new_tokens * (size_t)self->generator->config->decoder.vocabulary, sizeof(float));
        self->sequences[self->count] = (sequence){r, r->started++, first.slot};
        self->rows[self->count++] =
            (vl_decoding_row){i == 0 ? first : vl_pages_take(&self->pages, first, shared, own), tokens,
                              .id = whole->ids[tokens], .position = whole->positions[tokens]};
    }
    if (r->started == r->prompt.copies)
        self->waiting = NULL;
    return add_to_pack(self, &r->start, first, err);
}

static vl_status admit(scheduler *self, vl_error *err)
{
    int32_t before = self->count;
    double started = vl_seconds();
    if (self->pages.free_slot_count < self->plan->cache.slots / SLOTS_FOR_EACH_FREE)
        return VL_OK;
    while (self->pages.free_slot_count > 0) {
        if (!self->waiting && !self->exhausted)
            VL_TRY(fetch(self, err));
        int64_t copies = self->waiting ? copies_that_fit(self, self->waiting) : 0;
        if (copies <= 0)
            break;
        VL_TRY(start_copies(self, self->waiting, copies, err));
    }
    VL_TRY(run_prompts(self, err));
    for (int32_t i = before; i < self->count; i++) {
        const request *r = self->sequences[i].request;
        vl_decoding_seat(self->decoding, self->rows[i].place, self->sequences[i].source,
                         r->prompt.sample->ids, r->start.tokens + 1);
    }
    if (self->count == before || !self->generator->prompt_seconds)
        return VL_OK;
    VL_TRY(vl_model_collect(self->generator->model, err)); /* as the next step would */
    *self->generator->prompt_seconds += vl_seconds() - started;
    return VL_OK;
}

/* Takes sequence `index` out of the batch. A request goes with its last one, and is finished unless `err` is
 * NULL. */
static vl_status retire(scheduler *self, int32_t index, vl_error *err)
{
    request *r = self->sequences[index].request;
    vl_pages_release(&self->pages, self->rows[index].place);
    self->sequences[index] = self->sequences[--self->count];
    self->rows[index] = self->rows[self->count];
    if (--r->running > 0 || r == self->waiting)
        return VL_OK;
    vl_status status =
        err ? self->generator->finish(self->generator->context, &r->prompt, r->answers, err) : VL_OK;
    free_request(r);
    return status;
}

static vl_status take_token(scheduler *self, int32_t index, vl_drawn_token token, vl_error *err)
{
    const vl_generator *generator = self->generator;
    const request *r = self->sequences[index].request;
    vl_answer *answer = &r->answers[self->sequences[index].copy];
    if (token.id < 0)
        return vl_fail(err, VL_FAILED, "%s: the model's logits are not finite; its weights may be damaged",
                       r->prompt.sample->place);
    self->rows[index].id = token.id;
    self->rows[index].position = r->position + (float)answer->count;
    answer->tokens[answer->count] = token.id;
    answer->log_probs[answer->count] = token.log_prob;
    answer->ended = vl_ends_answer(generator->config, token.id);
    self->rows[index].answer = ++answer->count;
    if (generator->grow)
        generator->grow(generator->context, answer);
    return answer->ended || answer->count == r->new_tokens ? retire(self, index, err) : VL_OK;
}

static vl_status step(scheduler *self, vl_error *err)
{
    for (int32_t i = 0; i < self->count; i++) {
        sequence s = self->sequences[i];
        vl_decoding_row *row = &self->rows[i];
        float *logits = s.request->answers[s.copy].logits;
        row->key = vl_random(vl_random(s.request->prompt.key, (uint64_t)s.copy), (uint64_t)row->answer);
        row->logits =
            logits ? logits + (int64_t)row->answer * self->generator->config->decoder.vocabulary : NULL;
    }
    const vl_drawn_token *tokens;
    VL_TRY(vl_decoding_step(self->decoding, self->rows, self->count, &tokens, err));
    for (int32_t i = self->count - 1; i >= 0; i--)
        VL_TRY(take_token(self, i, tokens[i], err));
    return VL_OK;
}

vl_status vl_generate(const vl_generator *generator, vl_error *err)
{
    const vl_model_plan *plan = vl_model_planned(generator->model);
    size_t slots = (size_t)plan->cache.slots, samples = (size_t)plan->limits.samples;
    scheduler self = {
        generator,
        plan,
        vl_decoding_start(generator->model, &generator->sampling),
        vl_pages_create(&plan->cache),
        .sequences = vl_allocate(slots, sizeof(sequence)),
        .rows = vl_allocate(slots, sizeof(vl_decoding_row)),
        .pack.entries = vl_allocate(samples, sizeof(vl_pack_entry)),
        .places = vl_allocate(samples, sizeof(vl_cache_place)),
    };
    vl_status status;
    while ((status = admit(&self, err)) == VL_OK && self.count > 0 && (status = step(&self, err)) == VL_OK)
        continue;
    VL_ASSERT(status != VL_OK || !self.waiting);
    vl_decoding_end(self.decoding);
    while (self.count > 0)
        retire(&self, self.count - 1, NULL);
    if (self.waiting)
        free_request(self.waiting);
    vl_pages_free(&self.pages);
    free(self.sequences);
    free(self.rows);
    free(self.pack.entries);
    free(self.places);
    return status;
}

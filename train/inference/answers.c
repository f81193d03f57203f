#include "train/inference/answers.h"

#include "shared/base/random.h"
#include "train/session/signals.h"

#include <stdlib.h>
#include <sys/queue.h>

/* A sample that the generator holds. */
typedef struct question {
    vl_pack_entry entry;
    json_t *annotation;
    LIST_ENTRY(question) link;
} question;

typedef struct {
    vl_session *session;
    const vl_answer_sink *sink;
    vl_packs *packs;
    int64_t steps_left;
    int32_t passes_left; /* of the step that has begun */
    vl_pack pack;
    int32_t taken; /* of its entries */
    LIST_HEAD(, question) open;
} answerer;

static void close_question(question *asked)
{
    LIST_REMOVE(asked, link);
    vl_sample_free(&asked->entry.sample);
    json_decref(asked->annotation);
    free(asked);
}

/* `answers` is NULL for a sample with a fault. */
static vl_status hand_over(answerer *self, question *asked, const vl_answer *answers, vl_error *err)
{
    vl_answered answered = {&asked->entry, asked->annotation, .answers = answers};
    if (answers) {
        answered.references = vl_references_of(self->session, &asked->entry.sample, asked->annotation);
        answered.texts = json_array();
    }
    for (int32_t i = 0; answers && i < self->sink->copies; i++)
        json_array_append_new(answered.texts, vl_decode_text(self->session, answers[i].tokens,
                                                             (size_t)(answers[i].count - answers[i].ended)));
    vl_status status = self->sink->take(self->sink->context, &answered, err);
    json_decref(answered.references);
    json_decref(answered.texts);
    close_question(asked);
    return status == VL_OK && *vl_stop_flag() ? vl_fail(err, VL_STOPPED, "Stopped by a signal") : status;
}

/* Gives NULL at the route's end. */
static vl_status open_question(answerer *self, question **out, vl_error *err)
{
    *out = NULL;
    while (self->taken == self->pack.count) {
        if (!self->passes_left && !self->steps_left)
            return VL_OK;
        vl_pack_free(&self->pack);
        self->taken = 0;
        VL_TRY(vl_packs_next(self->packs, &self->pack, NULL, err));
        if (!self->passes_left) {
            self->passes_left = self->pack.passes;
            self->steps_left--;
        }
        self->passes_left--;
    }
    vl_pack_entry *entry = &self->pack.entries[self->taken++];
    question *asked = *out = vl_allocate(1, sizeof *asked);
    asked->entry = *entry;
    asked->annotation = vl_sample_annotation(&entry->sample);
    entry->sample = (vl_sample){0};
    LIST_INSERT_HEAD(&self->open, asked, link);
    return VL_OK;
}

/* A record may ask for less than --max_new_tokens. */
static int32_t token_limit(const vl_session *session, const json_t *annotation)
{
    double asked =
        json_number_value(json_object_get(json_object_get(annotation, "fields"), "max_new_tokens"));
    return asked >= 1 && asked < session->plan.model.cache.new_tokens ? (int32_t)asked : 0;
}

static vl_status next(void *context, vl_prompt *prompt, vl_error *err)
{
    answerer *self = context;
    question *asked;
    VL_TRY(open_question(self, &asked, err));
    while (asked && asked->entry.sample.fault) {
        VL_TRY(hand_over(self, asked, NULL, err));
        VL_TRY(open_question(self, &asked, err));
    }
    if (asked) {
        const vl_sample *sample = &asked->entry.sample;
        uint64_t key = vl_random((uint64_t)self->session->settings->training.seed, (uint64_t)sample->record);
        *prompt = (vl_prompt){sample, self->sink->copies, token_limit(self->session, asked->annotation), key,
                              asked};
    }
    return VL_OK;
}

static vl_status finish(void *context, const vl_prompt *prompt, const vl_answer *answers, vl_error *err)
{
    return hand_over(context, prompt->tag, answers, err);
}

static void grow(void *context, const vl_answer *answer)
{
    const answerer *self = context;
    self->sink->grow(self->sink->context, answer);
}

vl_status vl_answer_route(vl_session *session, const vl_route *route, const vl_answer_sink *sink,
                          vl_error *err)
{
    answerer self = {session, sink, vl_feed_start(session->feed, route), route->steps};
    vl_generator generator = {.model = session->model,
                              .config = &session->config,
                              .sampling = session->sampling,
                              .keeps_logits = sink->keeps_logits,
                              .context = &self,
                              .next = next,
                              .finish = finish,
                              .grow = sink->grow ? grow : NULL};
    vl_status status = vl_generate(&generator, err);
    for (question *asked = LIST_FIRST(&self.open), *after; asked; asked = after) {
        after = LIST_NEXT(asked, link);
        close_question(asked);
    }
    vl_pack_free(&self.pack);
    vl_packs_close(self.packs);
    return status;
}

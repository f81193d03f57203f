/* Generated answers to a route's samples, as text, beside what their records say. */
#pragma once

#include "train/generate/generate.h"
#include "train/session/texts.h"

/* All of it lasts only for the call that it is passed to. */
typedef struct {
    const vl_pack_entry *entry;
    const json_t *annotation; /* see vl_sample */
    /* The rest is NULL if the sample has a fault. */
    json_t *references;       /* an array of strings; empty if the record has no answer */
    const vl_answer *answers; /* one for each copy */
    json_t *texts;            /* the same as an array of strings, without their end tokens */
} vl_answered;

typedef struct {
    void *context;
    int32_t copies;
    /* Once for each sample, in any order. */
    vl_status (*take)(void *context, const vl_answered *answered, vl_error *err);
    /* Optional: whenever an answer has grown by a token. */
    void (*grow)(void *context, const vl_answer *answer);
    bool keeps_logits;
} vl_answer_sink;

/* The session must have been planned for generation. Each rank works alone. A signal gives VL_STOPPED. */
vl_status vl_answer_route(vl_session *session, const vl_route *route, const vl_answer_sink *sink,
                          vl_error *err);

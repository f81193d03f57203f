/* A sample: one record, ready for the model. Packs, the cache and dumps all hold these. */
#pragma once

#include "shared/base/memory.h"

#include <jansson.h>

typedef enum {
    VL_TOKEN_TEXT,
    VL_TOKEN_LABEL, /* text that the token before it is trained to predict; never a sample's first */
    VL_TOKEN_MEDIA, /* takes the next row of the tower's output, media in their order */
} vl_token_role;

/* A picture, its tiles, or a clip's frames, at the size that the tower sees. */
typedef struct {
    bool is_video;
    int32_t frames, height, width;
    float seconds_per_grid; /* video only */
    uint8_t *pixels;        /* frames x height x width x RGB */
} vl_medium;

/* Owns everything it points to. */
typedef struct {
    int64_t record;
    char *place; /* "train.jsonl:912" */
    char *fault; /* why the record could not be prepared; such a sample has no tokens */
    int32_t tokens;
    int32_t
        prompt_tokens; /* those before the last answer, from which `predict` goes on; all, if there is none */
    /* A group is a prompt and then several answers, each of which goes on from the prompt alone: in its
     * positions, in what it sees, and in the token that predicts its first. */
    int32_t answer_count;   /* 0 for any other sample */
    int32_t *answer_tokens; /* of each; with `prompt_tokens`, they add up to `tokens` */
    int32_t *ids;
    uint8_t *roles;   /* vl_token_role */
    float *positions; /* 3 x tokens: time, row and column, from 0 in every sample */
    int32_t media_count;
    vl_medium *media;
    uint32_t media_hash; /* of its media's files, for the cache; 0 if unknown. It does not cross the wire */
    double target;       /* the class, or the value to regress to; NaN if the record gives none */
    /* A JSON object as text, or NULL from an older cache or host. Any of its members may be absent:
     *   id, fields      the record's id, and an object of all its fields but the chat and the media
     *   references      the answers that count as right, unless the tokens hold the only one
     *   prompt, tools   the messages before the last answer, as lists of typed parts; the tools' declarations
     *   has_objects     true if the record's "objects" gave its boxes
     *   plain_prompt    for rewards, the record's "prompt" if that is bare text without media
     *   sizes           for each of `media`: width and height in its file, and then as the model sees it
     *   images, videos  with --keep_media_paths, what the prompt's parts stand for */
    char *annotation;
} vl_sample;

static inline int64_t vl_medium_bytes(const vl_medium *medium)
{
    return (int64_t)medium->frames * medium->height * medium->width * 3;
}

int32_t vl_sample_count_role(const vl_sample *sample, vl_token_role role);
json_t *vl_sample_annotation(const vl_sample *sample); /* parsed, for the caller to release; or NULL */
void vl_sample_free(vl_sample *sample);                /* and zeroes it */

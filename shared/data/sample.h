/* A sample: one record, ready for the model. Packs, the cache and dumps all hold these. */
#pragma once

#include "shared/base/memory.h"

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
} vl_sample;

static inline int64_t vl_medium_bytes(const vl_medium *medium)
{
    return (int64_t)medium->frames * medium->height * medium->width * 3;
}

int32_t vl_sample_count_role(const vl_sample *sample, vl_token_role role);
void vl_sample_free(vl_sample *sample); /* and zeroes it */

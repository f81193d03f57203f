/* A pack as the layers read it: flat arrays over all its tokens, on the stage. */
#pragma once

#include "shared/data/pack.h"
#include "shared/model/config.h"
#include "train/model/run/kv_cache.h"
#include "train/model/run/run.h"

/* Outputs are the rows that the head reads; a prompt's last row is one for each of its answers. Features are
 * the rows that the tower gives. */
typedef struct {
    int64_t samples, tokens, outputs, patches, features, pixel_bytes;
    int64_t answers; /* of groups, that have tokens */
} vl_batch_size;

typedef enum { VL_ROWS_BEFORE_LABELS, VL_LAST_ROWS, VL_NO_ROWS } vl_outputs;

typedef struct {
    vl_medium medium; /* borrowed from the pack */
    vl_patch_grid grid;
    int64_t first_byte; /* in the batch's pixels */
    uint64_t key;       /* for dropout */
} vl_batch_medium;

/* Rows of the decoder: all of them, or the outputs. */
typedef struct {
    vl_staged keys;     /* uint64, for dropout */
    vl_staged features; /* int32: the feature that the row takes, or -1 */
} vl_batch_rows;

typedef struct {
    vl_batch_size size;
    vl_batch_rows tokens, outputs;
    vl_spans spans;    /* each sample, or each prompt and answer of a group */
    vl_spans prefixes; /* for each group: its answers as queries, and its prompt as keys */
    vl_sequences sequences;
    vl_staged span_weights;   /* float for each span: the weights of its outputs together */
    vl_staged ids;            /* int32 for each token; -1 for a medium's */
    vl_staged learning_ids;   /* the same, and -1 for the padding row */
    vl_staged positions;      /* float, 3 x tokens */
    vl_staged cache_rows;     /* int32 for each token: where its key and value go */
    vl_staged token_outputs;  /* int32 for each token: which output it is, or -1; of no use with groups */
    vl_staged output_tokens;  /* int32 for each output */
    vl_staged output_numbers; /* int32: 0, 1, 2 and so on, to scale each output by gathering it */
    vl_staged targets;        /* four bytes for each output: the next token, or what the head stages */
    vl_staged weights;        /* float for each output */
    vl_staged feature_tokens; /* int32 for each feature */
    vl_staged pixels;
    VL_LIST(vl_batch_medium) media;
} vl_batch;

typedef struct {
    const vl_model_config *config;
    const vl_pack *pack;
    vl_outputs outputs;
    uint64_t key;
    const vl_cache_place *cache; /* one for each entry, or NULL */
    int32_t most_answers;        /* that memory was planned for, in one sample */
} vl_batch_source;

int64_t vl_sample_outputs(const vl_sample *sample, vl_outputs outputs);

/* Refuses a pack that would lead a kernel outside a tensor, or that exceeds `limits`. */
vl_status vl_batch_check(const vl_batch_source *source, vl_pack_limits limits, vl_batch_size *size,
                         vl_error *err);
vl_batch_size vl_batch_largest(const vl_model_config *config, vl_pack_limits limits, vl_outputs outputs);

void vl_batch_reserve(vl_batch *batch, vl_staging *stage, vl_batch_size size);
void vl_batch_list_media(vl_batch *batch, const vl_batch_source *source);
/* `feature_rows` tells which row of the tower's output each media token takes, in their order. */
void vl_batch_fill(vl_batch *batch, const vl_batch_source *source, const int32_t *feature_rows);
void vl_batch_free(vl_batch *batch);

/* Normalises the pixels and cuts them into one row for each patch. */
void vl_batch_patches(const vl_batch *batch, const vl_runner *run, const vl_model_config *config,
                      vl_tensor out);

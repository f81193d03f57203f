/* A pack: the samples that one rank runs in one pass. It is a pure function of the data and its address,
 * so any host can serve any pack, and a restarted trainer jumps to its place. */
#pragma once

#include "shared/data/sample.h"

typedef enum { VL_TRAIN_SPLIT, VL_EVAL_SPLIT, VL_SPLITS } vl_split;
typedef enum { VL_IN_ORDER, VL_SHUFFLED, VL_GROUPED_BY_LENGTH } vl_ordering;

/* What is averaged first. Micro-batches and ranks are the nominal ones, as the Python trainers deal them. */
typedef enum { VL_BY_TOKENS, VL_BY_SAMPLES, VL_BY_MICRO_BATCH, VL_BY_RANK } vl_loss_reduction;

/* What a pack may hold, or what a sample needs. */
typedef struct {
    int32_t samples, tokens, labels, patches;
} vl_pack_limits;

/* A step is the micro_batch * accumulation * ranks samples from `first_sample` on, or the epoch's rest. */
typedef struct {
    vl_split split;
    vl_ordering ordering;
    uint64_t seed;
    int64_t epoch, first_sample;
    int32_t micro_batch, accumulation, ranks;
    vl_loss_reduction reduction;
    int32_t class_weight_count; /* 0 if all classes weigh the same */
    const double *class_weights;
    vl_pack_limits limits;
    int32_t rank, pass;
} vl_address;

/* A step's loss is the sum of weight * (the sample's summed losses) over the sum of shares, on all ranks. */
typedef struct {
    vl_sample sample;
    int64_t ordinal; /* its place in the epoch */
    double loss_weight, loss_share;
} vl_pack_entry;

typedef struct {
    int32_t passes; /* in this step: at least 1, and the same for every rank */
    int32_t count;  /* may be 0 */
    vl_pack_entry *entries;
} vl_pack;

typedef VL_LIST(vl_pack) vl_pack_list;

/* Both also zero it. */
void vl_pack_free(vl_pack *pack);
void vl_pack_list_free(vl_pack_list *list);

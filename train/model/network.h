/* A whole network, tower, decoder and head, and one pass of a batch through it. model.c supplies the memory.
 */
#pragma once

#include "train/model/features/cache.h"
#include "train/model/head.h"

/* It points into itself, and so must not move. Its layers hold the state of the pass that is being queued. */
typedef struct {
    vl_model_config config;
    vl_inventory inventory;
    vl_tower *tower;
    vl_feature_cache *feature_cache; /* NULL unless that is the tower */
    vl_decoder decoder;
    const vl_head_kind *head_kind;
    vl_head *head;
    vl_batch batch;
    bool adapts_tower;
    int64_t weights_version; /* rises whenever the weights may have changed */
    double balance_factor;   /* of the experts' balance loss in training */
} vl_network;

/* Free it after a failure too. */
vl_status vl_network_declare(vl_network *network, const vl_model_design *design, vl_parameters *parameters,
                             vl_error *err);
void vl_network_free(vl_network *network);

/* vl_batch_check(), and the head's check of the targets, which only training cannot do without. */
vl_status vl_network_check(const vl_network *network, const vl_batch_source *source, bool training,
                           vl_pack_limits limits, vl_batch_size *size, vl_error *err);
/* Lays out the arrays of a batch of that size. That is enough for a rehearsal. */
void vl_network_reserve(vl_network *network, vl_staging *stage, vl_batch_size size);
/* Fills them, but for the pixels, from a pack that has passed the check and whose media are listed. */
void vl_network_arrange(vl_network *network, const vl_batch_source *source);

/* What a pass has at the head. */
typedef struct {
    vl_tensor outputs; /* the decoder's, over the temperature */
    float temperature;
    vl_features features;
    vl_mark after_tower;
} vl_network_state;

/* Runs the batch up to the head. The optional `reference`, on the device, gets each label's loss without
 * adapters. A temperature of 0 means 1. */
vl_network_state vl_network_forward(vl_network *network, vl_runner *run, float temperature, float *reference);
/* Goes on to the batch's losses and, in training, its gradients. */
void vl_network_loss(vl_network *network, vl_runner *run, const vl_network_state *state,
                     vl_head_results results);
/* Only puts the batch's tokens into the KV cache. */
void vl_network_remember(vl_network *network, vl_runner *run, const vl_cache_access *cache);

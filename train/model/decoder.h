/* The decoder of every family: embeddings with the tower's features among them, causal blocks, and a norm. */
#pragma once

#include "kernels/operations/routing.h"
#include "train/model/layers/block.h"
#include "train/model/layers/norm.h"
#include "train/model/layers/rotary.h"
#include "train/model/matrices/embedding.h"
#include "train/model/towers/tower.h"

typedef struct {
    const vl_decoder_config *config;
    vl_layer *embedding;
    vl_embedding tokens;
    vl_block *blocks;
    vl_final_norm end;
    vl_rotary rotary;
    vl_row_selection outputs;
    vl_balance balance; /* has tallies only in a pass that takes the experts' balance loss */
} vl_decoder;

/* `prefix` starts its tensors' names. `config` must outlive it, and so must the batch that it is trained on.
 */
void vl_decoder_declare(vl_decoder *decoder, vl_inventory *inventory, const vl_decoder_config *config,
                        const char *prefix, const vl_batch *batch);
void vl_decoder_reserve(vl_decoder *decoder, vl_staging *stage);
void vl_decoder_arrange(vl_decoder *decoder);

/* Gives each mixer its part of a KV cache, kept. */
void vl_decoder_take_cache(vl_runner *run, const vl_decoder *decoder, const vl_cache_plan *plan);
/* Queues a copy of all that the mixers keep for a slot. */
void vl_decoder_copy_state(const vl_kernels *k, const vl_decoder *decoder, int32_t to, int32_t from);
/* Queues what the mixers keep for a slot that has seen no token. */
void vl_decoder_clear_state(const vl_kernels *k, const vl_decoder *decoder, int32_t slot);

/* Makes the next forward and backward pass take the experts' balance loss, with the batch's span weights. The
 * second, between the two, writes each span's if it is taken. */
void vl_decoder_start_balance(vl_runner *run, vl_decoder *decoder, const vl_batch *batch);
void vl_decoder_balance_losses(const vl_runner *run, const vl_decoder *decoder, float *losses);

/* Returns the batch's output rows, kept. `cache` is optional. */
vl_tensor vl_decoder_forward(vl_runner *run, vl_decoder *decoder, const vl_batch *batch,
                             const vl_features *features, const vl_cache_access *cache);

/* Overwrites d_outputs. Writes the features' gradients in their place, if anything before the decoder trains.
 */
void vl_decoder_backward(vl_runner *run, vl_decoder *decoder, const vl_batch *batch,
                         const vl_features *gradients, vl_tensor d_outputs);

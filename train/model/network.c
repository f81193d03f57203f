#include "train/model/network.h"

#include "shared/model/family.h"
#include "train/model/tuning/choose.h"

#include <stdlib.h>

vl_status vl_network_declare(vl_network *network, const vl_model_config *config,
                             const vl_tuning_options *tuning, vl_parameters *parameters, vl_error *err)
{
    const vl_family *family = config->family;
    vl_inventory *inventory = &network->inventory;
    *network = (vl_network){.config = *config, .inventory.parameters = parameters};
    network->tower = vl_tower_declare(inventory, &network->config);
    vl_decoder_declare(&network->decoder, inventory, &network->config.decoder, family->decoder_prefix);
    if (vl_network_classifies(network))
        vl_classifier_declare(&network->head, inventory, config, tuning);
    else
        vl_language_head_declare(&network->head, inventory, family->head_name, &network->decoder, tuning);
    return vl_choose_trained(inventory, tuning, config->added_tokens > 0, err);
}

void vl_network_free(vl_network *network)
{
    vl_batch_free(&network->batch);
    vl_inventory_free(&network->inventory);
}

void vl_network_reserve(vl_network *network, vl_staging *stage, vl_batch_size size)
{
    vl_batch_reserve(&network->batch, stage, size);
    network->tower->reserve(network->tower, stage, size);
    vl_decoder_reserve(&network->decoder, stage);
}

void vl_network_arrange(vl_network *network, const vl_batch_source *source)
{
    vl_batch *batch = &network->batch;
    int32_t *feature_rows = vl_allocate_raw((size_t)batch->size.features, sizeof *feature_rows);
    vl_batch_list_media(batch, source);
    network->tower->arrange(network->tower, batch, feature_rows);
    vl_batch_fill(batch, source, feature_rows);
    vl_decoder_arrange(&network->decoder);
    free(feature_rows);
}

/* The features are in scratch that lasts the pass. The backward pass does not read them, so their gradients
 * take their place. */
static vl_features see(vl_network *network, vl_runner *run)
{
    vl_features features = {.count = network->tower->feature_sets};
    for (int set = 0; set < features.count; set++)
        features.sets[set] =
            vl_take(run, network->batch.size.features, network->config.decoder.width, VL_SCRATCH);
    vl_mark mark = vl_mark_arena(run);
    network->tower->forward(network->tower, run, &network->batch, &features);
    if (!run->training || !network->decoder.embedding->trained_below)
        run->kept = mark.kept;
    return features;
}

void vl_network_loss(vl_network *network, vl_runner *run, vl_head_results results)
{
    const vl_batch *batch = &network->batch;
    vl_features features = see(network, run);
    vl_mark after_tower = vl_mark_arena(run);
    vl_tensor x = vl_decoder_forward(run, &network->decoder, batch, &features, VL_NONE);
    vl_tensor dx =
        vl_has_backward(run, network->decoder.end) ? vl_take(run, x.rows, x.columns, VL_SCRATCH) : VL_NONE;
    if (vl_network_classifies(network))
        vl_classifier_loss(run, &network->head, batch, results, dx, x);
    else
        vl_language_head_loss(run, &network->head, batch, results, dx, x);
    if (!run->training)
        return;
    vl_decoder_backward(run, &network->decoder, batch, &features, dx);
    run->kept = after_tower.kept;
    network->tower->backward(network->tower, run, &features);
}

void vl_network_logits(vl_network *network, vl_runner *run, vl_tensor logits, vl_tensor cache)
{
    vl_features features = network->batch.size.patches > 0 ? see(network, run) : (vl_features){0};
    vl_tensor x = vl_decoder_forward(run, &network->decoder, &network->batch, &features, cache);
    vl_language_head_logits(run, &network->head, logits, x);
}

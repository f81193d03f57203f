#include "prep/samples/cost.h"

#include <math.h>

/* Both are multiplications for each token. */
static double mixer_cost(const vl_decoder_config *decoder, int layer, double tokens)
{
    if (decoder->mixers[layer] == VL_DELTA_NET) {
        vl_delta_net_config net = decoder->delta_net;
        double keys = (double)net.key_heads * net.key_size, values = (double)net.value_heads * net.value_size;
        return decoder->width * (2 * keys + 3 * values) + 3 * values * net.key_size;
    }
    double queries = (double)decoder->heads * decoder->head_size;
    double keys = (double)decoder->key_value_heads * decoder->head_size;
    return decoder->width * ((decoder->gated_attention ? 3 : 2) * queries + 2 * keys) + queries * tokens;
}

static double feed_forward_cost(const vl_decoder_config *decoder, int layer)
{
    vl_experts_config experts = decoder->experts;
    bool routed = decoder->feed_forwards[layer] == VL_EXPERTS;
    return 3.0 * decoder->width *
           (routed ? experts.chosen * experts.width + experts.shared_width : decoder->mlp_width);
}

double vl_decoder_cost(const vl_model_config *config, double tokens, double labels)
{
    const vl_decoder_config *decoder = &config->decoder;
    double each = 0;
    for (int layer = 0; layer < decoder->layers; layer++)
        each += mixer_cost(decoder, layer, tokens) + feed_forward_cost(decoder, layer);
    return 2 * each * tokens + 2.0 * decoder->width * decoder->vocabulary * labels;
}

double vl_tower_cost(const vl_model_config *config, const vl_medium *medium)
{
    const vl_tower_config *tower = &config->tower;
    vl_patch_grid grid = vl_medium_grid(config, medium);
    double width = tower->width, frame = (double)grid.rows * grid.columns, patches = frame * grid.time;
    double mlp_matrices = tower->gated_mlp ? 3 : 2;
    double weights = tower->layers * width * (4 * width + mlp_matrices * tower->mlp_width);

    double full_layers = tower->window_size ? tower->full_attention.count : tower->layers;
    double window = fmin(pow((double)tower->window_size / tower->patch_size, 2), frame);
    double keys_seen = full_layers * frame + (tower->layers - full_layers) * window;
    return patches * (2 * weights + 4 * width * keys_seen);
}

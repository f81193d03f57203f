#include "prep/samples/cost.h"

#include <math.h>

double vl_decoder_cost(const vl_model_config *config, double tokens, double labels)
{
    const vl_decoder_config *decoder = &config->decoder;
    double width = decoder->width, queries = (double)decoder->heads * decoder->head_size;
    double keys = (double)decoder->key_value_heads * decoder->head_size;
    double weights = width * (2 * queries + 2 * keys + 3.0 * decoder->mlp_width);
    double causal_attention = 2 * queries * tokens * tokens;
    return decoder->layers * (2 * weights * tokens + causal_attention) +
           2 * width * decoder->vocabulary * labels;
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

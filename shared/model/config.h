/* What a model's config.json and processor files say, in one form for every family and file layout. A plain
 * value: it owns nothing, and may be copied. What a family lacks is zero. */
#pragma once

#include "shared/base/dtype.h"
#include "shared/base/error.h"
#include "shared/data/sample.h"
#include "shared/data/tiling.h"

typedef struct vl_family vl_family; /* see family.h */

typedef enum { VL_ACT_SILU, VL_ACT_GELU, VL_ACT_GELU_TANH, VL_ACT_QUICK_GELU } vl_config_activation;

enum { VL_MAX_LAYERS = 1024, VL_MAX_LISTED_LAYERS = 64, VL_MAX_END_TOKENS = 8, VL_MAX_VOCABULARY = 1 << 22 };

typedef struct {
    int32_t count, items[VL_MAX_LISTED_LAYERS];
} vl_layer_list;

/* Llama 3.1's: waves longer than context / low are slowed by the factor, those shorter than context / high
 * are kept, and those between are blended. */
typedef struct {
    double factor; /* 0 without scaling */
    double low, high, context;
} vl_rotary_scaling;

/* The two halves of a decoder's layer. */
enum { VL_FULL_ATTENTION, VL_DELTA_NET };
enum { VL_DENSE_MLP, VL_EXPERTS };

typedef struct {
    int32_t key_heads, value_heads, key_size, value_size;
    int32_t taps; /* of the convolution */
} vl_delta_net_config;

typedef struct {
    int32_t count, chosen; /* a token chooses so many of them */
    int32_t width, shared_width;
} vl_experts_config;

typedef struct {
    int32_t layers, width, mlp_width, heads, key_value_heads, head_size;
    int32_t vocabulary; /* rows of the embedding and of the head */
    int32_t max_positions;
    bool qkv_bias, output_bias, query_key_norm, tied_head;
    /* Only text_config asks for the tie, and the files may overrule it: see train/weights/tie.h. */
    bool tied_only_inside;
    bool heeds_inner_tie; /* as transformers does in some families, even if the files repeat the table */
    double norm_epsilon, rotary_base;
    double rotary_share; /* of a head, from its start, where config.json may choose; 0 rotates all of it */
    /* How many of the frequencies turn with time, row and column. A family with plain
     * positions gives all to time. */
    int32_t rotary_sections[3];
    bool rotary_interleaved;
    vl_rotary_scaling rotary_scaling;
    float norm_offset;    /* the norms multiply by this plus their weight */
    bool gated_attention; /* each head's query comes with a gate for its output */
    vl_delta_net_config delta_net;
    vl_experts_config experts;
    uint8_t mixers[VL_MAX_LAYERS], feed_forwards[VL_MAX_LAYERS];
} vl_decoder_config;

static inline int32_t vl_rotary_width(const vl_decoder_config *decoder)
{
    return decoder->rotary_share > 0 ? (int32_t)(decoder->head_size * decoder->rotary_share)
                                     : decoder->head_size;
}

typedef struct {
    int32_t layers, width, mlp_width, heads, head_size;
    int32_t output_width;
    int32_t patch_size, temporal_patch_size, merge_size; /* the last two are at least 1 */
    vl_config_activation activation;
    bool gated_mlp;
    double norm_epsilon, rotary_base;
    int32_t window_size;          /* Qwen2.5-VL, in pixels */
    vl_layer_list full_attention; /* Qwen2.5-VL: the layers without windows */
    double tokens_per_second;     /* Qwen2.5-VL */
    int32_t position_rows;        /* of the learned table */
    vl_layer_list deepstack;      /* Qwen3-VL: the layers whose output joins the first decoder layers */
    int32_t image_size;           /* the side of every frame or tile; 0 if the tower takes any size */
    int32_t frame_tokens;         /* the tokens of each such frame */
} vl_tower_config;

/* mPLUG-Owl's. */
typedef struct {
    int32_t layers, width, mlp_width, heads, queries;
    double norm_epsilon, attention_dropout;
    bool key_value_bias_rows; /* the first release appends a learned key and value */
} vl_abstractor_config;

/* A head that scores a whole sample, in place of the output layer over the vocabulary. */
typedef struct {
    int32_t outputs; /* 0 without one */
    int32_t hidden_width;
    double dropout;
} vl_score_head_config;

/* -1 where the model has none. */
typedef struct {
    int32_t image, video, begin, padding;
    int32_t padding_row; /* the embedding's row that lookups give no gradient, as PyTorch's padding_idx */
    int32_t end_count, ends[VL_MAX_END_TOKENS]; /* what stops generation: config.json's first */
} vl_token_ids;

typedef struct {
    int64_t min_pixels, max_pixels;
    const char *source; /* a file's name or "the family's default"; a constant */
} vl_pixel_limits;

/* A key of a processor's file that vltune does not follow. It is an error only for media that it would
 * change. All three are constants, or NULL if there is no such key. */
typedef struct {
    const char *file, *key, *cause;
} vl_unmet_key;

/* What such a key would change. */
typedef enum {
    VL_IMAGE_SIZE,
    VL_VIDEO_COLOURS,
    VL_VIDEO_SIZE,
    VL_FRAME_RATE,
    VL_FEWEST_FRAMES,
    VL_MOST_FRAMES,
    VL_MEDIA_ASPECTS,
} vl_media_aspect;

typedef struct {
    vl_pixel_limits image, video; /* Qwen3-VL's video limits are for a whole clip */
    float mean[3], deviation[3];  /* of values from 0 to 1 */
    /* The name of the file that turns do_resize off, or NULL. */
    const char *images_unresized_by, *video_unresized_by;
    int32_t frame_max_tokens; /* Qwen3-VL: what cap_pixels_per_frame asks for, or 0 */
    vl_tiling_config tiling;
    vl_unmet_key unmet[VL_MEDIA_ASPECTS];
} vl_processor_config;

/* Fails with the file, the key and the cause, if there is a key. */
vl_status vl_unmet_key_refuse(const vl_unmet_key *unmet, vl_error *err);

typedef struct vl_model_config {
    const vl_family *family;
    vl_dtype dtype;
    vl_decoder_config decoder;
    vl_tower_config tower;
    vl_abstractor_config abstractor;
    vl_score_head_config score_head;
    vl_token_ids tokens;
    vl_processor_config processor;
    /* Where a head starts that is tied in the model's files and no longer here, unless an adapter holds it.
     */
    enum { VL_NOT_UNTIED, VL_STORED_EMBEDDING, VL_ADAPTED_EMBEDDING } untied_from;
    /* Set by vl_model_config_add_tokens(). */
    int32_t stored_vocabulary; /* the rows in the files */
    int32_t first_added_token, added_tokens;
} vl_model_config;

/* Reads config.json, generation_config.json and the processor files, but no weights. Refuses what
 * vltune cannot train faithfully. */
vl_status vl_model_config_read(const char *folder, vl_model_config *config, vl_error *err);

/* Makes room for `count` new tokens from the id `first` on; their rows start as the mean of those before
 * them. The tables keep their spare rows, unless `trim` ends them at the last token. */
void vl_model_config_add_tokens(vl_model_config *config, int32_t first, int32_t count, bool trim);

/* A medium's size in patches. Frames that do not fill the last temporal patch repeat the last frame. */
typedef struct {
    int32_t time, rows, columns;
} vl_patch_grid;

static inline vl_patch_grid vl_medium_grid(const vl_model_config *config, const vl_medium *medium)
{
    const vl_tower_config *tower = &config->tower;
    return (vl_patch_grid){(int32_t)vl_divide_up(medium->frames, tower->temporal_patch_size),
                           medium->height / tower->patch_size, medium->width / tower->patch_size};
}

static inline int64_t vl_medium_patches(const vl_model_config *config, const vl_medium *medium)
{
    vl_patch_grid grid = vl_medium_grid(config, medium);
    return (int64_t)grid.time * grid.rows * grid.columns;
}

/* The decoder's tokens that the medium fills. */
static inline int64_t vl_medium_tokens(const vl_model_config *config, const vl_medium *medium)
{
    if (config->tower.image_size)
        return (int64_t)medium->frames * config->tower.frame_tokens;
    return vl_medium_patches(config, medium) / ((int64_t)config->tower.merge_size * config->tower.merge_size);
}

/* Where the tower takes any size, a medium's height and width are multiples of this. */
static inline int32_t vl_medium_side_multiple(const vl_model_config *config)
{
    return config->tower.patch_size * config->tower.merge_size;
}

static inline int32_t vl_medium_smallest_side(const vl_model_config *config)
{
    return config->tower.image_size ? config->tower.image_size : vl_medium_side_multiple(config);
}

static inline bool vl_medium_side_fits(const vl_model_config *config, int32_t side)
{
    int32_t smallest = vl_medium_smallest_side(config);
    return config->tower.image_size ? side == smallest : side > 0 && side % smallest == 0;
}

static inline bool vl_layer_listed(const vl_layer_list *list, int32_t layer)
{
    for (int32_t i = 0; i < list->count; i++)
        if (list->items[i] == layer)
            return true;
    return false;
}

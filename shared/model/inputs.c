#include "shared/model/inputs.h"

#include "shared/model/family.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { UNTRAINED = -100, CHANNELS = 3 };

/* Returns the new tensor's values, for the caller to fill. */
static void *add(vl_model_inputs *set, vl_stored_tensor tensor)
{
    set->tensors[set->count] = tensor;
    set->values[set->count] =
        vl_allocate_raw((size_t)vl_stored_elements(&tensor), vl_dtype_size(tensor.dtype));
    return set->values[set->count++];
}

static void add_tokens(vl_model_inputs *set, const vl_sample *sample)
{
    int64_t *ids = add(set, (vl_stored_tensor){"input_ids", VL_I64, 1, {sample->tokens}});
    int64_t *labels = add(set, (vl_stored_tensor){"labels", VL_I64, 1, {sample->tokens}});
    for (int32_t i = 0; i < sample->tokens; i++) {
        ids[i] = sample->ids[i];
        labels[i] = sample->roles[i] == VL_TOKEN_LABEL ? sample->ids[i] : UNTRAINED;
    }
}

/* As integers, unless a template made fractional ones. */
static void add_positions(vl_model_inputs *set, const vl_sample *sample)
{
    size_t count = 3 * (size_t)sample->tokens;
    bool whole = true;
    for (size_t i = 0; i < count; i++)
        whole &= sample->positions[i] == floorf(sample->positions[i]);
    void *positions =
        add(set, (vl_stored_tensor){"position_ids", whole ? VL_I64 : VL_F32, 2, {3, sample->tokens}});
    for (size_t i = 0; i < count; i++) {
        if (whole)
            ((int64_t *)positions)[i] = (int64_t)sample->positions[i];
        else
            ((float *)positions)[i] = sample->positions[i];
    }
}

/* A part of a medium that becomes one row: channels x frames x height x width. */
typedef struct {
    int32_t frame, top, left;
    int32_t frames, height, width;
} cut;

static uint8_t *write_cut(const vl_medium *medium, cut part, uint8_t *out)
{
    size_t area = (size_t)part.height * (size_t)part.width, plane = area * (size_t)part.frames;
    for (int32_t k = 0; k < part.frames; k++) {
        int64_t frame = part.frame + k;
        uint8_t *red = out + (size_t)k * area;
        for (size_t channel = 0; frame >= medium->frames && channel < CHANNELS; channel++)
            memcpy(red + channel * plane, red + channel * plane - area, area); /* the last frame again */
        for (int32_t y = 0; frame < medium->frames && y < part.height; y++) {
            const uint8_t *pixel =
                medium->pixels +
                ((frame * medium->height + part.top + y) * medium->width + part.left) * CHANNELS;
            for (int32_t x = 0; x < part.width; x++, red++, pixel += CHANNELS) {
                red[0] = pixel[0];
                red[plane] = pixel[1];
                red[2 * plane] = pixel[2];
            }
        }
    }
    return out + CHANNELS * plane;
}

/* The patches that merge into one token follow each other. */
static uint8_t *write_patches(const vl_model_config *config, const vl_medium *medium, uint8_t *out)
{
    int32_t side = config->tower.patch_size, merge = config->tower.merge_size,
            depth = config->tower.temporal_patch_size;
    for (int32_t frame = 0; frame < medium->frames; frame += depth)
        for (int32_t top = 0; top < medium->height; top += side * merge)
            for (int32_t left = 0; left < medium->width; left += side * merge)
                for (int32_t i = 0; i < merge * merge; i++)
                    out = write_cut(
                        medium,
                        (cut){frame, top + i / merge * side, left + i % merge * side, depth, side, side},
                        out);
    return out;
}

static void add_patches(vl_model_inputs *set, const vl_sample *sample, const vl_model_config *config,
                        bool is_video)
{
    const vl_medium *end = sample->media + sample->media_count;
    int64_t count = 0, patches = 0;
    for (const vl_medium *medium = sample->media; medium < end; medium++) {
        count += medium->is_video == is_video;
        patches += medium->is_video == is_video ? vl_medium_patches(config, medium) : 0;
    }
    if (!count)
        return;

    const vl_tower_config *tower = &config->tower;
    int64_t width = CHANNELS * tower->temporal_patch_size * tower->patch_size * tower->patch_size;
    uint8_t *values = add(
        set,
        (vl_stored_tensor){is_video ? "pixel_values_videos" : "pixel_values", VL_U8, 2, {patches, width}});
    int64_t *grids =
        add(set, (vl_stored_tensor){is_video ? "video_grid_thw" : "image_grid_thw", VL_I64, 2, {count, 3}});
    float *seconds = is_video && tower->tokens_per_second > 0
                         ? add(set, (vl_stored_tensor){"second_per_grid_ts", VL_F32, 1, {count}})
                         : NULL;
    for (const vl_medium *medium = sample->media; medium < end; medium++) {
        if (medium->is_video != is_video)
            continue;
        vl_patch_grid grid = vl_medium_grid(config, medium);
        *grids++ = grid.time;
        *grids++ = grid.rows;
        *grids++ = grid.columns;
        if (seconds)
            *seconds++ = medium->seconds_per_grid;
        values = write_patches(config, medium, values);
    }
}

/* For a tower that takes one size: every picture, tile and frame of video, in their order. */
static void add_frames(vl_model_inputs *set, const vl_sample *sample, const vl_model_config *config)
{
    int32_t side = config->tower.image_size, frames = 0;
    for (int32_t i = 0; i < sample->media_count; i++)
        frames += sample->media[i].frames;
    if (!frames)
        return;
    uint8_t *values = add(set, (vl_stored_tensor){"pixel_values", VL_U8, 4, {frames, CHANNELS, side, side}});
    for (int32_t i = 0; i < sample->media_count; i++) {
        VL_ASSERT(sample->media[i].height == side && sample->media[i].width == side);
        for (int32_t frame = 0; frame < sample->media[i].frames; frame++)
            values = write_cut(&sample->media[i],
                               (cut){.frame = frame, .frames = 1, .height = side, .width = side}, values);
    }
}

vl_model_inputs vl_model_inputs_of(const vl_sample *sample, const vl_model_config *config, bool with_target)
{
    vl_model_inputs set = {0};
    add_tokens(&set, sample);
    add_positions(&set, sample);
    if (config->family->pixel_layout == VL_PIXELS_AS_FRAMES) {
        add_frames(&set, sample, config);
    } else {
        add_patches(&set, sample, config, false);
        add_patches(&set, sample, config, true);
    }
    if (with_target)
        *(float *)add(&set, (vl_stored_tensor){"target", VL_F32, 1, {1}}) = (float)sample->target;
    return set;
}

static float *normalized(const vl_stored_tensor *tensor, const uint8_t *pixels,
                         const vl_processor_config *processor)
{
    int64_t count = vl_stored_elements(tensor), plane = count / tensor->shape[0] / CHANNELS;
    float *values = vl_allocate_raw((size_t)count, sizeof *values);
    for (int64_t first = 0; first < count; first += plane) {
        int64_t channel = first / plane % CHANNELS;
        for (int64_t i = first; i < first + plane; i++)
            values[i] =
                ((float)(pixels[i] * (1.0 / 255)) - processor->mean[channel]) / processor->deviation[channel];
    }
    return values;
}

void vl_model_inputs_normalize(vl_model_inputs *inputs, const vl_processor_config *processor)
{
    for (size_t i = 0; i < inputs->count; i++) {
        if (inputs->tensors[i].dtype != VL_U8)
            continue;
        uint8_t *pixels = inputs->values[i];
        inputs->values[i] = normalized(&inputs->tensors[i], pixels, processor);
        inputs->tensors[i].dtype = VL_F32;
        free(pixels);
    }
}

void vl_model_inputs_free(vl_model_inputs *inputs)
{
    while (inputs->count)
        free(inputs->values[--inputs->count]);
}

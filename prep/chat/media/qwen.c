#include "prep/chat/media/forms.h"

#include <stdio.h>

static const char *const framing[] = {"<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>",
                                      NULL};
enum { VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD };

#define IMAGE_PLACEHOLDER "<|vision_start|><|image_pad|><|vision_end|>"
#define VIDEO_PLACEHOLDER "<|vision_start|><|video_pad|><|vision_end|>"

vl_token_grid vl_qwen_grid(const vl_writing *writing, int32_t source, const vl_medium *shape)
{
    const vl_tower_config *tower = &writing->config->tower;
    vl_token_grid grid = {.size = vl_medium_grid(writing->config, shape), .time_step = 1};
    grid.size.rows /= tower->merge_size;
    grid.size.columns /= tower->merge_size;
    if (shape->is_video && tower->tokens_per_second > 0)
        grid.time_step =
            tower->temporal_patch_size / writing->media[source].clip.fps * tower->tokens_per_second;
    return grid;
}

void vl_qwen_framed_grid(const vl_writing *writing, vl_sequence *sequence, bool is_video, vl_token_grid grid)
{
    vl_sequence_token(sequence, writing->media_framing[VISION_START]);
    vl_sequence_grid(sequence, writing->media_framing[is_video ? VIDEO_PAD : IMAGE_PAD], grid);
    vl_sequence_token(sequence, writing->media_framing[VISION_END]);
}

static void write_whole(const vl_writing *writing, vl_sequence *sequence, int32_t source)
{
    const vl_medium *shape = &writing->media[source].shape;
    vl_sequence_begin_medium(sequence, source, 0, *shape);
    vl_qwen_framed_grid(writing, sequence, shape->is_video, vl_qwen_grid(writing, source, shape));
    vl_sequence_end_medium(sequence);
}

/* A grid for each temporal patch, after its time in text. With `framed`, all of that stands between a further
 * <|vision_start|> and <|vision_end|>. */
static void write_stamped_video(const vl_writing *writing, vl_sequence *sequence, int32_t source, bool framed)
{
    const vl_fitted_medium *video = &writing->media[source];
    int32_t step = writing->config->tower.temporal_patch_size;
    vl_token_grid grid = vl_qwen_grid(writing, source, &video->shape);
    grid.size.time = 1;

    /* Without the outer frame the first stamp joins the text before it, so no break may come between. */
    if (framed) {
        vl_sequence_begin_medium(sequence, source, 0, video->shape);
        vl_sequence_token(sequence, writing->media_framing[VISION_START]);
    }
    for (int32_t first = 0; first < video->shape.frames; first += step) {
        int32_t last = VL_MIN(first + step, video->shape.frames) - 1;
        char stamp[64];
        snprintf(stamp, sizeof stamp, "<%.1f seconds>", (video->seconds[first] + video->seconds[last]) / 2);
        vl_sequence_words(sequence, stamp);
        if (first == 0 && !framed)
            vl_sequence_begin_medium(sequence, source, 0, video->shape);
        vl_qwen_framed_grid(writing, sequence, true, grid);
    }
    if (framed)
        vl_sequence_token(sequence, writing->media_framing[VISION_END]);
    vl_sequence_end_medium(sequence);
}

static void write_stamped(const vl_writing *writing, vl_sequence *sequence, int32_t source)
{
    if (writing->media[source].shape.is_video)
        write_stamped_video(writing, sequence, source, true);
    else
        write_whole(writing, sequence, source);
}

static void write_bare_stamped(const vl_writing *writing, vl_sequence *sequence, int32_t source)
{
    if (writing->media[source].shape.is_video)
        write_stamped_video(writing, sequence, source, false);
    else
        write_whole(writing, sequence, source);
}

const vl_media_form vl_qwen_media = {
    .name = "qwen",
    .image_placeholder = IMAGE_PLACEHOLDER,
    .video_placeholder = VIDEO_PLACEHOLDER,
    .write = write_whole,
    .framing = framing,
};

/* Qwen3-VL's, as transformers 5.17 writes it. */
const vl_media_form vl_qwen_stamped_media = {
    .name = "qwen-stamped",
    .image_placeholder = IMAGE_PLACEHOLDER,
    .video_placeholder = VIDEO_PLACEHOLDER,
    .write = write_stamped,
    .framing = framing,
};

const vl_media_form vl_qwen_bare_stamped_media = {
    .name = "qwen-bare-stamped",
    .image_placeholder = IMAGE_PLACEHOLDER,
    .video_placeholder = VIDEO_PLACEHOLDER,
    .write = write_bare_stamped,
    .framing = framing,
};

#include "prep/chat/qwen.h"

#include "prep/chat/jinja.h"

#include <stdio.h>
#include <string.h>

/* How the families differ. */
typedef struct {
    const char *default_system;
    bool timestamps;   /* a video is a grid for each temporal patch, after its time in text */
    bool frames_video; /* and all of that stands between a further vision_start and vision_end */
} dialect;

#define TOOLS_OPENING                                                                                        \
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\nYou are provided with " \
    "function signatures within <tools></tools> XML tags:\n<tools>"
#define TOOLS_CLOSING                                                                                     \
    "\n</tools>\n\nFor each function call, return a json object with function name and arguments within " \
    "<tool_call></tool_call> XML tags:\n<tool_call>\n{\"name\": <function-name>, \"arguments\": "         \
    "<args-json-object>}\n</tool_call>"

void vl_qwen_begin_turn(const vl_writing *writing, vl_sequence *sequence, const char *role)
{
    vl_sequence_token(sequence, writing->framing[VL_TURN_START]);
    vl_sequence_words(sequence, role);
    vl_sequence_words(sequence, "\n");
}

void vl_qwen_end_turn(const vl_writing *writing, vl_sequence *sequence)
{
    vl_sequence_token(sequence, writing->framing[VL_TURN_END]);
    vl_sequence_words(sequence, "\n");
}

/* Media */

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
    vl_sequence_token(sequence, writing->framing[VL_VISION_START]);
    vl_sequence_grid(sequence, writing->framing[is_video ? VL_VIDEO_PAD : VL_IMAGE_PAD], grid);
    vl_sequence_token(sequence, writing->framing[VL_VISION_END]);
}

void vl_qwen_medium(const vl_writing *writing, vl_sequence *sequence, int32_t source)
{
    const vl_medium *shape = &writing->media[source].shape;
    vl_sequence_begin_medium(sequence, source, 0, *shape);
    vl_qwen_framed_grid(writing, sequence, shape->is_video, vl_qwen_grid(writing, source, shape));
    vl_sequence_end_medium(sequence);
}

static void write_stamped_video(const vl_writing *writing, vl_sequence *sequence, int32_t source)
{
    const dialect *style = writing->template->details;
    const vl_fitted_medium *video = &writing->media[source];
    int32_t step = writing->config->tower.temporal_patch_size;
    vl_token_grid grid = vl_qwen_grid(writing, source, &video->shape);
    grid.size.time = 1;

    /* Without the outer frame the first stamp joins the text before it, so no break may come between. */
    if (style->frames_video) {
        vl_sequence_begin_medium(sequence, source, 0, video->shape);
        vl_sequence_token(sequence, writing->framing[VL_VISION_START]);
    }
    for (int32_t first = 0; first < video->shape.frames; first += step) {
        int32_t last = VL_MIN(first + step, video->shape.frames) - 1;
        char stamp[64];
        snprintf(stamp, sizeof stamp, "<%.1f seconds>", (video->seconds[first] + video->seconds[last]) / 2);
        vl_sequence_words(sequence, stamp);
        if (first == 0 && !style->frames_video)
            vl_sequence_begin_medium(sequence, source, 0, video->shape);
        vl_qwen_framed_grid(writing, sequence, true, grid);
    }
    if (style->frames_video)
        vl_sequence_token(sequence, writing->framing[VL_VISION_END]);
    vl_sequence_end_medium(sequence);
}

/* Turns */

static void write_parts(const vl_writing *writing, vl_sequence *sequence, const vl_turn *turn)
{
    const dialect *style = writing->template->details;
    for (size_t i = 0; i < turn->parts.count; i++) {
        const vl_part *part = &turn->parts.items[i];
        if (part->text)
            vl_sequence_text(sequence, part->text, part->size);
        else if (style->timestamps && writing->media[part->medium].shape.is_video)
            write_stamped_video(writing, sequence, part->medium);
        else
            vl_qwen_medium(writing, sequence, part->medium);
    }
}

/* `turn` is NULL if the conversation does not start with a system turn. */
static void write_opening(const vl_writing *writing, vl_sequence *sequence, const vl_turn *turn)
{
    const dialect *style = writing->template->details;
    const vl_strings *tools = &writing->conversation->tools;
    bool has_prompt = turn || style->default_system;
    if (!has_prompt && !tools->count)
        return;
    vl_qwen_begin_turn(writing, sequence, "system");
    if (turn)
        write_parts(writing, sequence, turn);
    else if (style->default_system)
        vl_sequence_words(sequence, style->default_system);
    if (tools->count) {
        vl_sequence_words(sequence, has_prompt ? "\n\n" TOOLS_OPENING : TOOLS_OPENING);
        for (size_t i = 0; i < tools->count; i++) {
            vl_sequence_words(sequence, "\n");
            vl_sequence_words(sequence, tools->items[i]);
        }
        vl_sequence_words(sequence, TOOLS_CLOSING);
    }
    vl_qwen_end_turn(writing, sequence);
}

static void write_answer(const vl_writing *writing, vl_sequence *sequence, const vl_turn *turn)
{
    vl_qwen_begin_turn(writing, sequence, "assistant");
    sequence->prompt_tokens = vl_sequence_break(sequence);
    vl_sequence_train(sequence, !turn->untrained && writing->options->task == VL_TASK_SFT);
    write_parts(writing, sequence, turn);
    for (size_t i = 0; i < turn->calls.count; i++) {
        vl_sequence_words(sequence, i || turn->parts.count ? "\n<tool_call>\n" : "<tool_call>\n");
        vl_sequence_words(sequence, turn->calls.items[i]);
        vl_sequence_words(sequence, "\n</tool_call>");
    }
    vl_qwen_end_turn(writing, sequence);
    vl_sequence_train(sequence, false);
}

/* Results of tools that follow each other share one user turn. */
static void write_tool_result(const vl_writing *writing, vl_sequence *sequence, const vl_turn *turn,
                              bool first, bool last)
{
    if (first)
        vl_qwen_begin_turn(writing, sequence, "user");
    vl_sequence_words(sequence, first ? "<tool_response>\n" : "\n<tool_response>\n");
    write_parts(writing, sequence, turn);
    vl_sequence_words(sequence, "\n</tool_response>");
    if (last)
        vl_qwen_end_turn(writing, sequence);
}

void vl_qwen_open_prompt(const vl_writing *writing, vl_sequence *sequence)
{
    int32_t tail_start = vl_sequence_break(sequence) - VL_QWEN_TURN_END_TOKENS;
    vl_qwen_begin_turn(writing, sequence, "assistant");
    sequence->prompt_tokens = vl_sequence_break(sequence);
    sequence->kept_tail = sequence->prompt_tokens - tail_start;
}

static vl_status write_chat(const vl_writing *writing, vl_sequence *sequence, vl_error *err)
{
    const vl_turn *turns = writing->conversation->turns.items;
    size_t count = writing->conversation->turns.count;
    bool classify = writing->options->task == VL_TASK_CLASSIFY;
    if (classify && count && turns[count - 1].role == VL_ASSISTANT)
        count--; /* it would give the class away */
    if (!count)
        return vl_fail(err, VL_BAD_DATA, "the record has no prompt");

    bool has_system = turns[0].role == VL_SYSTEM;
    write_opening(writing, sequence, has_system ? &turns[0] : NULL);
    for (size_t i = has_system; i < count; i++) {
        if (turns[i].role == VL_ASSISTANT) {
            write_answer(writing, sequence, &turns[i]);
        } else if (turns[i].role == VL_TOOL) {
            write_tool_result(writing, sequence, &turns[i], i == 0 || turns[i - 1].role != VL_TOOL,
                              i + 1 == count || turns[i + 1].role != VL_TOOL);
        } else {
            vl_qwen_begin_turn(writing, sequence, turns[i].role == VL_USER ? "user" : "system");
            write_parts(writing, sequence, &turns[i]);
            vl_qwen_end_turn(writing, sequence);
        }
    }
    if (classify || (writing->options->answers_optional && turns[count - 1].role != VL_ASSISTANT))
        vl_qwen_open_prompt(writing, sequence);
    return VL_OK;
}

static bool matches(const vl_template *template, const char *jinja)
{
    static const char known[] =
        "im_start im_end vision_start vision_end image_pad video_pad role content type "
        "text image image_url video video_url Picture Video system user assistant tool "
        "tool_calls tool_response " VL_QWEN_SYSTEM TOOLS_OPENING TOOLS_CLOSING;
    const dialect *style = template->details;
    return jinja && strstr(jinja, "im_start") && strstr(jinja, "vision_start") &&
           !strstr(jinja, VL_QWEN_SYSTEM) == !style->default_system && vl_jinja_uses_only(jinja, known);
}

#define EXAMPLE_TURNS "<|im_start|>user\\n{prompt}<|im_end|>\\n<|im_start|>assistant\\n{answer}<|im_end|>\\n"

const vl_template vl_qwen2_template = {
    .name = "qwen2-vl",
    .write = write_chat,
    .framing = {VL_QWEN_FRAMING},
    .details = &(const dialect){.default_system = VL_QWEN_SYSTEM},
    .matches = matches,
    .example = "<|im_start|>system\\n" VL_QWEN_SYSTEM "<|im_end|>\\n" EXAMPLE_TURNS,
};

/* As transformers 5.17 writes it. */
const vl_template vl_qwen3_template = {
    .name = "qwen3-vl",
    .write = write_chat,
    .framing = {VL_QWEN_FRAMING},
    .details = &(const dialect){.timestamps = true, .frames_video = true},
    .matches = matches,
    .example = EXAMPLE_TURNS,
};

const vl_template vl_qwen3_bare_video_template = {
    .name = "qwen3-vl-bare-video",
    .write = write_chat,
    .framing = {VL_QWEN_FRAMING},
    .details = &(const dialect){.timestamps = true},
    .matches = matches,
    .example = EXAMPLE_TURNS,
};

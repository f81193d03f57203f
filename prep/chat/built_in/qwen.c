#include "prep/chat/built_in/qwen.h"

#include "shared/text/json_text.h"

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

static void write_parts(const vl_writing *writing, vl_sequence *sequence, const vl_turn *turn)
{
    for (size_t i = 0; i < turn->parts.count; i++) {
        const vl_part *part = &turn->parts.items[i];
        if (part->text)
            vl_sequence_text(sequence, part->text, part->size);
        else
            writing->media_form->write(writing, sequence, part->medium);
    }
}

/* A string is JSON already. */
static void write_json(vl_sequence *sequence, json_t *value)
{
    vl_buffer text = {0};
    if (json_is_string(value))
        vl_buffer_append_text(&text, json_string_value(value));
    else
        vl_json_append(&text, value);
    vl_sequence_words(sequence, text.data);
    vl_buffer_free(&text);
}

static void write_call(vl_sequence *sequence, const json_t *function)
{
    vl_sequence_words(sequence, "{\"name\": \"");
    write_json(sequence, json_object_get(function, "name"));
    vl_sequence_words(sequence, "\", \"arguments\": ");
    write_json(sequence, json_object_get(function, "arguments"));
    vl_sequence_words(sequence, "}");
}

/* `turn` is NULL if the conversation does not start with a system turn. */
static void write_opening(const vl_writing *writing, vl_sequence *sequence, const vl_turn *turn)
{
    const char *default_system = writing->template->details;
    const json_t *tools = writing->conversation->tools;
    bool has_prompt = turn || default_system;
    if (!has_prompt && !tools)
        return;
    vl_qwen_begin_turn(writing, sequence, "system");
    if (turn)
        write_parts(writing, sequence, turn);
    else if (default_system)
        vl_sequence_words(sequence, default_system);
    if (tools) {
        vl_sequence_words(sequence, has_prompt ? "\n\n" VL_QWEN_TOOLS_OPENING : VL_QWEN_TOOLS_OPENING);
        for (size_t i = 0; i < json_array_size(tools); i++) {
            write_json(sequence, json_array_get(tools, i));
            vl_sequence_words(sequence, "\n");
        }
        vl_sequence_words(sequence, VL_QWEN_TOOLS_CLOSING);
    }
    vl_qwen_end_turn(writing, sequence);
}

static void write_answer(const vl_writing *writing, vl_sequence *sequence, const vl_turn *turn)
{
    vl_qwen_begin_turn(writing, sequence, "assistant");
    sequence->prompt_tokens = vl_sequence_break(sequence);
    vl_sequence_train(sequence, !turn->untrained && vl_writes_answers(writing));
    write_parts(writing, sequence, turn);
    for (size_t i = 0; i < json_array_size(turn->calls); i++) {
        vl_sequence_words(sequence, i || turn->parts.count ? "\n<tool_call>\n" : "<tool_call>\n");
        write_call(sequence, json_object_get(json_array_get(turn->calls, i), "function"));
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
    size_t count = vl_written_turns(writing);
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
    if (vl_ends_in_prompt(writing))
        vl_qwen_open_prompt(writing, sequence);
    return VL_OK;
}

/* The Instruct models' templates, and those of the presets in vltune's first release. */
static const uint64_t qwen2_hashes[] = {0xd63c0ab8ac046a45, 0x52f85bf6eab42b90, 0};
static const uint64_t qwen3_hashes[] = {0x1c679e5ba3aa43b5, 0xad448e2b968642ca, 0};

const vl_template vl_qwen2_template = {
    .name = "qwen2-vl",
    .write = write_chat,
    .framing = (const char *const[]){VL_QWEN_FRAMING, NULL},
    .media_form = &vl_qwen_media,
    .details = VL_QWEN_SYSTEM,
    .jinja_hashes = qwen2_hashes,
};

const vl_template vl_qwen3_template = {
    .name = "qwen3-vl",
    .write = write_chat,
    .framing = (const char *const[]){VL_QWEN_FRAMING, NULL},
    .media_form = &vl_qwen_stamped_media,
    .jinja_hashes = qwen3_hashes,
};

const vl_template vl_qwen3_bare_video_template = {
    .name = "qwen3-vl-bare-video",
    .write = write_chat,
    .framing = (const char *const[]){VL_QWEN_FRAMING, NULL},
    .media_form = &vl_qwen_bare_stamped_media,
};

/* Aguvis's template: a turn's pictures come first, and an answer names its recipient and says whether it
 * ends the agent's turn. An answer is trained with its heading. */
#include "prep/chat/built_in/qwen.h"
#include "prep/records/fields.h"
#include "shared/text/tokenizers/spaces.h"

static const char *const framing[] = {VL_QWEN_FRAMING, "<|recipient|>", "<|diff_marker|>", NULL};
enum { RECIPIENT = VL_QWEN_TOKENS, AGENT_TURN_END };

#define SYSTEM                                                                                         \
    "You are a GUI agent. You are given a task and a screenshot of the screen. You need to perform a " \
    "series of pyautogui actions to complete the task."

static void write_parts(const vl_writing *writing, vl_sequence *sequence, const vl_turn *turn)
{
    for (size_t i = 0; i < turn->parts.count; i++)
        if (!turn->parts.items[i].text)
            writing->media_form->write(writing, sequence, turn->parts.items[i].medium);
    for (size_t i = 0; i < turn->parts.count; i++)
        if (turn->parts.items[i].text)
            vl_sequence_text(sequence, turn->parts.items[i].text, turn->parts.items[i].size);
}

/* The model goes on from here, and chooses the recipient itself. */
static void open_answer(const vl_writing *writing, vl_sequence *sequence)
{
    vl_sequence_token(sequence, writing->framing[VL_TURN_START]);
    vl_sequence_words(sequence, "assistant");
    vl_sequence_token(sequence, writing->framing[RECIPIENT]);
    sequence->prompt_tokens = vl_sequence_break(sequence);
}

static vl_status write_answer(const vl_writing *writing, vl_sequence *sequence, const vl_turn *turn,
                              vl_error *err)
{
    json_t *recipient = vl_member(turn->message, "recipient"), *ends = vl_member(turn->message, "end_turn");
    if ((recipient && !json_is_string(recipient)) || (ends && !json_is_boolean(ends)))
        return vl_fail(err, VL_BAD_DATA, "\"recipient\" must be text, and \"end_turn\" true or false");
    vl_sequence_train(sequence, !turn->untrained);
    open_answer(writing, sequence);
    vl_sequence_words(sequence, recipient ? json_string_value(recipient) : "os");
    vl_sequence_words(sequence, "\n");
    write_parts(writing, sequence, turn);
    vl_sequence_token(sequence, writing->framing[json_is_false(ends) ? VL_TURN_END : AGENT_TURN_END]);
    vl_sequence_words(sequence, "\n");
    vl_sequence_train(sequence, false);
    return VL_OK;
}

static void train_formatting(const vl_writing *writing, vl_sequence *sequence, int32_t newline)
{
    for (size_t i = 0; i < sequence->ids.count; i++) {
        int32_t id = sequence->ids.items[i];
        if (id == newline || id == writing->framing[VL_TURN_START] || id == writing->framing[VL_TURN_END])
            sequence->roles.data[i] = VL_TOKEN_LABEL;
    }
}

/* What the project groups samples by. */
static int32_t nominal_length(const vl_conversation *conversation)
{
    enum { IMAGE_LENGTH = 1200 };
    size_t images =
        VL_MAX(json_array_size(vl_member(conversation->record, "image")), conversation->media.count);
    int64_t length = (int64_t)images * IMAGE_LENGTH;
    for (size_t i = 0; i < conversation->turns.count; i++) {
        json_t *text = vl_either_member(conversation->turns.items[i].message, "content", "value");
        length += (int64_t)vl_count_words(json_string_value(text), json_string_length(text));
    }
    return (int32_t)VL_MIN(length, INT32_MAX);
}

static vl_status write_turns(const vl_writing *writing, vl_sequence *sequence, vl_error *err)
{
    const vl_conversation *conversation = writing->conversation;
    const vl_turn *turns = conversation->turns.items;
    VL_TRY(vl_template_check_plain(writing, err));
    if (turns[0].role != VL_SYSTEM) {
        vl_qwen_begin_turn(writing, sequence, "system");
        vl_sequence_words(sequence, SYSTEM);
        vl_qwen_end_turn(writing, sequence);
    }
    for (size_t i = 0; i < conversation->turns.count; i++) {
        if (turns[i].role == VL_ASSISTANT) {
            VL_TRY(write_answer(writing, sequence, &turns[i], err));
            continue;
        }
        vl_qwen_begin_turn(writing, sequence, turns[i].role == VL_USER ? "user" : "system");
        write_parts(writing, sequence, &turns[i]);
        vl_qwen_end_turn(writing, sequence);
    }

    int32_t tokens = vl_sequence_break(sequence);
    const bool *trains_formatting = writing->template->details;
    if (*trains_formatting && vl_sequence_labels(sequence)) /* every turn ends in a lone newline */
        train_formatting(writing, sequence, sequence->ids.items[tokens - 1]);
    if (vl_answers_are_optional(writing->options) &&
        turns[conversation->turns.count - 1].role != VL_ASSISTANT) {
        open_answer(writing, sequence);
        sequence->kept_tail = sequence->prompt_tokens - tokens + VL_QWEN_TURN_END_TOKENS;
    }
    sequence->length = nominal_length(conversation);
    return VL_OK;
}

/* Also trains the tokens that frame turns, and every lone newline, wherever they stand. */
const vl_template vl_aguvis_template = {
    .name = "aguvis",
    .write = write_turns,
    .framing = framing,
    .media_form = &vl_qwen_media,
    .details = &(const bool){true},
};

const vl_template vl_aguvis_answers_template = {
    .name = "aguvis-answers-only",
    .write = write_turns,
    .framing = framing,
    .media_form = &vl_qwen_media,
    .details = &(const bool){false},
};

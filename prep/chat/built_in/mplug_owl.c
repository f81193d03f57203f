/* mPLUG-Owl's template. Each heading, and each run of text between headings and pictures, is tokenized by
 * itself, and so starts with SentencePiece's space. */
#include "prep/chat/built_in/template.h"

enum { BEGIN, END };

#define OPENING                                                                                      \
    "The following is a conversation between a curious human and AI assistant. The assistant gives " \
    "helpful, detailed, and polite answers to the user's questions."

static int32_t write_heading(vl_sequence *sequence, const char *heading)
{
    vl_sequence_break(sequence);
    vl_sequence_words(sequence, heading);
    return vl_sequence_break(sequence);
}

/* In the model's own data, what follows a picture has a heading of its own. */
static void write_parts(const vl_writing *writing, vl_sequence *sequence, const vl_turn *turn, size_t first)
{
    for (size_t i = first; i < turn->parts.count; i++) {
        const vl_part *part = &turn->parts.items[i];
        bool new_line = i && !part[-1].text && !writing->conversation->is_verbatim;
        size_t skipped = new_line && part->text && part->text[0] == '\n';
        if (new_line && (!part->text || part->size > skipped))
            write_heading(sequence, "\nHuman: ");
        if (part->text)
            vl_sequence_text(sequence, part->text + skipped, part->size - skipped);
        else
            writing->media_form->write(writing, sequence, part->medium);
    }
}

/* An answer ends at its first picture. */
static void write_answer(const vl_writing *writing, vl_sequence *sequence, const vl_turn *turn)
{
    vl_sequence_words(sequence, writing->conversation->is_verbatim ? "" : "\n");
    sequence->prompt_tokens = write_heading(sequence, "AI: ");
    vl_sequence_train(sequence, !turn->untrained && vl_writes_answers(writing));
    size_t texts = 0;
    for (; texts < turn->parts.count && turn->parts.items[texts].text; texts++)
        vl_sequence_text(sequence, turn->parts.items[texts].text, turn->parts.items[texts].size);
    if (texts || !turn->parts.count)
        vl_sequence_token(sequence, writing->framing[END]);
    vl_sequence_train(sequence, false);
    write_parts(writing, sequence, turn, texts);
}

static void write_open_prompt(vl_sequence *sequence, bool at_line_start)
{
    vl_sequence_words(sequence, at_line_start ? "" : "\n");
    int32_t tail_start = vl_sequence_break(sequence);
    sequence->prompt_tokens = write_heading(sequence, "AI: ");
    sequence->kept_tail = sequence->prompt_tokens - tail_start;
}

/* The model's own training ends an answer even where the length limit cuts it. */
static void end_cut_answer(const vl_writing *writing, vl_sequence *sequence)
{
    int64_t last = writing->options->model_max_length - 1;
    if (vl_sequence_break(sequence) > last && sequence->roles.data[last] == VL_TOKEN_LABEL)
        sequence->ids.items[last] = writing->framing[END];
}

static vl_status write_dialogue(const vl_writing *writing, vl_sequence *sequence, vl_error *err)
{
    const vl_conversation *conversation = writing->conversation;
    const vl_turn *turns = conversation->turns.items;
    size_t count = vl_written_turns(writing);
    if (!count)
        return vl_fail(err, VL_BAD_DATA, "the record has no prompt");
    VL_TRY(vl_template_check_no_tools(writing, err));

    vl_sequence_token(sequence, writing->framing[BEGIN]);
    if (turns[0].role != VL_SYSTEM)
        vl_sequence_words(sequence, OPENING);
    for (size_t i = 0; i < count; i++) {
        if (turns[i].role == VL_USER)
            write_heading(sequence, "\nHuman: ");
        if (turns[i].role == VL_SYSTEM && i)
            vl_sequence_words(sequence, "\n");
        if (turns[i].role == VL_ASSISTANT)
            write_answer(writing, sequence, &turns[i]);
        else
            write_parts(writing, sequence, &turns[i], 0);
    }
    if (vl_ends_in_prompt(writing))
        write_open_prompt(sequence, conversation->is_verbatim && count < conversation->turns.count);
    else if (conversation->is_verbatim)
        end_cut_answer(writing, sequence);
    return VL_OK;
}

const vl_template vl_mplug_owl_template = {
    .name = "mplug-owl",
    .write = write_dialogue,
    .framing = (const char *const[]){"<s>", "</s>", NULL},
    .media_form = &vl_mplug_owl_media,
};

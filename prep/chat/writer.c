/* Which template writes a conversation. opening.c prepares them. */
#include "prep/chat/writer.h"

#include "prep/chat/jinja/tokens.h"

#include <stdlib.h>
#include <string.h>

/* A checkpoint's standard template leaves to the built-in one what it has no form for. Returns whether there
 * is any. */
static bool notice_lacking_forms(const vl_chat_writer *writer, const vl_writing *writing,
                                 vl_sequence *sequence)
{
    const vl_conversation *conversation = writing->conversation;
    if (!writer->habits.writes_tools && vl_has_tools(writing))
        vl_sequence_notice(sequence, VL_NOTICE_TOOLS);
    for (size_t i = 1; i < conversation->turns.count; i++)
        if (!writer->habits.writes_later_system && conversation->turns.items[i].role == VL_SYSTEM)
            vl_sequence_notice(sequence, VL_NOTICE_LATER_SYSTEM);
    return sequence->notices != 0;
}

static vl_status write_turns(const vl_chat_writer *writer, const vl_writing *writing, vl_sequence *sequence,
                             vl_error *err)
{
    bool lacks_a_form = writer->is_standard && !writer->options->chat_template &&
                        notice_lacking_forms(writer, writing, sequence);
    if (writer->jinja && !writer->uses_built_in && !lacks_a_form)
        return vl_jinja_write(&writer->own, writing, sequence, err);
    for (size_t i = 0; i < vl_written_turns(writing); i++)
        if (json_string_length(writing->conversation->turns.items[i].reasoning))
            vl_sequence_notice(sequence, i + 1 == writing->conversation->turns.count
                                             ? VL_NOTICE_REASONING
                                             : VL_NOTICE_EARLIER_REASONING);
    return writer->template->write(writing, sequence, err);
}

static vl_status write_with_system(const vl_chat_writer *writer, vl_writing writing, vl_sequence *sequence,
                                   vl_error *err)
{
    const char *system = writer->options->system;
    vl_conversation longer = *writing.conversation;
    size_t count = longer.turns.count;
    if (!system || !*system || !count || longer.turns.items[0].role == VL_SYSTEM)
        return write_turns(writer, &writing, sequence, err);
    vl_part text = {system, strlen(system), -1};
    vl_turn *turns = vl_allocate(count + 1, sizeof *turns);
    turns[0] = (vl_turn){VL_SYSTEM, {&text, 1}};
    memcpy(turns + 1, longer.turns.items, count * sizeof *turns);
    longer.turns.items = turns;
    longer.turns.count++;
    writing.conversation = &longer;
    vl_status status = write_turns(writer, &writing, sequence, err);
    free(turns);
    return status;
}

vl_status vl_chat_write(const vl_chat_writer *writer, const vl_conversation *conversation,
                        const vl_fitted_medium *media, vl_sequence *sequence, vl_error *err)
{
    sequence->tokenizer = writer->tokenizer;
    sequence->framing = &writer->framing;
    sequence->phrases = &writer->phrases;
    if (writer->options->on_overlength != VL_OVERLENGTH_TRUNCATE)
        sequence->limit = writer->options->model_max_length;
    VL_TRY(write_with_system(writer, vl_chat_writing(writer, conversation, media), sequence, err));
    return vl_sequence_finish(sequence, err);
}

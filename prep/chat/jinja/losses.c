#include "prep/chat/jinja/tokens.h"

#include "shared/text/tokenizers/spaces.h"

#include <stdlib.h>
#include <string.h>

static const char opening[] = "<think>", closing[] = "</think>";

/* Templates trim text, so white space is never missed. */
static size_t visible_bytes(const char *text, size_t size)
{
    size_t visible = 0;
    for (const char *at = text, *end = text + size, *next; at < end; at = next) {
        for (next = at + 1; next < end && (*next & 0xc0) == 0x80;)
            next++;
        const char *first = at, *last = next;
        if (*at <= ' ' || *at > '~')
            vl_trim_spaces(&first, &last);
        visible += (size_t)(last - first);
    }
    return visible;
}

static bool has_tag(const vl_turn *turn, const char *tag)
{
    for (size_t i = 0; i < turn->parts.count; i++) {
        const vl_part *part = &turn->parts.items[i];
        if (part->text && memmem(part->text, part->size, tag, strlen(tag)))
            return true;
    }
    return false;
}

/* `shown` holds the visible bytes of each of the turn's fields. */
static vl_status check_turn(const vl_turn *turn, bool is_last, const size_t *shown, vl_sequence *sequence,
                            vl_error *err)
{
    size_t given = 0;
    for (size_t i = 0; i < turn->parts.count; i++)
        if (turn->parts.items[i].text)
            given += visible_bytes(turn->parts.items[i].text, turn->parts.items[i].size);
    size_t written = shown[VL_FROM_CONTENT];
    bool thinks = written < given && turn->role == VL_ASSISTANT && has_tag(turn, closing);
    if (thinks) /* the template writes the tags itself */
        written += strlen(closing) + (has_tag(turn, opening) ? strlen(opening) : 0);
    if (turn->calls && !shown[VL_FROM_CALLS])
        return vl_fail(err, VL_BAD_DATA, "the chat template leaves out its tool calls");
    if (given && !written && !turn->calls)
        return vl_fail(err, VL_BAD_DATA, "the chat template leaves out the text of one of its %s turns",
                       vl_role_name(turn->role));
    bool loses_reasoning =
        turn->reasoning && !shown[VL_FROM_REASONING] &&
        visible_bytes(json_string_value(turn->reasoning), json_string_length(turn->reasoning));
    if (loses_reasoning || (thinks && written < given))
        vl_sequence_notice(sequence, is_last ? VL_NOTICE_REASONING : VL_NOTICE_EARLIER_REASONING);
    if (!thinks && written < given)
        vl_sequence_notice(sequence, VL_NOTICE_PART_OF_TEXT);
    return VL_OK;
}

vl_status vl_check_losses(const vl_chat_context *context, const vl_rendering *chat, vl_sequence *sequence,
                          vl_error *err)
{
    int64_t turns = (int64_t)json_array_size(context->messages);
    size_t *shown = vl_allocate((size_t)vl_origin(turns, VL_FROM_CONTENT), sizeof *shown);
    for (size_t i = 0; i < chat->origins.count; i++) {
        const vl_text_origin *span = &chat->origins.items[i];
        if (span->origin != VL_OWN_TEXT)
            shown[span->origin] += visible_bytes(chat->text.data + span->first, span->end - span->first);
    }
    vl_status status = VL_OK;
    if (json_array_size(context->conversation->tools) && !shown[vl_origin(-1, VL_FROM_CONTENT)])
        status = vl_fail(err, VL_BAD_DATA, "the chat template leaves out its \"tools\"");
    for (int64_t i = 0; i < turns && status == VL_OK; i++)
        status = check_turn(&context->conversation->turns.items[i], i + 1 == turns,
                            &shown[vl_origin(i, VL_FROM_CONTENT)], sequence, err);
    free(shown);
    return status;
}

#include "prep/chat/jinja/tokens.h"

#include "shared/base/log.h"

#include <stdlib.h>
#include <string.h>

/* Goes through a rendered chat. */
typedef struct {
    const vl_writing *writing;
    vl_sequence *sequence;
    const vl_rendering *chat;
    size_t at, span;
    size_t next_medium[2], placeholders[2]; /* for pictures and for clips */
} cursor;

/* The first placeholder in the text, or its end. */
static const char *find_placeholder(const vl_media_form *form, const char *text, const char *end,
                                    bool *is_video)
{
    for (; text < end; text++) {
        for (int kind = 0; kind < 2; kind++) {
            const char *placeholder = vl_placeholder(form, kind);
            *is_video = kind;
            if (placeholder && *text == *placeholder && strlen(placeholder) <= (size_t)(end - text) &&
                memcmp(text, placeholder, strlen(placeholder)) == 0)
                return text;
        }
    }
    return end;
}

static void write_next_medium(cursor *in, bool is_video)
{
    const vl_conversation *conversation = in->writing->conversation;
    size_t *next = &in->next_medium[is_video];
    in->placeholders[is_video]++;
    while (*next < conversation->media.count && conversation->media.items[*next].is_video != is_video)
        ++*next;
    if (*next < conversation->media.count)
        in->writing->media_form->write(in->writing, in->sequence, (int32_t)(*next)++);
}

static void write_own_text(cursor *in, const char *text, const char *end)
{
    for (bool is_video = false;;) {
        const char *found = find_placeholder(in->writing->media_form, text, end, &is_video);
        vl_sequence_markup(in->sequence, text, (size_t)(found - text));
        if (found == end)
            return;
        write_next_medium(in, is_video);
        text = found + strlen(vl_placeholder(in->writing->media_form, is_video));
    }
}

static void write_until(cursor *in, size_t end)
{
    const char *text = in->chat->text.data;
    while (in->at < end) {
        const vl_text_origin *span = &in->chat->origins.items[in->span];
        size_t next = VL_MIN(span->end, end);
        if (span->origin == VL_OWN_TEXT)
            write_own_text(in, text + in->at, text + next);
        else
            vl_sequence_text(in->sequence, text + in->at, next - in->at);
        in->span += next == span->end;
        in->at = next;
    }
}

/* Empty thinking has a line end on each side of the prompt's end. Where two line ends are one token,
 * transformers trains on that token, and so does a server put it into a prompt without thinking. `predict`
 * needs the prompt. */
static bool splits_own_token(const cursor *in)
{
    const char *text = in->chat->text.data + in->at;
    if (in->writing->options->answers_optional || in->at == 0 || in->at == in->chat->text.size ||
        text[-1] != '\n' || text[0] != '\n' || in->chat->origins.items[in->span].origin != VL_OWN_TEXT)
        return false;
    vl_tokens ids = {0};
    vl_tokenizer_encode(in->sequence->tokenizer, text - 1, 2, VL_NONE_ADDED, &ids, &(vl_error){0});
    free(ids.items);
    return ids.count == 1;
}

static void write_answer(cursor *in, const vl_answer_span *answer)
{
    const vl_turn *turn = &in->writing->conversation->turns.items[answer->turn];
    write_until(in, answer->first);
    write_until(in, answer->first + (answer->first < answer->end && splits_own_token(in)));
    in->sequence->prompt_tokens = vl_sequence_break(in->sequence);
    vl_sequence_train(in->sequence, !turn->untrained && vl_writes_answers(in->writing));
    write_until(in, answer->end);
    vl_sequence_train(in->sequence, false);
}

/* Where the text starts that truncation must keep: at the token that ends the last turn, or without one at
 * the generation prompt. */
static size_t find_tail(const cursor *in, const char *prompt)
{
    const char *text = in->chat->text.data, *end = text + in->chat->text.size;
    const char *from = text + VL_MAX(vl_record_text_end(in->chat), in->at), *found;
    for (bool is_video = false;
         (found = find_placeholder(in->writing->media_form, from, end, &is_video)) < end;)
        from = found + strlen(vl_placeholder(in->writing->media_form, is_video));
    size_t size = (size_t)(end - from), before_prompt = size - VL_MIN(strlen(prompt), size);
    size_t before_token = vl_framing_search(in->sequence->framing, from, size).at;
    return (size_t)(from - text) + (before_token < size ? before_token : before_prompt);
}

static void write_open_prompt(cursor *in, const char *prompt)
{
    write_until(in, find_tail(in, prompt));
    int32_t tail_start = vl_sequence_break(in->sequence);
    write_until(in, in->chat->text.size);
    in->sequence->prompt_tokens = vl_sequence_break(in->sequence);
    in->sequence->kept_tail = in->sequence->prompt_tokens - tail_start;
}

static vl_status check_media(const cursor *in, vl_error *err)
{
    const vl_conversation *conversation = in->writing->conversation;
    size_t media[2] = {0};
    for (size_t i = 0; i < conversation->media.count; i++)
        media[conversation->media.items[i].is_video]++;
    for (int kind = 0; kind < 2; kind++)
        if (media[kind] != in->placeholders[kind])
            return vl_fail(err, VL_BAD_DATA, "it has %zu %s%s, but the chat template writes %s %zu time%s",
                           media[kind], kind ? "video" : "image", vl_plural((int64_t)media[kind]),
                           vl_placeholder(in->writing->media_form, kind), in->placeholders[kind],
                           vl_plural((int64_t)in->placeholders[kind]));
    return VL_OK;
}

static vl_status write_rendered(vl_chat_context *context, cursor *in, bool has_open_prompt, vl_error *err)
{
    VL_TRY(vl_check_losses(context, in->chat, in->sequence, err));
    if (context->has_placeholder_as_text)
        vl_sequence_notice(in->sequence, VL_NOTICE_MEDIA_AS_TEXT);
    vl_answer_spans answers = {0};
    vl_find_answers(context, in->chat, has_open_prompt, in->sequence->framing, &answers);
    for (size_t i = 0; i < answers.count; i++)
        write_answer(in, &answers.items[i]);
    if (has_open_prompt)
        write_open_prompt(in, context->template->generation_prompt);
    else if (answers.count && !answers.items[answers.count - 1].follows_prompt)
        vl_sequence_notice(in->sequence, VL_NOTICE_OTHER_OPENING);
    write_until(in, in->chat->text.size);
    free(answers.items);
    return check_media(in, err);
}

vl_status vl_jinja_write(const vl_chat_template *template, const vl_writing *writing, vl_sequence *sequence,
                         vl_error *err)
{
    size_t turns = vl_written_turns(writing);
    if (!turns)
        return vl_fail(err, VL_BAD_DATA, "the record has no prompt");
    bool has_open_prompt = vl_ends_in_prompt(writing);
    vl_chat_context context;
    vl_rendering chat = {0};
    vl_chat_context_open(&context, template, writing->conversation, turns);
    vl_status status =
        vl_chat_render(&context, turns, has_open_prompt, &chat, err) == VL_OK
            ? write_rendered(&context, &(cursor){writing, sequence, &chat}, has_open_prompt, err)
            : vl_error_locate(err, "the chat template");
    vl_rendering_free(&chat);
    vl_chat_context_close(&context);
    return status;
}

#include "prep/chat/jinja/tokens.h"

#include <inttypes.h>
#include <string.h>

/* A run of the template's own text in the chat. */
typedef struct {
    size_t first, end;
} gap;

/* A part of the chat that ends in the same gap as an earlier one ends alike, so a long chat is not rendered
 * again for each answer. */
typedef struct {
    vl_strings gaps, tails;
} known_tails;

typedef struct {
    vl_chat_context *context;
    const vl_rendering *chat;
    const vl_framing *framing;
    size_t span;       /* the next of the chat's origins */
    gap between;       /* from the last record text that was passed to the next */
    int64_t last_turn; /* of that text */
    vl_rendering part;
    known_tails known[2]; /* without and with the generation prompt */
} finder;

size_t vl_record_text_end(const vl_rendering *rendering)
{
    if (!rendering->origins.count)
        return 0;
    const vl_text_origin *last = &rendering->origins.items[rendering->origins.count - 1];
    return last->origin == VL_OWN_TEXT ? last->first : last->end;
}

static void pass_span(finder *find, const vl_text_origin *span)
{
    find->between.first = span->end;
    find->last_turn = vl_origin_turn(span->origin);
}

/* Moves on to the gap before the first text of this turn or a later one. */
static void pass_turns_before(finder *find, size_t turn)
{
    const vl_text_origin *spans = find->chat->origins.items;
    size_t count = find->chat->origins.count;
    for (; find->span < count && vl_origin_turn(spans[find->span].origin) < (int64_t)turn; find->span++)
        if (spans[find->span].origin != VL_OWN_TEXT)
            pass_span(find, &spans[find->span]);
    find->between.end = find->span < count ? spans[find->span].first : find->chat->text.size;
}

/* Moves on to the gap after this turn's text. An earlier turn's that stands after it is not part of it: some
 * templates move the system text to the last question. */
static void pass_turn(finder *find, size_t turn)
{
    const vl_text_origin *spans = find->chat->origins.items;
    for (; find->span < find->chat->origins.count; find->span++) {
        const vl_text_origin *span = &spans[find->span];
        if (vl_origin_turn(span->origin) == (int64_t)turn) {
            pass_span(find, span);
        } else if (span->origin != VL_OWN_TEXT) {
            find->between.end = span->first;
            return;
        }
    }
    find->between.end = find->chat->text.size;
}

/* What follows the last record text when only the first turns are rendered. NULL if the template refuses
 * those. */
static const char *tail_of_part(finder *find, size_t turns, bool add_generation_prompt)
{
    known_tails *known = &find->known[add_generation_prompt];
    vl_buffer key = {0};
    vl_buffer_append(&key, find->chat->text.data + find->between.first,
                     find->between.end - find->between.first);
    /* Turns without text lie within the gap, so it matters how many of them are rendered. */
    vl_buffer_printf(&key, " %" PRId64, (int64_t)turns - find->last_turn);
    int64_t row = vl_strings_find(&known->gaps, key.data);
    const char *tail = row < 0 || !known->tails.count ? NULL : known->tails.items[row];
    if (!tail &&
        vl_chat_render(find->context, turns, add_generation_prompt, &find->part, &(vl_error){0}) == VL_OK) {
        char *made = vl_copy_text(find->part.text.data + vl_record_text_end(&find->part));
        vl_strings_add(&known->gaps, key.data);
        vl_strings_take(&known->tails, made);
        tail = made;
    }
    vl_buffer_free(&key);
    return tail;
}

static bool stands_at(const finder *find, size_t at, const char *text)
{
    return text && strncmp(find->chat->text.data + at, text, strlen(text)) == 0;
}

/* How much of the text stands at the start of the gap, in whole words and tags. */
static size_t shared_size(const finder *find, gap place, const char *text)
{
    size_t size = 0;
    while (text[size] && place.first + size < place.end &&
           text[size] == find->chat->text.data[place.first + size])
        size++;
    while (text[size] && size && !strchr("\n >:]", text[size - 1]))
        size--;
    return size;
}

/* Where a template writes an earlier answer otherwise than it prompts for one, the answer starts after as
 * much of the generation prompt as stands before it. */
static void find_start(finder *find, size_t earliest, vl_answer_span *answer)
{
    const char *tail = tail_of_part(find, answer->turn, true),
               *prompt = find->context->template->generation_prompt;
    answer->follows_prompt = stands_at(find, find->between.first, tail);
    if (answer->follows_prompt) {
        answer->first = VL_MAX(find->between.first + strlen(tail), earliest);
        return;
    }
    size_t best = 0;
    answer->first = VL_MAX(find->between.end, earliest);
    for (size_t at = VL_MAX(find->between.first, earliest); at < find->between.end; at++) {
        size_t size = shared_size(find, (gap){at, find->between.end}, prompt);
        if (size > best) {
            best = size;
            answer->first = at + size;
        }
    }
    answer->follows_prompt = best == strlen(prompt);
}

/* Where a template ends a chat otherwise than it ends an earlier answer, the answer goes up to its first
 * framing token and the line ends after that. */
static size_t find_end(finder *find, const vl_answer_span *answer)
{
    const char *tail = tail_of_part(find, answer->turn + 1, false), *text = find->chat->text.data;
    if (stands_at(find, find->between.first, tail))
        return VL_MIN(find->between.first + strlen(tail), find->between.end);
    /* A tool's result may repeat the name from its call, which then seems to go on. */
    if (find->context->conversation->turns.items[answer->turn].calls &&
        vl_chat_render(find->context, answer->turn + 1, false, &find->part, &(vl_error){0}) == VL_OK &&
        stands_at(find, 0, find->part.text.data))
        return find->part.text.size;
    size_t from = VL_MIN(VL_MAX(find->between.first, answer->first), find->between.end);
    vl_framing_match token = vl_framing_search(find->framing, text + from, find->between.end - from);
    if (!token.size)
        return find->between.first + shared_size(find, find->between, tail ? tail : "");
    size_t end = from + token.at + token.size;
    while (end < find->between.end && text[end] == '\n')
        end++;
    return end;
}

void vl_find_answers(vl_chat_context *context, const vl_rendering *chat, bool has_open_prompt,
                     const vl_framing *framing, vl_answer_spans *answers)
{
    finder find = {context, chat, framing};
    size_t turns = json_array_size(context->messages), earliest = 0;
    for (size_t i = 0; i < turns; i++) {
        if (context->conversation->turns.items[i].role != VL_ASSISTANT)
            continue;
        vl_answer_span answer = {i};
        pass_turns_before(&find, i);
        find_start(&find, earliest, &answer);
        pass_turn(&find, i);
        size_t end = i + 1 == turns && !has_open_prompt ? chat->text.size : find_end(&find, &answer);
        earliest = answer.end = VL_MAX(end, answer.first);
        VL_PUSH(answers, answer);
    }
    vl_rendering_free(&find.part);
    for (size_t i = 0; i < VL_COUNT(find.known); i++) {
        vl_strings_free(&find.known[i].gaps);
        vl_strings_free(&find.known[i].tails);
    }
}

#include "prep/chat/jinja/habits.h"

#include "prep/chat/jinja/tokens.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static void add_text(vl_conversation *chat, const char *text)
{
    vl_conversation_add_text(chat, text, strlen(text));
}

static json_t *call(json_t *arguments)
{
    return json_pack("[{s:s, s:s, s:{s:s, s:o}}]", "id", "call00001", "type", "function", "function", "name",
                     "weather", "arguments", arguments);
}

static json_t *declaration(void)
{
    return json_pack("[{s:s, s:{s:s, s:s, s:{s:s, s:{s:{s:s, s:s}}, s:[s]}}}]", "type", "function",
                     "function", "name", "weather", "description", "Tells the weather.", "parameters", "type",
                     "object", "properties", "city", "type", "string", "description", "Where.", "required",
                     "city");
}

static void add_to_turn(vl_conversation *chat, char letter)
{
    VL_ASSERT(chat->turns.items);
    vl_turn *turn = &chat->turns.items[chat->turns.count - 1];
    if (letter == 'i' || letter == 'v')
        vl_conversation_add_medium(chat, letter == 'v');
    else if (letter == 'r')
        turn->reasoning = vl_conversation_hold(chat, json_string("Let me see."));
    else if (letter == 'c' || letter == 'q')
        turn->calls =
            call(letter == 'c' ? json_pack("{s:s}", "city", "Oslo") : json_string(VL_PROBE_ARGUMENTS));
    else
        add_text(chat, letter == 'k'   ? "<think>\nHm.\n</think>\n\nSo."
                       : letter == 'w' ? "\n A Line \n"
                                       : "More.");
}

vl_conversation vl_probe_chat(const char *letters)
{
    static const char turns[] = "suatSUA";
    static const vl_role roles[] = {VL_SYSTEM, VL_USER, VL_ASSISTANT, VL_TOOL,
                                    VL_SYSTEM, VL_USER, VL_ASSISTANT};
    static const char *const texts[] = {"Be brief.", "What is it?", "A red cat.", "Rain.", "", "", ""};
    vl_conversation chat = {0};
    for (; *letters; letters++) {
        const char *turn = strchr(turns, *letters);
        if (turn) {
            vl_conversation_add_turn(&chat, roles[turn - turns]);
            add_text(&chat, texts[turn - turns]);
        } else if (*letters == 'T') {
            chat.tools = declaration();
        } else {
            add_to_turn(&chat, *letters);
        }
    }
    return chat;
}

typedef struct {
    vl_rendering rendering;
    vl_error error; /* its status says whether it rendered */
    bool is_whole;  /* nothing is left out, and no list is printed as Python prints it */
} trial;

/* Replaces the last trial. */
static bool try_chat(const vl_chat_template *template, const char *letters, bool add_generation_prompt,
                     trial *out)
{
    vl_conversation chat = vl_probe_chat(letters);
    vl_chat_context context;
    vl_sequence noticed = {0};
    vl_chat_context_open(&context, template, &chat, chat.turns.count);
    out->error.status =
        vl_chat_render(&context, chat.turns.count, add_generation_prompt, &out->rendering, &out->error);
    out->is_whole = out->error.status == VL_OK &&
                    vl_check_losses(&context, &out->rendering, &noticed, &(vl_error){0}) == VL_OK &&
                    !strstr(out->rendering.text.data, "'type': 'text'") &&
                    !strstr(out->rendering.text.data, "\"type\": \"text\"");
    vl_chat_context_close(&context);
    vl_conversation_free(&chat);
    return out->error.status == VL_OK;
}

static bool writes_whole(const vl_chat_template *template, const char *letters, trial *last)
{
    return try_chat(template, letters, false, last) && last->is_whole;
}

/* Returns whether either shape of content works. `last` then holds a trial that rendered, if one did. */
static bool learn_content(vl_chat_template *template, vl_role role, const char *letters, trial *last)
{
    bool works[2];
    trial other = {0};
    for (int as_list = 0; as_list < 2; as_list++) {
        template->takes[role].text = !as_list;
        template->takes[role].list = as_list;
        works[as_list] =
            writes_whole(template, letters, as_list && last->error.status == VL_OK ? &other : last);
    }
    vl_rendering_free(&other.rendering);
    template->takes[role].text = works[0];
    template->takes[role].list = works[1];
    return works[0] || works[1];
}

/* A template that prints anything for a medium's part gets that part. Whether it printed the placeholder is
 * checked for each record. */
static bool places_medium(vl_chat_template *template, bool is_video, trial *last)
{
    template->places_medium[is_video] = true;
    if (!vl_placeholder(template->media_form, is_video) || !try_chat(template, "ux", false, last))
        return true;
    size_t without = last->rendering.text.size;
    return !try_chat(template, is_video ? "uvx" : "uix", false, last) || last->rendering.text.size != without;
}

static char *generation_prompt(const vl_chat_template *template, trial *last)
{
    trial prompted = {0};
    bool renders = try_chat(template, "u", false, last) && try_chat(template, "u", true, &prompted);
    const char *plain = renders ? last->rendering.text.data : "",
               *text = renders ? prompted.rendering.text.data : "";
    size_t same = 0;
    while (plain[same] && plain[same] == text[same])
        same++;
    while (plain[same] && same && !strchr("\n >:]", plain[same - 1])) /* it ends a chat with another tag */
        same--;
    char *prompt = vl_copy_text(text + same);
    vl_rendering_free(&prompted.rendering);
    return prompt;
}

vl_status vl_learn_habits(vl_chat_template *template, vl_chat_habits *habits, vl_error *err)
{
    trial last = {0};
    bool writes_questions = learn_content(template, VL_USER, "u", &last);
    /* A template may insist on a system turn or a picture. Each record then shows whether it is taken. */
    bool is_choosy = last.error.status != VL_OK && last.rendering.was_refused;
    if (last.error.status != VL_OK && !is_choosy) {
        *err = last.error;
        vl_rendering_free(&last.rendering);
        return err->status;
    }
    habits->writes_chats = writes_questions || is_choosy;
    habits->writes_date = last.rendering.asked_the_time;
    learn_content(template, VL_ASSISTANT, "ua", &last);
    learn_content(template, VL_SYSTEM, "su", &last);
    habits->writes_tools = learn_content(template, VL_TOOL, "TuActa", &last);
    habits->writes_date |= last.rendering.asked_the_time;
    habits->writes_later_system = writes_whole(template, "uasua", &last);
    template->takes_argument_text = true;
    template->takes_argument_text =
        try_chat(template, "TuAq", false, &last) && strstr(last.rendering.text.data, VL_PROBE_ARGUMENTS);
    for (int kind = 0; kind < 2; kind++)
        template->places_medium[kind] = places_medium(template, kind, &last);
    template->generation_prompt = generation_prompt(template, &last);
    vl_rendering_free(&last.rendering);
    return VL_OK;
}

/* These stand within a turn, so a record may hold them. */
static bool marks_content(const char *token)
{
    static const char *const tags[] = {"<think>",
                                       "</think>",
                                       "<tool_call>",
                                       "</tool_call>",
                                       "<tool_response>",
                                       "</tool_response>",
                                       "<|box_start|>",
                                       "<|box_end|>",
                                       "<|object_ref_start|>",
                                       "<|object_ref_end|>",
                                       NULL};
    return vl_is_one_of(token, tags);
}

/* A token that follows a word and a space is named by an instruction, as is the rest of its line. So may any
 * in a long text be, but for the heading of the next turn at its end. */
static void add_tokens_of(const char *text, size_t size, const vl_tokenizer *tokenizer, vl_framing *framing)
{
    enum { LONGEST_FRAME = 120, LONGEST_HEADING = 60 };
    const char *at = text, *end = text + size, *named_until = text;
    const char *earliest = size > LONGEST_FRAME ? end - LONGEST_HEADING : text;
    vl_tokens ids = {0};
    vl_tokenizer_encode(tokenizer, text, size, VL_ALL_ADDED, &ids, &(vl_error){0});
    for (size_t i = 0; i < ids.count; i++) {
        char *token = vl_tokenizer_added_text(tokenizer, ids.items[i]);
        const char *found = token ? memmem(at, (size_t)(end - at), token, strlen(token)) : NULL;
        if (found && token[strspn(token, " \t\n")]) {
            if (found >= text + 2 && found[-1] == ' ' && isalpha((unsigned char)found[-2]))
                named_until = found + strcspn(found, "\n");
            if (found >= named_until && found >= earliest && !marks_content(token))
                vl_framing_add(framing, tokenizer, token);
            at = found + strlen(token);
        }
        free(token);
    }
    free(ids.items);
}

bool vl_learn_framing(const vl_chat_template *template, const vl_tokenizer *tokenizer, vl_framing *framing)
{
    /* The last three are for templates that take one round only, or insist on a picture. */
    static const char *const chats[] = {"suaua", "uaua", "uActa", "TuActa", "ua", "Uixa", "sUixa"};
    bool ends_answers = true;
    trial last = {0};
    add_tokens_of(template->generation_prompt, strlen(template->generation_prompt), tokenizer, framing);
    for (size_t i = 0; i < VL_COUNT(chats); i++) {
        if (!try_chat(template, chats[i], false, &last))
            continue;
        const vl_rendering *chat = &last.rendering;
        for (size_t k = 0; k < chat->origins.count; k++) {
            const vl_text_origin *span = &chat->origins.items[k];
            if (span->origin == VL_OWN_TEXT)
                add_tokens_of(chat->text.data + span->first, span->end - span->first, tokenizer, framing);
        }
        size_t tail = vl_record_text_end(chat);
        ends_answers = vl_framing_search(framing, chat->text.data + tail, chat->text.size - tail).size > 0;
    }
    vl_rendering_free(&last.rendering);
    return ends_answers;
}

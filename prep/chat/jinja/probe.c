#include "prep/chat/jinja/probe.h"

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

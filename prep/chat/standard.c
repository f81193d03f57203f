#include "prep/chat/standard.h"

#include "prep/chat/jinja/probe.h"
#include "prep/chat/jinja/tokens.h"

#include <string.h>
#include <xxhash.h>

bool vl_is_published_standard(const vl_template *built_in, const char *text)
{
    uint64_t hash = XXH3_64bits(text, strlen(text));
    for (const uint64_t *known = built_in->jinja_hashes; known && *known; known++)
        if (*known == hash)
            return true;
    return false;
}

static void write_placeholder(const vl_writing *writing, vl_sequence *sequence, int32_t medium)
{
    const char *text =
        vl_placeholder(writing->media_form, writing->conversation->media.items[medium].is_video);
    vl_sequence_markup(sequence, text, strlen(text));
}

static bool agree_on(const vl_chat_writer *writer, const char *letters)
{
    vl_conversation chat = vl_probe_chat(letters);
    vl_media_form form = *writer->media_form;
    form.write = write_placeholder;
    vl_writing writing = vl_chat_writing(writer, &chat, NULL);
    writing.media_form = &form;
    writing.options = &(const vl_data_options){.answers_optional = true};

    vl_sequence built = {writer->tokenizer, &writer->framing}, rendered = built;
    vl_error err;
    bool agree =
        writer->template->write(&writing, &built, &err) == VL_OK &&
        vl_jinja_write(&writer->own, &writing, &rendered, &err) == VL_OK &&
        vl_sequence_break(&built) == vl_sequence_break(&rendered) &&
        memcmp(built.ids.items, rendered.ids.items, built.ids.count * sizeof *built.ids.items) == 0 &&
        memcmp(built.roles.data, rendered.roles.data, built.roles.size) == 0;
    vl_sequence_free(&built);
    vl_sequence_free(&rendered);
    vl_conversation_free(&chat);
    return agree;
}

bool vl_writes_as_built_in(const vl_chat_writer *writer)
{
    static const char *const chats[] = {"u",       "ua",     "sua",      "suauaua", "suau",    "SwUwAw",
                                        "UwAwuar", "uAkuAk", "uaruarua", "UixaUia", "Uixvxia", "sUvauvia"};
    for (size_t i = 0; i < VL_COUNT(chats); i++)
        if (!agree_on(writer, chats[i]))
            return false;
    return true;
}

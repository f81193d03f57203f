/* mPLUG-Owl's format: one "text" with "Human: " and "AI: " at the starts of lines, and its "image". */
#include "prep/records/fields.h"
#include "prep/records/formats/media.h"
#include "prep/records/reader.h"

#include <string.h>

#define HUMAN "\nHuman: "
#define AI "AI: "

static bool stands_at(const char *at, const char *end, const char *word)
{
    return (size_t)(end - at) >= strlen(word) && memcmp(at, word, strlen(word)) == 0;
}

/* Where the next turn's heading starts, or `end`. `first` is the start of the whole text. */
static const char *next_heading(const char *first, const char *at, const char *end)
{
    while (at < end && !stands_at(at, end, HUMAN) &&
           !((at == first || at[-1] == '\n') && stands_at(at, end, AI)))
        at++;
    return at;
}

static vl_status read_text(const vl_reading *reading, vl_conversation *conversation, vl_error *err)
{
    (void)reading;
    json_t *text = vl_member(conversation->record, "text");
    if (!json_is_string(text))
        return vl_fail(err, VL_BAD_DATA, "the record has no \"text\"");
    conversation->label = vl_member(conversation->record, "label");
    conversation->is_verbatim = true;

    vl_media_queue images = vl_media_queue_of(conversation->record, false);
    conversation->id = vl_member(conversation->record, "id");
    vl_add_other_keys(conversation->record, (const char *const[]){"text", images.name, "label", "id", NULL},
                      "", &conversation->unused);
    const char *first = json_string_value(text), *end = first + json_string_length(text), *at = first;
    for (vl_role role = VL_SYSTEM;;) {
        const char *heading = next_heading(first, at, end);
        vl_conversation_add_turn(conversation, role);
        VL_TRY(vl_add_marked_text(at, (size_t)(heading - at), &images, NULL, conversation, err));
        if (heading == end)
            return vl_media_queue_finish(&images, err);
        role = *heading == '\n' ? VL_USER : VL_ASSISTANT;
        at = heading + strlen(role == VL_USER ? HUMAN : AI);
    }
}

const vl_reader vl_mplug_owl_reader = {.name = "mplug-owl", .read = read_text};

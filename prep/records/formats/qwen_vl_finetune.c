/* Qwen2-VL-Finetune's format: the default one, but that a mark swallows a line end on either side, an image
 * hides a video, and paths are tried as they stand. */
#include "prep/records/fields.h"
#include "prep/records/reader.h"

#include <string.h>

static void drop_surplus(json_t *media, const json_t *messages, const char *mark)
{
    size_t marks = 0;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const char *at = json_string_value(vl_member(json_array_get(messages, i), "value"));
        for (; at && (at = strstr(at, mark)); at++)
            marks++;
    }
    while (marks && json_array_size(media) > marks)
        json_array_remove(media, marks);
}

static void trim_around_media(vl_turn *turn)
{
    vl_part *parts = turn->parts.items;
    size_t kept = 0;
    for (size_t i = 0; i < turn->parts.count; i++) {
        vl_part part = parts[i];
        if (part.text && kept && !parts[kept - 1].text && part.text[0] == '\n') {
            part.text++;
            part.size--;
        }
        if (part.text && part.size && i + 1 < turn->parts.count && !parts[i + 1].text &&
            part.text[part.size - 1] == '\n')
            part.size--;
        if (!part.text || part.size)
            parts[kept++] = part;
    }
    turn->parts.count = kept;
}

static vl_status read_record(const vl_reading *reading, vl_conversation *conversation, vl_error *err)
{
    json_t *record = conversation->record;
    if (vl_member(record, "image"))
        json_object_del(record, "video");
    drop_surplus(vl_member(record, "image"), vl_member(record, "conversations"), "<image>");
    VL_TRY(vl_chat_reader.read(reading, conversation, err));
    for (size_t i = 0; vl_member(record, "conversations") && i < conversation->turns.count; i++)
        trim_around_media(&conversation->turns.items[i]);
    return VL_OK;
}

const vl_reader vl_qwen_vl_finetune_reader = {
    .name = "qwen-vl-finetune",
    .read = read_record,
    .tries_paths_as_given = true,
};

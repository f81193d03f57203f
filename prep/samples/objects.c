#include "prep/samples/objects.h"

#include "prep/records/fields.h"
#include "shared/base/log.h"

#include <string.h>

#define NAME_MARK "<ref-object>"
#define PLACE_MARK "<bbox>"

/* Reading */

static vl_status read_units(const json_t *value, vl_region_units *units, vl_error *err)
{
    static const char *const names[] = {
        [VL_IN_STORED_PIXELS] = "real", [VL_IN_UPRIGHT_PIXELS] = "upright", [VL_IN_SHARES] = "norm1"};
    const char *name = value ? json_string_value(value) : names[0];
    for (*units = 0; name && *units < VL_COUNT(names); ++*units)
        if (strcmp(name, names[*units]) == 0)
            return VL_OK;
    return vl_fail(err, VL_BAD_DATA, "\"bbox_type\" must be real, upright or norm1");
}

/* Clips do not count. */
static vl_status find_picture(const vl_conversation *conversation, const json_t *id, int32_t *medium,
                              vl_error *err)
{
    json_int_t wanted = json_integer_value(id), pictures = 0;
    if (id && !json_is_integer(id))
        return vl_fail(err, VL_BAD_DATA, "its \"image_id\" must be a whole number");
    for (*medium = 0; (size_t)*medium < conversation->media.count; ++*medium)
        if (!conversation->media.items[*medium].is_video && pictures++ == wanted)
            return VL_OK;
    return vl_fail(err, VL_BAD_DATA,
                   "it belongs to image %" JSON_INTEGER_FORMAT
                   ", counted from 0, but the record has %" JSON_INTEGER_FORMAT,
                   wanted, pictures);
}

static vl_status read_region(const json_t *numbers, vl_marked_region *region, vl_error *err)
{
    size_t count = json_array_size(numbers);
    bool is_sound = count == 2 || count == 4;
    for (size_t i = 0; is_sound && i < count; i++) {
        is_sound = json_is_number(json_array_get(numbers, i));
        region->numbers[i] = json_number_value(json_array_get(numbers, i));
    }
    if (!is_sound)
        return vl_fail(err, VL_BAD_DATA, "it must be [x, y] or [x1, y1, x2, y2]");
    region->count = (int32_t)count;
    if (count == 4 && (region->numbers[2] < region->numbers[0] || region->numbers[3] < region->numbers[1]))
        return vl_fail(err, VL_BAD_DATA,
                       "it ends before it starts; a box is two corners, not a corner and a size");
    return VL_OK;
}

vl_status vl_objects_read(const vl_conversation *conversation, vl_objects *objects, vl_error *err)
{
    json_t *all = conversation->objects, *boxes = vl_member(all, "bbox"), *ids = vl_member(all, "image_id");
    objects->names = vl_member(all, "ref");
    if ((boxes && !json_is_array(boxes)) || (ids && !json_is_array(ids)) ||
        (objects->names && !json_is_array(objects->names)))
        return vl_fail(err, VL_BAD_DATA, "\"ref\", \"bbox\" and \"image_id\" in \"objects\" must be lists");
    for (size_t i = 0; i < json_array_size(objects->names); i++)
        if (!json_is_string(json_array_get(objects->names, i)))
            return vl_fail(err, VL_BAD_DATA, "each \"ref\" in \"objects\" must be text");
    VL_TRY(read_units(vl_member(all, "bbox_type"), &objects->units, err));
    for (size_t i = 0; i < json_array_size(boxes); i++) {
        vl_marked_region region = {0};
        if (read_region(json_array_get(boxes, i), &region, err) != VL_OK ||
            find_picture(conversation, json_array_get(ids, i), &region.medium, err) != VL_OK)
            return vl_error_locate(err, "box %zu of \"objects\"", i + 1);
        VL_PUSH(&objects->regions, region);
    }
    return VL_OK;
}

/* Filling */

typedef struct {
    const char *mark, *key;
    const vl_strings *texts;
    size_t marks;
} filling;

/* Returns a string that the conversation holds, or NULL if the text has no mark. */
static json_t *filled(const char *text, size_t size, filling kinds[2], vl_conversation *conversation)
{
    vl_buffer out = {0};
    const char *end = text + size, *rest = text;
    for (const char *at = text; (at = memchr(at, '<', (size_t)(end - at))); at++)
        for (filling *kind = kinds; kind < kinds + 2; kind++) {
            if ((size_t)(end - at) < strlen(kind->mark) || memcmp(at, kind->mark, strlen(kind->mark)) != 0)
                continue;
            vl_buffer_append(&out, rest, (size_t)(at - rest));
            vl_buffer_append_text(&out,
                                  kind->marks < kind->texts->count ? kind->texts->items[kind->marks] : "");
            kind->marks++;
            rest = at + strlen(kind->mark);
        }
    if (rest == text)
        return NULL;
    vl_buffer_append(&out, rest, (size_t)(end - rest));
    json_t *string = json_stringn_nocheck(out.data, out.size);
    vl_buffer_free(&out);
    return vl_conversation_hold(conversation, string);
}

/* In the texts of a tool call, at any depth. */
static void fill_within(json_t *value, filling kinds[2], vl_conversation *conversation)
{
    json_t *text = json_is_string(value)
                       ? filled(json_string_value(value), json_string_length(value), kinds, conversation)
                       : NULL;
    if (text)
        json_string_setn_nocheck(value, json_string_value(text), json_string_length(text));
    for (size_t i = 0; i < json_array_size(value); i++)
        fill_within(json_array_get(value, i), kinds, conversation);
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        fill_within(json_object_iter_value(at), kinds, conversation);
}

static void fill_turn(vl_turn *turn, filling kinds[2], vl_conversation *conversation)
{
    json_t *text = turn->reasoning ? filled(json_string_value(turn->reasoning),
                                            json_string_length(turn->reasoning), kinds, conversation)
                                   : NULL;
    turn->reasoning = text ? text : turn->reasoning;
    for (vl_part *part = turn->parts.items; part && part < turn->parts.items + turn->parts.count; part++)
        if (part->text && (text = filled(part->text, part->size, kinds, conversation)))
            *part = (vl_part){json_string_value(text), json_string_length(text), -1};
    fill_within(turn->calls, kinds, conversation);
}

/* Each stands for the last answer, so its marks go on from where `kinds` are. */
static void fill_references(const filling kinds[2], filling most[2], vl_conversation *conversation)
{
    json_t *references = vl_conversation_hold(conversation, json_deep_copy(conversation->references));
    for (size_t i = 0; i < json_array_size(references); i++) {
        filling own[2] = {kinds[0], kinds[1]};
        fill_within(json_array_get(references, i), own, conversation);
        for (int kind = 0; kind < 2; kind++)
            most[kind].marks = VL_MAX(most[kind].marks, own[kind].marks);
    }
    conversation->references = references;
}

vl_status vl_objects_fill(const vl_strings *names, const vl_strings *places, vl_conversation *conversation,
                          vl_error *err)
{
    filling kinds[2] = {{NAME_MARK, "ref", names}, {PLACE_MARK, "bbox", places}};
    filling before_answer[2] = {kinds[0], kinds[1]};
    for (vl_turn *turn = conversation->turns.items;
         turn < conversation->turns.items + conversation->turns.count; turn++) {
        fill_turn(turn, kinds, conversation);
        if (turn->role != VL_ASSISTANT)
            memcpy(before_answer, kinds, sizeof kinds);
    }
    if (conversation->references)
        fill_references(before_answer, kinds, conversation);
    /* Names may be left over: one is often repeated for each of its boxes, but marked once. */
    for (const filling *kind = kinds; kind < kinds + 2; kind++)
        if (kind->marks > kind->texts->count || (kind->marks < kind->texts->count && kind != kinds))
            return vl_fail(err, VL_BAD_DATA, "%zu %s mark%s but %zu \"%s\" in \"objects\"%s", kind->marks,
                           kind->mark, vl_plural((int64_t)kind->marks), kind->texts->count, kind->key,
                           kind->marks ? "" : "; --columns '{\"objects\": null}' would ignore them");
    return VL_OK;
}

static bool holds(const vl_part *part, const char *wanted)
{
    return part->text && memmem(part->text, part->size, wanted, strlen(wanted));
}

bool vl_has_object_marks(const vl_conversation *conversation)
{
    for (size_t i = 0; i < conversation->turns.count; i++)
        for (size_t k = 0; k < conversation->turns.items[i].parts.count; k++) {
            const vl_part *part = &conversation->turns.items[i].parts.items[k];
            if (holds(part, NAME_MARK) || (holds(part, PLACE_MARK) && !holds(part, "</bbox>")))
                return true;
        }
    return false;
}

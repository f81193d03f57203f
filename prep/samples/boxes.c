#include "prep/samples/boxes.h"

#include "prep/records/choice.h"
#include "prep/records/fields.h"
#include "shared/model/family.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { X, Y };

/* Syntax */

typedef struct {
    const char *name;
    const char *before_name, *after_name;
    const char *opening, *within_point, *between_points, *closing;
} box_format;

static const box_format token_format = {
    "tokens", "<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>(", ",", "),(", ")<|box_end|>"};
static const box_format list_format = {"list", "", "", "[", ", ", ", ", "]"};

static vl_status find_format(const char *name, const box_format **format, vl_error *err)
{
    static const void *const formats[] = {&token_format, &list_format};
    *format = vl_choose("box_format", name, formats, VL_COUNT(formats), err);
    return *format ? VL_OK : VL_USAGE;
}

vl_status vl_boxes_check_options(const vl_data_options *options, vl_error *err)
{
    return options->box_format ? find_format(options->box_format, &(const box_format *){NULL}, err) : VL_OK;
}

static char *spell(const box_format *format, const vl_marked_region *region)
{
    vl_buffer text = {0};
    for (int32_t i = 0; i < region->count; i++)
        vl_buffer_printf(&text, "%s%.0f",
                         !i      ? format->opening
                         : i % 2 ? format->within_point
                                 : format->between_points,
                         region->numbers[i]);
    vl_buffer_append_text(&text, format->closing);
    return text.data;
}

/* Frames */

static double side(vl_extent size, int axis)
{
    return axis == X ? size.width : size.height;
}

/* What a whole picture measures for the model. One that knows no frame is taught thousandths. */
static vl_extent frame_of(const vl_processor *processor, const vl_fitted_medium *fitted)
{
    const vl_coordinates *known = processor->config.family->coordinates;
    int32_t scale = known ? known->scale : VL_USUAL_BOX_SCALE;
    return scale ? (vl_extent){scale, scale} : fitted->size;
}

static void swap(double *one, double *other)
{
    double kept = *one;
    *one = *other;
    *other = kept;
}

static void mirror(vl_marked_region *region, int axis, double length)
{
    for (int32_t i = axis; i < region->count; i += 2)
        region->numbers[i] = length - region->numbers[i];
    if (region->count == 4)
        swap(&region->numbers[axis], &region->numbers[2 + axis]);
}

/* Lists the region for `show`, in shares of the picture's sides. */
static void note_region(vl_draft *draft, vl_marked_region region, vl_extent frame)
{
    for (int32_t i = 0; i < region.count; i++)
        region.numbers[i] /= side(frame, i % 2);
    VL_PUSH(&draft->regions, region);
}

/* Objects */

static vl_status orientation_of(const vl_sizing *sizing, vl_medium_origin *origin,
                                vl_orientation *orientation, vl_error *err)
{
    vl_source source = origin->sources.items[0];
    if (!origin->file.size)
        VL_TRY(vl_source_read(source, sizing->reading.allow_http, &origin->file, err));
    return vl_image_orientation(vl_source_loaded(source, &origin->file), &sizing->reading, orientation, err);
}

/* What the upright picture measures in the record's units. */
static vl_extent whole_of(const vl_objects *objects, const vl_fitted_medium *fitted)
{
    return objects->units == VL_IN_SHARES ? (vl_extent){1, 1} : fitted->source;
}

/* Labelling tools overshoot the edge by up to a pixel. */
static vl_status keep_inside(vl_marked_region *region, vl_extent whole, vl_extent pixels, vl_error *err)
{
    for (int32_t i = 0; i < region->count; i++) {
        double length = side(whole, i % 2), slack = length / side(pixels, i % 2), number = region->numbers[i];
        if (number < -slack || number > length + slack)
            return vl_fail(err, VL_BAD_DATA, "%c is %g, which is outside the picture of %dx%d", "xy"[i % 2],
                           number, whole.width, whole.height);
        region->numbers[i] = fmin(fmax(number, 0), length);
    }
    return VL_OK;
}

static vl_status make_upright(const vl_sizing *sizing, const vl_objects *objects, vl_draft *draft,
                              vl_marked_region *region, vl_error *err)
{
    const vl_fitted_medium *fitted = &draft->media[region->medium];
    vl_orientation turn = VL_ORIENT_KEEP;
    if (objects->units != VL_IN_UPRIGHT_PIXELS)
        VL_TRY(orientation_of(sizing, &draft->origins[region->medium], &turn, err));
    vl_extent stored = vl_orient_extent(whole_of(objects, fitted), turn);
    VL_TRY(keep_inside(region, stored, vl_orient_extent(fitted->source, turn), err));
    if (vl_orient_mirrors_across(turn))
        mirror(region, X, stored.width);
    if (vl_orient_mirrors_down(turn))
        mirror(region, Y, stored.height);
    for (int32_t i = 0; vl_orient_transposes(turn) && i < region->count; i += 2)
        swap(&region->numbers[i + X], &region->numbers[i + Y]);
    return VL_OK;
}

static void keep_in_view(const vl_marked_region *region, vl_extent whole, vl_extent pixels,
                         vl_augment_rule *rule)
{
    int32_t first[2], end[2];
    for (int axis = X; axis <= Y; axis++) {
        double length = side(pixels, axis), scale = length / side(whole, axis);
        first[axis] = (int32_t)fmin(floor(region->numbers[axis] * scale), length - 1);
        end[axis] = (int32_t)fmin(
            fmax(ceil(region->numbers[region->count - 2 + axis] * scale), first[axis] + 1), length);
    }
    vl_augment_keep(rule, (vl_box){first[Y], first[X], {end[Y] - first[Y], end[X] - first[X]}});
    rule->keeps_places = true;
}

/* Into the model's frame, as ms-swift does it: divided by the side, multiplied, and rounded half to even. */
static void move_with_picture(const vl_draft *draft, vl_extent whole, vl_extent frame,
                              vl_marked_region *region)
{
    const vl_augment_rule *rule = &draft->origins[region->medium].augmenting;
    vl_extent pixels = draft->media[region->medium].source;
    uint64_t key = vl_draft_key_of(draft, region->medium);
    if (draft->is_augmented && rule->min_scale > 0) {
        vl_box crop = vl_augment_crop(rule, pixels, key);
        for (int32_t i = 0; i < region->count; i++)
            region->numbers[i] = region->numbers[i] * (side(pixels, i % 2) / side(whole, i % 2)) -
                                 (i % 2 ? crop.top : crop.left);
        whole = crop.size;
    }
    if (draft->is_augmented && vl_augment_flips(rule, key))
        mirror(region, X, whole.width);
    for (int32_t i = 0; i < region->count; i++)
        region->numbers[i] = fabs(rint(region->numbers[i] / side(whole, i % 2) * side(frame, i % 2)));
}

static vl_status spell_places(const vl_processor *processor, const box_format *format, vl_objects *objects,
                              vl_draft *draft, vl_strings *places, vl_error *err)
{
    const vl_augment_rule *rule = &processor->sizing.augmenting;
    for (size_t i = 0; i < objects->regions.count; i++) {
        vl_marked_region *region = &objects->regions.items[i];
        const vl_fitted_medium *fitted = &draft->media[region->medium];
        if (make_upright(&processor->sizing, objects, draft, region, err) != VL_OK)
            return vl_error_locate(err, "box %zu of \"objects\"", i + 1);
        keep_in_view(region, whole_of(objects, fitted), fitted->source,
                     &draft->origins[region->medium].augmenting);
        draft->length_varies = rule->min_scale > 0 || rule->flip;
    }
    for (size_t i = 0; i < objects->regions.count; i++) {
        vl_marked_region region = objects->regions.items[i];
        vl_extent frame = frame_of(processor, &draft->media[region.medium]);
        move_with_picture(draft, whole_of(objects, &draft->media[region.medium]), frame, &region);
        note_region(draft, region, frame);
        for (int32_t k = 0; draft->length_varies && !draft->will_be_finished && k < region.count; k++)
            region.numbers[k] = side(frame, k % 2); /* the most digits that any draw gives */
        vl_strings_take(places, spell(format, &region));
    }
    return VL_OK;
}

static vl_status write_objects(const vl_processor *processor, vl_draft *draft, vl_error *err)
{
    const vl_coordinates *known = processor->config.family->coordinates;
    const char *name = processor->options->box_format;
    if (!name && !known)
        return vl_fail(err, VL_BAD_DATA,
                       "this model knows no form for the boxes of \"objects\"; --box_format list writes [x1, "
                       "y1, x2, y2] from 0 to 1000");
    const box_format *format;
    VL_TRY(find_format(name ? name : known->format, &format, err));
    vl_objects objects = {0};
    vl_strings names = {0}, places = {0};
    vl_status status = vl_objects_read(&draft->conversation, &objects, err);
    if (status == VL_OK)
        status = spell_places(processor, format, &objects, draft, &places, err);
    for (size_t i = 0; status == VL_OK && i < json_array_size(objects.names); i++)
        vl_strings_take(&names,
                        vl_format("%s%s%s", format->before_name,
                                  json_string_value(json_array_get(objects.names, i)), format->after_name));
    if (status == VL_OK)
        status = vl_objects_fill(&names, &places, &draft->conversation, err);
    vl_strings_free(&places);
    vl_strings_free(&names);
    free(objects.regions.items);
    return status;
}

/* Places that the text spells out */

/* The 2 or 4 numbers that follow an opening, among the punctuation of either format. */
static bool read_spelled(const char *at, const char *end, vl_marked_region *region)
{
    char text[128] = "", *rest = text;
    memcpy(text, at, VL_MIN((size_t)(end - at), sizeof text - 1));
    for (region->count = 0; region->count < 4; region->count++) {
        char *number = rest + strspn(rest, "\":[(), \t\n");
        region->numbers[region->count] = strtod(number, &rest);
        if (rest == number || !isfinite(region->numbers[region->count]))
            break;
    }
    return region->count == 2 || region->count == 4;
}

/* A text may speak of any of the pictures, so only what fits none is outside. */
static bool is_outside(const vl_processor *processor, const vl_draft *draft, const vl_marked_region *region)
{
    for (size_t k = 0; k < draft->conversation.media.count; k++) {
        bool fits = true;
        for (int32_t i = 0; i < region->count; i++)
            fits &= region->numbers[i] >= 0 &&
                    region->numbers[i] <= side(frame_of(processor, &draft->media[k]), i % 2);
        if (fits)
            return false;
    }
    return true;
}

static void survey_text(const vl_processor *processor, const vl_part *part, int32_t medium, vl_draft *draft,
                        uint32_t *notices)
{
    static const char *const openings[] = {"\"bbox_2d\"", "\"point_2d\"", "<|box_start|>"};
    const char *end = part->text + part->size;
    for (size_t i = 0; i < VL_COUNT(openings); i++)
        for (const char *at = part->text;
             (at = memmem(at, (size_t)(end - at), openings[i], strlen(openings[i])));) {
            vl_marked_region region = {medium};
            if (!read_spelled(at += strlen(openings[i]), end, &region))
                continue;
            note_region(draft, region, frame_of(processor, &draft->media[medium]));
            *notices |= (uint32_t)is_outside(processor, draft, &region) << VL_NOTICE_BOX_OUTSIDE;
        }
}

/* Each is drawn on the last medium before it. */
static void survey_spelled(const vl_processor *processor, vl_draft *draft, uint32_t *notices)
{
    const vl_conversation *conversation = &draft->conversation;
    int32_t medium = 0;
    for (size_t i = 0; i < conversation->turns.count; i++)
        for (size_t k = 0; k < conversation->turns.items[i].parts.count; k++) {
            const vl_part *part = &conversation->turns.items[i].parts.items[k];
            if (part->text)
                survey_text(processor, part, medium, draft, notices);
            else
                medium = part->medium;
        }
    for (size_t i = 0; draft->regions.count && i < conversation->media.count; i++) {
        vl_augment_rule *rule = &draft->origins[i].augmenting;
        *notices |= (uint32_t)(rule->min_scale > 0 || rule->flip) << VL_NOTICE_BOX_HOLDS_PICTURE;
        *rule = (vl_augment_rule){.rand_augment = rule->rand_augment, .keeps_places = true};
    }
}

vl_status vl_boxes_write(const vl_processor *processor, vl_draft *draft, uint32_t *notices, vl_error *err)
{
    if (processor->config.family->coordinates && draft->conversation.media.count)
        survey_spelled(processor, draft, notices);
    if (draft->conversation.objects)
        return write_objects(processor, draft, err);
    if (!vl_has_object_marks(&draft->conversation))
        return VL_OK;
    if (!vl_is_empty(vl_member(draft->conversation.record, "objects")))
        return vl_fail(
            err, VL_BAD_DATA,
            "\"objects\" cannot fill the <bbox> or <ref-object> marks; it must be an object with the "
            "lists \"ref\" and \"bbox\"");
    *notices |= 1u << VL_NOTICE_BOX_MARKS;
    return VL_OK;
}

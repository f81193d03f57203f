#include "train/page/example.h"

#include "shared/files/json.h"
#include "shared/text/json_text.h"
#include "train/page/thumbnail.h"

#include <stdlib.h>

enum { MOST_PICTURES = 4 };

/* The text of the prompt's last turn. */
static json_t *question_of(const json_t *annotation)
{
    const json_t *prompt = json_object_get(annotation, "prompt");
    const json_t *parts = json_object_get(json_array_get(prompt, json_array_size(prompt) - 1), "content");
    vl_buffer text = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const char *part = json_string_value(json_object_get(json_array_get(parts, i), "text"));
        if (part)
            vl_buffer_printf(&text, "%s%s", text.size ? " " : "", part);
    }
    json_t *question = vl_json_text(text.data ? text.data : "");
    vl_buffer_free(&text);
    return question;
}

/* `width` and `height` give its shape, and `frame` the coordinates of its lower right corner as the model
 * writes them. A picture in tiles ends with itself as a whole. */
static json_t *picture_of(const vl_family *family, const vl_medium *medium, json_t *sizes)
{
    int width = medium->width, height = medium->height, seen_width = width, seen_height = height;
    json_unpack(sizes, "[iiii]", &width, &height, &seen_width, &seen_height);
    const vl_coordinates *known = family->coordinates;
    json_t *frame = !known         ? json_pack("[ii]", width, height)
                    : known->scale ? json_pack("[ii]", known->scale, known->scale)
                                   : json_pack("[ii]", seen_width, seen_height);
    char *source = vl_thumbnail(medium, medium->is_video ? medium->frames / 2 : medium->frames - 1);
    json_t *picture =
        json_pack("{s:i, s:i, s:o, s:s}", "width", width, "height", height, "frame", frame, "source", source);
    free(source);
    return picture;
}

json_t *vl_example_of(const vl_family *family, const vl_sample *sample, const json_t *annotation)
{
    json_t *pictures = json_array(), *sizes = json_object_get(annotation, "sizes");
    for (int32_t i = 0; i < VL_MIN(sample->media_count, MOST_PICTURES); i++)
        json_array_append_new(pictures,
                              picture_of(family, &sample->media[i], json_array_get(sizes, (size_t)i)));
    return json_pack("{s:o, s:O*, s:o, s:o}", "place", vl_json_text(sample->place), "id",
                     json_object_get(annotation, "id"), "question", question_of(annotation), "pictures",
                     pictures);
}

void vl_example_add_answer(json_t *example, const char *title, json_t *text, double reward)
{
    if (!json_object_get(example, "answers"))
        json_object_set_new(example, "answers", json_array());
    json_array_append_new(
        json_object_get(example, "answers"),
        json_pack("{s:s, s:o, s:o}", "title", title, "text", text, "reward", vl_json_number(reward)));
}

#include "train/page/example.h"

#include "shared/files/json.h"
#include "shared/text/html.h"
#include "shared/text/json_text.h"

#include <stdio.h>
#include <stdlib.h>

#include <jpeglib.h> /* after stdio.h, which it needs */

enum { LONGEST_SIDE = 768, QUALITY = 85 };

/* Each pixel is the mean of a square of `factor` by `factor`, or of what the picture has of one. */
static void shrink_row(const vl_medium *medium, const uint8_t *pixels, int64_t factor, int64_t top,
                       uint8_t *row)
{
    int64_t bottom = VL_MIN(top + factor, medium->height);
    for (int64_t left = 0; left < medium->width; left += factor) {
        int64_t right = VL_MIN(left + factor, medium->width), area = (bottom - top) * (right - left);
        for (int channel = 0; channel < 3; channel++) {
            int64_t sum = area / 2;
            for (int64_t y = top; y < bottom; y++)
                for (int64_t x = left; x < right; x++)
                    sum += pixels[(y * medium->width + x) * 3 + channel];
            *row++ = (uint8_t)(sum / area);
        }
    }
}

/* One of the medium's frames as a data: URI of a JPEG, which the caller frees. */
static char *thumbnail(const vl_medium *medium, int32_t frame)
{
    const uint8_t *pixels = medium->pixels + vl_medium_bytes(medium) / medium->frames * frame;
    int64_t factor = vl_divide_up(VL_MAX(medium->width, medium->height), LONGEST_SIDE);
    unsigned char *bytes = NULL;
    unsigned long size = 0;
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct jpeg = {.err = jpeg_std_error(&errors)};
    jpeg_create_compress(&jpeg);
    jpeg_mem_dest(&jpeg, &bytes, &size);
    jpeg.image_width = (JDIMENSION)vl_divide_up(medium->width, factor);
    jpeg.image_height = (JDIMENSION)vl_divide_up(medium->height, factor);
    jpeg.input_components = 3;
    jpeg.in_color_space = JCS_RGB;
    jpeg_set_defaults(&jpeg);
    jpeg_set_quality(&jpeg, QUALITY, TRUE);
    jpeg_start_compress(&jpeg, TRUE);
    uint8_t row[3 * LONGEST_SIDE];
    for (int64_t top = 0; top < medium->height; top += factor) {
        shrink_row(medium, pixels, factor, top, row);
        jpeg_write_scanlines(&jpeg, (JSAMPROW[]){row}, 1);
    }
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    vl_buffer source = {0};
    vl_append_data_uri(&source, "image/jpeg", bytes, size);
    free(bytes);
    return source.data;
}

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
static json_t *picture_of(const vl_family *family, const vl_medium *medium, json_t *sizes, bool has_objects)
{
    int width = medium->width, height = medium->height, seen_width = width, seen_height = height;
    json_unpack(sizes, "[iiii]", &width, &height, &seen_width, &seen_height);
    const vl_coordinates *known = family->coordinates;
    int scale = known ? known->scale : has_objects ? VL_USUAL_BOX_SCALE : 0;
    json_t *frame = scale   ? json_pack("[ii]", scale, scale)
                    : known ? json_pack("[ii]", seen_width, seen_height)
                            : json_pack("[ii]", width, height);
    char *source = thumbnail(medium, medium->is_video ? medium->frames / 2 : medium->frames - 1);
    json_t *picture =
        json_pack("{s:i, s:i, s:o, s:s}", "width", width, "height", height, "frame", frame, "source", source);
    free(source);
    return picture;
}

json_t *vl_example_of(const vl_family *family, const vl_sample *sample, const json_t *annotation)
{
    json_t *pictures = json_array(), *sizes = json_object_get(annotation, "sizes");
    bool has_objects = json_is_true(json_object_get(annotation, "has_objects"));
    for (int32_t i = 0; i < VL_MIN(sample->media_count, MOST_PICTURES); i++)
        json_array_append_new(
            pictures, picture_of(family, &sample->media[i], json_array_get(sizes, (size_t)i), has_objects));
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

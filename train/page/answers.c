#include "train/page/answers.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/text/html.h"
#include "shared/text/json_text.h"
#include "train/scores/regions.h"
#include "train/scores/score.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

const char VL_ANSWERS_STYLE[] =
    "article { display: flex; flex-wrap: wrap; gap: 1rem; border-top: 1px solid #e3e6ea; padding: 1rem 0 }\n"
    ".pictures { flex: 0 1 22rem; display: flex; flex-wrap: wrap; gap: .5rem; align-items: start; "
    "align-content: start }\n"
    ".picture { position: relative; flex: 1 1 10rem }\n"
    ".picture > * { position: absolute; inset: 0; width: 100%; height: 100% }\n"
    ".picture svg * { fill: none; stroke: currentColor; stroke-width: 3; stroke-linecap: round;"
    " vector-effect: non-scaling-stroke } .picture svg { filter: drop-shadow(0 0 1px #fff) }\n"
    ".picture svg .point { stroke-width: 12 } .picture svg rect.answer { stroke-dasharray: 7 6 }\n"
    ".reference { color: #0b62d6 } .answer { color: #c2410c } .facts { color: #59636e }\n"
    ".texts { flex: 1 1 24rem; display: grid; grid-template-columns: 1fr 1fr; gap: .5rem 1rem; "
    "align-content: start;"
    " overflow-wrap: anywhere }\n"
    ".texts > p { grid-column: 1 / -1 } article p, article h3 { margin: 0; font-size: inherit }\n"
    ".text { white-space: pre-wrap; max-height: 18rem; overflow: auto }\n"
    ".texts div .text { background: #f5f6f8; padding: .3rem .5rem; margin-top: .3rem; min-height: 1.5em }\n";

static double number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static void append_value(vl_buffer *page, json_t *value)
{
    vl_buffer text = {0};
    if (json_is_string(value))
        vl_buffer_append(&text, json_string_value(value), json_string_length(value));
    else if (value)
        vl_json_append(&text, value);
    vl_html_append_text(page, text.data ? text.data : "", text.size);
    vl_buffer_free(&text);
}

static void append_text(vl_buffer *page, json_t *text)
{
    vl_buffer_append_text(page, "<p class='text' dir='auto'>");
    append_value(page, text);
    vl_buffer_append_text(page, "</p>\n");
}

static void append_scores(vl_buffer *page, json_t *scores)
{
    const char *name, *separator = "";
    json_t *value;
    json_object_foreach (scores, name, value) {
        vl_buffer_append_text(page, separator);
        vl_html_append_text(page, name, strlen(name));
        if (json_is_number(value))
            vl_buffer_printf(page, " <b>%.4g</b>", json_number_value(value));
        else
            vl_buffer_append_text(page, " none");
        separator = ", ";
    }
}

/* Boxes */

/* Other texts hold numbers too, so a score or a reference must say that these are places. */
static bool has_regions(json_t *example)
{
    static const char *const signs[] = {"<|box_start|>", "bbox_2d", "point_2d", "<loc_"};
    const char *reference = json_string_value(json_array_get(json_object_get(example, "references"), 0));
    bool found = false;
    for (size_t i = 0; reference && i < VL_COUNT(signs); i++)
        found |= strstr(reference, signs[i]) != NULL;
    for (size_t i = 0; i < VL_SCORES; i++)
        found |= vl_scores[i]->reads_boxes &&
                 json_is_number(json_object_get(json_object_get(example, "scores"), vl_scores[i]->name));
    return found;
}

/* In shares of the picture's sides. Some data gives those outright, and <loc_N> counts to 500. */
static void append_regions(vl_buffer *page, const json_t *text, const json_t *frame, const char *whose)
{
    if (!json_is_string(text))
        return;
    vl_regions regions = vl_regions_in(vl_scored_text(text));
    bool are_locations = strstr(json_string_value(text), "<loc_");
    for (size_t i = 0; i < regions.count; i++) {
        vl_region r = regions.items[i];
        double sides[2];
        for (size_t axis = 0; axis < 2; axis++)
            sides[axis] = are_locations ? 500
                          : fmax(r.right, r.bottom) <= 1
                              ? 1
                              : fmax(json_number_value(json_array_get(frame, axis)), 1);
        double x = r.left / sides[0], y = r.top / sides[1];
        if (r.is_point)
            vl_buffer_printf(page, "<path class='%s point' d='M%.4g %.4gh.0001'/>", whose, x, y);
        else if (r.right > r.left && r.bottom > r.top)
            vl_buffer_printf(page, "<rect class='%s' x='%.4g' y='%.4g' width='%.4g' height='%.4g'/>", whose,
                             x, y, r.right / sides[0] - x, r.bottom / sides[1] - y);
    }
    free(regions.items);
}

static void append_picture(vl_buffer *page, json_t *example, json_t *picture, bool with_regions)
{
    enum { TALLEST_REM = 26 };
    double aspect = fmax(number(picture, "width"), 1) / fmax(number(picture, "height"), 1);
    vl_buffer_printf(
        page,
        "<div class='picture' style='aspect-ratio: %.4f; max-width: %.2frem'><img alt='The picture' src='",
        aspect, TALLEST_REM * aspect);
    append_value(page, json_object_get(picture, "source"));
    vl_buffer_append_text(page, "'>");
    if (with_regions) {
        const json_t *frame = json_object_get(picture, "frame"),
                     *references = json_object_get(example, "references");
        vl_buffer_append_text(page, "<svg viewBox='0 0 1 1' preserveAspectRatio='none'>");
        for (size_t i = 0; i < json_array_size(references); i++)
            append_regions(page, json_array_get(references, i), frame, "reference");
        append_regions(page, json_object_get(example, "answer"), frame, "answer");
        vl_buffer_append_text(page, "</svg>");
    }
    vl_buffer_append_text(page, "</div>\n");
}

/* The page */

static void begin_example(vl_buffer *page, json_t *example)
{
    json_t *pictures = json_object_get(example, "pictures");
    vl_buffer_append_text(page, "<article><div class='pictures'>\n");
    for (size_t i = 0; i < json_array_size(pictures); i++)
        append_picture(page, example, json_array_get(pictures, i), i == 0 && has_regions(example));
    vl_buffer_append_text(page, "</div><div class='texts'>\n<p class='facts'>");
    append_value(page, json_object_get(example, "place"));
    vl_buffer_append_text(page, json_object_get(example, "id") ? ", id " : "");
    append_value(page, json_object_get(example, "id"));
    vl_buffer_append_text(page, json_object_get(example, "scores") ? " &middot; " : "");
    append_scores(page, json_object_get(example, "scores"));
    vl_buffer_append_text(page, "</p>\n");
    append_text(page, json_object_get(example, "question"));
}

static void append_example(vl_buffer *page, json_t *example)
{
    json_t *references = json_object_get(example, "references");
    begin_example(page, example);
    vl_buffer_printf(page, "<div><h3 class='reference'>Reference%s</h3>\n",
                     vl_plural((int64_t)json_array_size(references)));
    for (size_t i = 0; i < json_array_size(references); i++)
        append_text(page, json_array_get(references, i));
    vl_buffer_printf(page, "</div><div><h3 class='answer'>Answer%s</h3>\n",
                     json_is_true(json_object_get(example, "cut")) ? ", cut short" : "");
    append_text(page, json_object_get(example, "answer"));
    vl_buffer_append_text(page, "</div></div></article>\n");
}

void vl_answers_append(vl_buffer *page, json_t *review)
{
    json_t *examples = json_object_get(review, "examples");
    vl_buffer_append_text(page, "<h2>Answers");
    if (json_object_get(review, "step"))
        vl_buffer_printf(page, " at step %.0f", number(review, "step"));
    vl_buffer_append_text(page, "</h2>\n<p>");
    append_scores(page, json_object_get(review, "scores"));
    vl_buffer_printf(page,
                     "</p>\n<p>Answers: %.0f. Different ones: %.0f. Cut short: %.0f. The worst by the first "
                     "score come first.</p>\n",
                     number(review, "answers"), number(review, "distinct"), number(review, "cut"));
    for (size_t i = 0; i < json_array_size(examples); i++)
        append_example(page, json_array_get(examples, i));
}

void vl_trained_answers_append(vl_buffer *page, json_t *review)
{
    json_t *examples = json_object_get(review, "examples");
    vl_buffer_printf(page, "<h2>Answers that step %.0f learned from</h2>\n", number(review, "step"));
    for (size_t i = 0; i < json_array_size(examples); i++) {
        json_t *answers = json_object_get(json_array_get(examples, i), "answers");
        begin_example(page, json_array_get(examples, i));
        for (size_t k = 0; k < json_array_size(answers); k++) {
            const json_t *answer = json_array_get(answers, k);
            vl_buffer_printf(page, "<div><h3 class='%s'>", k ? "answer" : "reference");
            append_value(page, json_object_get(answer, "title"));
            if (json_is_number(json_object_get(answer, "reward")))
                vl_buffer_printf(page, ", reward %.4g", number(answer, "reward"));
            vl_buffer_append_text(page, "</h3>\n");
            append_text(page, json_object_get(answer, "text"));
            vl_buffer_append_text(page, "</div>");
        }
        vl_buffer_append_text(page, "</div></article>\n");
    }
}

vl_status vl_answers_write_page(const char *path, const char *model, json_t *review, vl_error *err)
{
    char *title = vl_format("Evaluation of %s", model);
    vl_buffer page = {0};
    vl_html_begin(&page, title, VL_ANSWERS_STYLE);
    vl_answers_append(&page, review);
    vl_html_end(&page);
    vl_status status = vl_file_write(path, page.data, page.size, err);
    vl_buffer_free(&page);
    free(title);
    return status;
}

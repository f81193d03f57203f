/* `show`: one sample with its trained tokens marked, as text or as a page with its pictures. */
#include "prep/commands/commands.h"
#include "prep/commands/sweep.h"
#include "prep/dataset/dataset.h"
#include "prep/image/formats/format.h"
#include "prep/image/source.h"
#include "prep/samples/draft.h"
#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/model/family.h"
#include "shared/text/html.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    const vl_processor *processor;
    const vl_summary *summary;
    const vl_draft *draft;
    const vl_sample *sample;
} sample_view;

/* What both forms say */

static char *headline(const sample_view *view)
{
    const vl_sample *sample = view->sample;
    vl_buffer line = {0};
    vl_buffer_printf(&line, "Record %" PRId64 " at %s: %d tokens", sample->record, sample->place,
                     sample->tokens);
    if (vl_tasks[view->summary->task].rolls_out)
        vl_buffer_append_text(&line, ", which the model will answer");
    else if (vl_tasks[view->summary->task].learns_answers)
        vl_buffer_printf(&line, ", %d trained", vl_sample_count_role(sample, VL_TOKEN_LABEL));
    else if (view->summary->classes.count && !isnan(sample->target))
        vl_buffer_printf(&line, ", class %.0f (%s)", sample->target,
                         view->summary->classes.items[(size_t)sample->target]);
    else if (!isnan(sample->target))
        vl_buffer_printf(&line, ", target %g", sample->target);
    if (view->draft->was_truncated)
        vl_buffer_printf(&line, "; truncated, which loses %d labels", view->draft->sequence.lost_labels);
    return line.data;
}

static char *caption(const sample_view *view, int32_t number)
{
    const vl_placed_medium *placed = &view->draft->sequence.media.items[number];
    const vl_fitted_medium *fitted = &view->draft->media[placed->source];
    const vl_medium *shape = &placed->shape;
    vl_buffer line = {0};
    vl_source source = view->draft->origins[placed->source].sources.items[0];
    vl_buffer_printf(&line, "%s %s", shape->is_video ? "Video" : "Image",
                     vl_source_name(source.location).text);
    if (source.page)
        vl_buffer_printf(&line, "#page=%d", source.page);
    vl_buffer_printf(&line, ": %dx%d, seen at %dx%d", fitted->source.width, fitted->source.height,
                     fitted->size.width, fitted->size.height);
    if (!shape->is_video && shape->frames > 1)
        vl_buffer_printf(&line, " as %d tiles and then whole, each at %dx%d", shape->frames - 1, shape->width,
                         shape->height);
    if (shape->is_video)
        vl_buffer_printf(&line, ", %d frames from %.2f s to %.2f s", shape->frames,
                         fitted->seconds[placed->first_frame],
                         fitted->seconds[placed->first_frame + shape->frames - 1]);
    vl_buffer_printf(&line, ", %" PRId64 " tokens", vl_medium_tokens(&view->processor->config, shape));
    return line.data;
}

static void append_coordinates_note(vl_buffer *page, const vl_family *family)
{
    vl_buffer note = {0};
    vl_buffer_append_text(&note,
                          "Numbers in a record's text are never rescaled, and those in its objects are.");
    if (family->coordinates)
        vl_buffer_printf(&note, " This model reads coordinates %s.", family->coordinates->description);
    vl_html_append_element(page, "p", note.data);
    vl_buffer_free(&note);
}

typedef void text_appender(vl_buffer *out, const char *text, size_t size);

/* `marks` holds the text before and after a run of each role. */
static void append_span(const sample_view *view, int32_t start, int32_t count, text_appender *append,
                        const char *const marks[][2], vl_buffer *out)
{
    const vl_sample *sample = view->sample;
    for (int32_t first = start, end = start; first < start + count; first = end) {
        vl_token_role role = sample->roles[first];
        while (end < start + count && sample->roles[end] == role)
            end++;
        vl_buffer text = {0};
        size_t spelled = role == VL_TOKEN_MEDIA ? 1 : (size_t)(end - first);
        vl_tokenizer_decode_text(view->processor->tokenizer, sample->ids + first, spelled, true, &text);
        if (role == VL_TOKEN_MEDIA)
            vl_buffer_printf(&text, "×%d", end - first);
        vl_buffer_append_text(out, marks[role][0]);
        append(out, text.data, text.size);
        vl_buffer_append_text(out, marks[role][1]);
        vl_buffer_free(&text);
    }
}

static void append_tokens(const sample_view *view, text_appender *append, const char *const marks[][2],
                          vl_buffer *out)
{
    const vl_sample *sample = view->sample;
    int32_t first = sample->answer_count ? sample->prompt_tokens : sample->tokens;
    append_span(view, 0, first, append, marks, out);
    for (int32_t i = 0; i < sample->answer_count; first += sample->answer_tokens[i++]) {
        vl_buffer_printf(out, "\n── %s ──\n", i ? "Rejected" : "Chosen");
        append_span(view, first, sample->answer_tokens[i], append, marks, out);
    }
}

/* Text */

static void append_line(vl_buffer *out, char *line)
{
    vl_append_printable(out, line, strlen(line));
    vl_buffer_append_text(out, "\n");
    free(line);
}

/* Trained tokens stand between ⟦ and ⟧, and with `colour` are green too. */
static void view_text(const sample_view *view, bool colour, vl_buffer *out)
{
    static const char *const plain[][2] = {{"", ""}, {"⟦", "⟧"}, {"", ""}};
    static const char *const coloured[][2] = {{"", ""}, {"\033[32m⟦", "⟧\033[0m"}, {"\033[2m", "\033[0m"}};
    append_line(out, headline(view));
    for (int32_t i = 0; i < view->sample->media_count; i++)
        append_line(out, caption(view, i));
    vl_buffer_append_text(out, "Trained tokens stand between ⟦ and ⟧.\n\n");
    append_tokens(view, vl_append_printable, colour ? coloured : plain, out);
    vl_buffer_append_text(out, "\n");
}

/* The page */

static vl_status append_frame(const vl_medium *medium, int32_t frame, vl_buffer *page, vl_error *err)
{
    vl_image image = {{medium->height, medium->width}};
    image.pixels = medium->pixels + (size_t)frame * vl_extent_bytes(image.size);
    vl_buffer png = {0};
    VL_TRY(vl_image_encode_png(&image, &png, err));
    vl_buffer_printf(page, "<img width=\"%d\" height=\"%d\" alt=\"Frame %d\" src=\"", medium->width,
                     medium->height, frame + 1);
    vl_append_data_uri(page, "image/png", png.data, png.size);
    vl_buffer_append_text(page, "\">\n");
    vl_buffer_free(&png);
    return VL_OK;
}

/* Over the whole picture, which is the last of its tiles. */
static void append_regions(const sample_view *view, int32_t number, vl_buffer *page)
{
    const vl_medium *medium = &view->sample->media[number];
    vl_buffer_printf(page, "<svg width=\"%d\" height=\"%d\">", medium->width, medium->height);
    for (size_t i = 0; i < view->draft->regions.count; i++) {
        const vl_marked_region *region = &view->draft->regions.items[i];
        if (region->medium != view->draft->sequence.media.items[number].source)
            continue;
        double x = region->numbers[0] * medium->width, y = region->numbers[1] * medium->height;
        if (region->count == 2)
            vl_buffer_printf(page, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"4\"/>", x, y);
        else
            vl_buffer_printf(page, "<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\"/>", x, y,
                             region->numbers[2] * medium->width - x, region->numbers[3] * medium->height - y);
    }
    vl_buffer_append_text(page, "</svg>");
}

static vl_status append_medium(const sample_view *view, int32_t number, vl_buffer *page, vl_error *err)
{
    const vl_medium *medium = &view->sample->media[number];
    for (int32_t frame = 0; frame < medium->frames; frame++) {
        bool has_regions = view->draft->regions.count && !medium->is_video && frame == medium->frames - 1;
        vl_buffer_append_text(page, has_regions ? "<span class=\"marked\">" : "");
        VL_TRY(append_frame(medium, frame, page, err));
        if (has_regions) {
            append_regions(view, number, page);
            vl_buffer_append_text(page, "</span>\n");
        }
    }
    return VL_OK;
}

static void append_element(vl_buffer *page, const char *tag, char *text)
{
    vl_html_append_element(page, tag, text);
    free(text);
}

static vl_status view_page(const sample_view *view, vl_buffer *page, vl_error *err)
{
    static const char style[] =
        "pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f6f8fa; padding: 1rem }\n"
        "mark { background: #b7f0c1 }\n"
        "i { color: #59636e }\n"
        "figure { margin: 1rem 0; overflow-x: auto }\n"
        ".marked { position: relative; display: inline-block }\n"
        "svg { position: absolute; top: 0; left: 0; overflow: visible; fill: none; stroke: #ff2d9b; "
        "stroke-width: 2 }\n"
        "figcaption { overflow-wrap: anywhere }\n";
    static const char *const marks[][2] = {{"", ""}, {"<mark>", "</mark>"}, {"<i>", "</i>"}};
    vl_html_begin(page, "What the model sees", style);
    append_element(page, "p", headline(view));
    vl_buffer_append_text(page, "<p>Trained tokens are green.</p>\n<pre>");
    append_tokens(view, vl_html_append_text, marks, page);
    vl_buffer_append_text(page, "</pre>\n");
    if (view->sample->media_count)
        append_coordinates_note(page, view->processor->config.family);
    for (int32_t i = 0; i < view->sample->media_count; i++) {
        vl_buffer_append_text(page, "<figure>\n");
        append_element(page, "figcaption", caption(view, i));
        VL_TRY(append_medium(view, i, page, err));
        vl_buffer_append_text(page, "</figure>\n");
    }
    vl_html_end(page);
    return VL_OK;
}

static vl_status present(const sample_view *view, const char *page_path, vl_error *err)
{
    if (view->sample->fault)
        return vl_fail(err, VL_BAD_DATA, "%s: %s", view->sample->place, view->sample->fault);
    vl_buffer text = {0}, page = {0};
    view_text(view, isatty(STDOUT_FILENO) && !getenv("NO_COLOR"), &text);
    fwrite(text.data, 1, text.size, stdout);
    vl_status status = page_path ? view_page(view, &page, err) : VL_OK;
    if (page_path && status == VL_OK)
        status = vl_file_write(page_path, page.data, page.size, err);
    vl_buffer_free(&page);
    vl_buffer_free(&text);
    return status;
}

vl_status vl_show_command(vl_settings *settings, vl_error *err)
{
    vl_dataset *dataset;
    VL_TRY(vl_dataset_open_leniently(settings, &dataset, err));
    vl_draft draft;
    vl_sample sample;
    sample_view view = {vl_dataset_processor(dataset), &vl_dataset_index(dataset)->summary, &draft, &sample};
    for (size_t i = 0; i < view.summary->warnings.count; i++)
        vl_warn("%s", view.summary->warnings.items[i]);
    vl_status status =
        vl_dataset_inspect(dataset, settings->command.record, vl_first_draw(settings), &draft, &sample, err);
    if (status == VL_OK)
        status = present(&view, settings->command.html, err);
    vl_sample_free(&sample);
    vl_draft_free(&draft);
    vl_dataset_close(dataset);
    return status;
}

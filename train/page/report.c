#include "train/page/report.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/files/json.h"
#include "shared/text/html.h"
#include "train/page/answers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A line chart, as SVG inside a page. */

typedef struct {
    double step, value;
} chart_point;

typedef VL_LIST(chart_point) point_list;

enum {
    WIDTH = 520,
    HEIGHT = 240,
    LEFT = 64,
    RIGHT = WIDTH - 20,
    TOP = 12,
    BOTTOM = HEIGHT - 28,
    MOST_DOTS = 40
};

static const char CHART_STYLE[] =
    "figure { margin: 0 } figcaption { font-weight: 600 } figcaption span { font-weight: 400; color: #59636e "
    "}\n"
    "svg { width: 100%; font-size: 12px; fill: #59636e } svg line { stroke: #e3e6ea }\n"
    "polyline { fill: none; stroke: #0b62d6; stroke-width: 1.5; stroke-linejoin: round } circle { fill: "
    "#0b62d6 }\n";

/* From `low` to `high` in `ticks` round steps. */
typedef struct {
    double low, high;
    int ticks;
} axis;

static axis round_axis(double low, double high, double least_tick)
{
    double rough = fmax(high > low ? (high - low) / 5 : high != 0 ? fabs(high) / 5 : 1, least_tick);
    double power = pow(10, floor(log10(rough))), share = rough / power;
    double tick = power * (share <= 1 ? 1 : share <= 2 ? 2 : share <= 5 ? 5 : 10);
    double first = floor(low / tick);
    int ticks = (int)fmin(fmax(ceil(high / tick) - first, 1), 10);
    return (axis){first * tick, (first + ticks) * tick, ticks};
}

static double place(axis along, double value, double from, double to)
{
    return from + (to - from) * (value - along.low) / (along.high - along.low);
}

static void append_axes(vl_buffer *page, axis steps, axis values)
{
    for (int i = 0; i <= values.ticks; i++) {
        double value = values.low + (values.high - values.low) * i / values.ticks,
               y = place(values, value, BOTTOM, TOP);
        vl_buffer_printf(page, "<line x1='%d' x2='%d' y1='%.1f' y2='%.1f'/>", LEFT, RIGHT, y, y);
        vl_buffer_printf(page, "<text x='%d' y='%.1f' text-anchor='end'>%.6g</text>\n", LEFT - 6, y + 4,
                         value);
    }
    for (int i = 0; i <= steps.ticks; i++) {
        double step = steps.high * i / steps.ticks;
        vl_buffer_printf(page, "<text x='%.1f' y='%d' text-anchor='middle'>%.0f</text>\n",
                         place(steps, step, LEFT, RIGHT), BOTTOM + 18, step);
    }
}

/* Of the points in one column of pixels, only the lowest and the highest are drawn: spikes stay, and a
 * million steps make a small page. */
static void append_line(vl_buffer *page, const point_list *series, axis steps, axis values)
{
    vl_buffer_append_text(page, "<polyline points='");
    for (size_t i = 0; i < series->count;) {
        double x = round(place(steps, series->items[i].step, LEFT, RIGHT));
        double low = series->items[i].value, high = low;
        for (i++; i < series->count && round(place(steps, series->items[i].step, LEFT, RIGHT)) == x; i++) {
            low = fmin(low, series->items[i].value);
            high = fmax(high, series->items[i].value);
        }
        vl_buffer_printf(page, "%.0f,%.1f ", x, place(values, high, BOTTOM, TOP));
        if (low < high)
            vl_buffer_printf(page, "%.0f,%.1f ", x, place(values, low, BOTTOM, TOP));
    }
    vl_buffer_append_text(page, "'/>\n");
    for (size_t i = 0; series->count <= MOST_DOTS && i < series->count; i++) {
        chart_point point = series->items[i];
        vl_buffer_printf(page, "<circle cx='%.0f' cy='%.1f' r='3'><title>step %.0f: %.6g</title></circle>\n",
                         place(steps, point.step, LEFT, RIGHT), place(values, point.value, BOTTOM, TOP),
                         point.step, point.value);
    }
}

/* From zero, unless the curve would then fill less than half of the height, as a tuned model's loss does. */
static axis value_axis(const point_list *series)
{
    double low = INFINITY, high = 0;
    for (size_t i = 0; i < series->count; i++) {
        low = fmin(low, series->items[i].value);
        high = fmax(high, series->items[i].value);
    }
    return round_axis(low > high / 2 && low < high ? low : fmin(low, 0), high, high / 1000);
}

/* The series must have a point, and be in the order of its steps. */
static void draw_chart(vl_buffer *page, const char *title, const point_list *series, double last_step)
{
    axis steps = round_axis(0, last_step, 1), values = value_axis(series);
    vl_buffer_append_text(page, "<figure><figcaption>");
    vl_html_append_text(page, title, strlen(title));
    vl_buffer_printf(page,
                     " <span>by step; last %.5g</span></figcaption>\n<svg viewBox='0 0 %d %d' role='img'>\n",
                     series->items[series->count - 1].value, WIDTH, HEIGHT);
    append_axes(page, steps, values);
    append_line(page, series, steps, values);
    vl_buffer_append_text(page, "</svg></figure>\n");
}

/* The page */

enum { MOST_SKIPPED_ROWS = 1000 };

static const char STYLE[] =
    "section { display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fill, minmax(24rem, 1fr)) }\n"
    "table { border-collapse: collapse } th { text-align: left }\n"
    "td, th { border-bottom: 1px solid #e3e6ea; padding: .2rem 1.5rem .2rem 0; overflow-wrap: anywhere }\n";

/* Appends the file's objects to `entries`. A last line without its end is still being written. */
static vl_status read_lines(const char *path, json_t *entries, vl_error *err)
{
    vl_buffer text = {0};
    vl_status status = vl_file_read(path, VL_GIB, &text, err);
    const char *line = text.data, *end = NULL;
    for (int number = 1; status == VL_OK && line && (end = strchr(line, '\n')); number++, line = end + 1) {
        json_error_t fault;
        if (json_array_append_new(entries, json_loadb(line, (size_t)(end - line), 0, &fault)) != 0)
            status = vl_fail(err, VL_BAD_DATA, "%s:%d: not valid JSON: %s", path, number, fault.text);
    }
    vl_buffer_free(&text);
    return status;
}

static double number(const json_t *entry, const char *key)
{
    return json_number_value(json_object_get(entry, key));
}

static double last_step(const json_t *entries)
{
    return number(json_array_get(entries, json_array_size(entries) - 1), "step");
}

/* With `whole`, the chart shows `key` as a percentage of that. */
static void append_chart(vl_buffer *page, const json_t *entries, const char *title, const char *key,
                         const char *whole)
{
    point_list series = {0};
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        double divisor = whole ? number(entry, whole) / 100 : 1;
        if (json_is_number(json_object_get(entry, key)) && divisor > 0)
            VL_PUSH(&series, (chart_point){number(entry, "step"), number(entry, key) / divisor});
    }
    if (series.count)
        draw_chart(page, title, &series, last_step(entries));
    free(series.items);
}

static void append_training(vl_buffer *page, const json_t *entries)
{
    double tokens = 0, seconds = 0;
    for (size_t i = 0; i < json_array_size(entries); i++) {
        tokens += number(json_array_get(entries, i), "tokens");
        seconds += number(json_array_get(entries, i), "seconds");
    }
    vl_buffer_printf(page,
                     "<p>Logged so far: %.0f steps and %.0f tokens, in %s of training.</p>\n<section>\n",
                     last_step(entries), tokens, vl_duration(seconds).text);
    append_chart(page, entries, "Loss", "loss", NULL);
    append_chart(page, entries, "Reward", "reward", NULL);
    append_chart(page, entries, "Tokens in an answer", "completions/mean_length", NULL);
    append_chart(page, entries, "Margin of the chosen answers", "rewards/margins", NULL);
    append_chart(page, entries, "Pairs in the right order", "rewards/accuracies", NULL);
    append_chart(page, entries, "Gradient norm", "grad_norm", NULL);
    append_chart(page, entries, "Learning rate", "learning_rate", NULL);
    append_chart(page, entries, "Tokens per second", "tokens_per_second", NULL);
    append_chart(page, entries, "Waiting for data, % of the time", "data_wait_seconds", "seconds");
    vl_buffer_append_text(page, "</section>\n");
}

static void append_evaluation(vl_buffer *page, const json_t *entries)
{
    vl_strings keys = {0};
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const char *key = NULL;
        json_t *value = NULL;
        json_object_foreach (json_array_get(entries, i), key, value) {
            bool is_about_time = strstr(key, "runtime") || strstr(key, "second") || strstr(key, "samples");
            if (vl_starts_with(key, "eval_") && !is_about_time && vl_strings_find(&keys, key) < 0)
                vl_strings_add(&keys, key);
        }
    }
    vl_buffer_printf(page, "<h2>Evaluation</h2>\n%s<section>\n", keys.count ? "" : "<p>None yet.</p>\n");
    for (size_t i = 0; i < keys.count; i++)
        append_chart(page, entries, keys.items[i], keys.items[i], NULL);
    vl_buffer_append_text(page, "</section>\n");
    vl_strings_free(&keys);
}

static void append_skipped(vl_buffer *page, const json_t *skipped)
{
    size_t count = json_array_size(skipped);
    vl_buffer_printf(page, "<h2>Skipped records: %zu</h2>\n", count);
    if (count == 0)
        return;
    vl_buffer_append_text(page, "<table>\n<tr><th>Place<th>Cause\n");
    for (size_t i = 0; i < VL_MIN(count, MOST_SKIPPED_ROWS); i++) {
        const char *place = "", *cause = "";
        json_unpack(json_array_get(skipped, i), "{s?s, s?s}", "place", &place, "cause", &cause);
        vl_buffer_append_text(page, "<tr>");
        vl_html_append_element(page, "td", place);
        vl_html_append_element(page, "td", cause);
    }
    vl_buffer_printf(page, "</table>\n%s",
                     count > MOST_SKIPPED_ROWS ? "<p>skipped.jsonl lists the rest.</p>\n" : "");
}

static vl_status write_page(const vl_settings *settings, const json_t *entries, json_t *review,
                            json_t *trained, const json_t *skipped, vl_error *err)
{
    const char *folder = settings->training.output_dir;
    char *path =
        settings->command.html ? vl_copy_text(settings->command.html) : vl_path_join(folder, "report.html");
    char *title = vl_format("Training run in %s", folder);
    vl_buffer page = {0};
    char *style = vl_format("%s%s%s", STYLE, CHART_STYLE, VL_ANSWERS_STYLE);
    vl_html_begin(&page, title, style);
    append_training(&page, entries);
    append_evaluation(&page, entries);
    if (review)
        vl_answers_append(&page, review);
    if (trained)
        vl_trained_answers_append(&page, trained);
    append_skipped(&page, skipped);
    vl_html_end(&page);
    vl_status status = vl_file_write(path, page.data, page.size, err);
    if (status == VL_OK)
        puts(path);
    vl_buffer_free(&page);
    free(style);
    free(title);
    free(path);
    return status;
}

vl_status vl_report_command(vl_settings *settings, vl_error *err)
{
    char *metrics_path = vl_path_join(settings->training.output_dir, "metrics.jsonl");
    char *skipped_path = vl_path_join(settings->training.output_dir, "skipped.jsonl");
    char *review_path = vl_path_join(settings->training.output_dir, VL_REVIEW_FILE);
    char *trained_path = vl_path_join(settings->training.output_dir, VL_TRAINED_ANSWERS_FILE);
    json_t *entries = json_array(), *skipped = json_array(), *review = NULL, *trained = NULL;
    vl_status status = read_lines(metrics_path, entries, err);
    if (status == VL_OK && vl_is_file(skipped_path))
        status = read_lines(skipped_path, skipped, err);
    if (status == VL_OK && vl_is_file(review_path))
        status = vl_json_read(review_path, &review, err);
    if (status == VL_OK && vl_is_file(trained_path))
        status = vl_json_read(trained_path, &trained, err);
    if (status == VL_OK)
        status = write_page(settings, entries, review, trained, skipped, err);
    json_decref(trained);
    free(trained_path);
    json_decref(review);
    free(review_path);
    json_decref(skipped);
    json_decref(entries);
    free(skipped_path);
    free(metrics_path);
    return status;
}

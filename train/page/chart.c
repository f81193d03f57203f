#include "train/page/chart.h"

#include "shared/text/html.h"

#include <math.h>
#include <string.h>

enum {
    WIDTH = 520,
    HEIGHT = 240,
    LEFT = 64,
    RIGHT = WIDTH - 20,
    TOP = 12,
    BOTTOM = HEIGHT - 28,
    MOST_DOTS = 40
};

const char VL_CHART_STYLE[] =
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
static void append_line(vl_buffer *page, const vl_series *series, axis steps, axis values)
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
        vl_point point = series->items[i];
        vl_buffer_printf(page, "<circle cx='%.0f' cy='%.1f' r='3'><title>step %.0f: %.6g</title></circle>\n",
                         place(steps, point.step, LEFT, RIGHT), place(values, point.value, BOTTOM, TOP),
                         point.step, point.value);
    }
}

/* From zero, unless the curve would then fill less than half of the height, as a tuned model's loss does. */
static axis value_axis(const vl_series *series)
{
    double low = INFINITY, high = 0;
    for (size_t i = 0; i < series->count; i++) {
        low = fmin(low, series->items[i].value);
        high = fmax(high, series->items[i].value);
    }
    return round_axis(low > high / 2 && low < high ? low : fmin(low, 0), high, high / 1000);
}

void vl_chart_append(vl_buffer *page, const char *title, const vl_series *series, double last_step)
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

/* A resize is two passes, across and down. They work on a few rows at a time, so that what lies between them
 * stays in the cache. */
#include "prep/image/resample/resize.h"

#include "prep/image/resample/passes.h"

#include <stdlib.h>
#include <string.h>

/* libjpeg-turbo writes past the cache to a row that is aligned, so input rows start this much later. */
enum { INPUT_SKEW_BYTES = 8 };

struct vl_resizer {
    vl_extent from, to;
    bool is_float, down_first;
    vl_taps columns, rows;
    void *plan;
    void (*across)(const vl_taps *taps, const void *plan, vl_band from, vl_band to);
    void (*down)(const vl_taps *taps, int32_t output, const uint8_t *const *rows, size_t size, uint8_t *to);
    vl_band input;
    vl_band ring; /* what `across` made: row y lies at y % ring_rows */
    int32_t ring_rows;
    const uint8_t **window; /* the rows under the taps of one output row */
    vl_band inlet;          /* what `down` reads if it goes first: row y lies at y % rows.count */
    uint8_t *output;
    int32_t taken, made; /* rows of the input and of the output */
};

vl_simd vl_simd_best(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi") &&
        __builtin_cpu_supports("avx512vnni"))
        return VL_SIMD_AVX512;
    if (__builtin_cpu_supports("avx2"))
        return VL_SIMD_AVX2;
#endif
    return VL_SIMD_NONE;
}

/* Instruction sets are offered from the best down, and each gives the passes that are still lacking. */
static void adopt_passes(vl_resizer *self, const vl_passes *passes)
{
    if (!self->down)
        self->down = self->is_float ? passes->down_float : passes->down;
    if (self->across)
        return;
    if (self->is_float) {
        self->across = passes->across_float;
        return;
    }
    self->plan = passes->plan_across ? passes->plan_across(&self->columns) : NULL;
    if (self->plan || !passes->needs_plan)
        self->across = passes->across;
}

static vl_band create_band(int32_t rows, int64_t pixels, size_t channel_bytes, size_t skew)
{
    size_t stride =
        (size_t)vl_round_up(pixels * 3 * (int64_t)channel_bytes, VL_CACHE_LINE_BYTES) + VL_BAND_SLACK_BYTES;
    return (vl_band){(uint8_t *)vl_allocate_aligned((size_t)rows * stride + skew) + skew, stride};
}

/* Bytes are rounded between the passes, so their order shows. This is the choice of Pillow 13. */
static bool goes_down_first(vl_extent from, vl_extent to)
{
    int64_t lost_rows = from.height - to.height, lost_columns = from.width - to.width;
    return lost_rows > 0 && lost_rows > 2 * lost_columns;
}

vl_resizer *vl_resizer_create(vl_extent from, vl_extent to, vl_filter filter, vl_simd simd)
{
    VL_ASSERT(from.height > 0 && from.width > 0 && to.height > 0 && to.width > 0 && simd <= vl_simd_best());
    vl_resizer *self = vl_allocate(1, sizeof *self);
    self->from = from;
    self->to = to;
    self->is_float = filter == VL_FILTER_BICUBIC_FLOAT;
    self->down_first = self->is_float || goes_down_first(from, to);
    self->columns = vl_taps_create(from.width, to.width, filter);
    self->rows = vl_taps_create(from.height, to.height, filter);
    self->input = create_band(VL_BAND_ROWS, from.width + self->columns.stride,
                              self->is_float ? sizeof(float) : 1, INPUT_SKEW_BYTES);
    self->inlet = create_band(self->down_first ? self->rows.count : 0, from.width, 1, INPUT_SKEW_BYTES);
    self->ring_rows = VL_BAND_ROWS + (self->down_first ? 0 : self->rows.stride);
    self->ring = create_band(self->ring_rows, to.width, 1, 0);
    self->window = vl_allocate((size_t)self->rows.stride, sizeof *self->window);
#ifdef __x86_64__
    if (simd >= VL_SIMD_AVX512)
        adopt_passes(self, &vl_avx512_passes);
    if (simd >= VL_SIMD_AVX2)
        adopt_passes(self, &vl_avx2_passes);
#endif
    adopt_passes(self, &vl_plain_passes);
    VL_ASSERT(self->down && self->across);
    return self;
}

/* Taps of weight 0 take the last row that counts, which is sure to exist. */
static int32_t row_under_tap(const vl_resizer *self, int32_t output, int32_t tap)
{
    return VL_MIN(self->rows.first[output] + VL_MIN(tap, self->rows.count - 1), self->from.height - 1);
}

static uint8_t *band_row(vl_band band, int32_t row)
{
    return band.rows + (size_t)row * band.stride;
}

/* Whether the rows taken so far are enough for the next output row. If so, points the window at them. */
static bool find_window(vl_resizer *self, vl_band rows, int32_t count)
{
    if (self->made == self->to.height || row_under_tap(self, self->made, self->rows.count) >= self->taken)
        return false;
    for (int32_t tap = 0; tap < self->rows.stride; tap++)
        self->window[tap] = band_row(rows, row_under_tap(self, self->made, tap) % count);
    return true;
}

static void take_down_first(vl_resizer *self, vl_band rows, int32_t count)
{
    size_t from_bytes = (size_t)self->from.width * 3, to_bytes = (size_t)self->to.width * 3;
    while (find_window(self, rows, count)) {
        int32_t y = self->made++, top = y - y % VL_BAND_ROWS;
        self->down(&self->rows, y, self->window, from_bytes, band_row(self->input, y - top));
        if (self->made % VL_BAND_ROWS && self->made < self->to.height)
            continue;
        self->across(&self->columns, self->plan, self->input, self->ring);
        for (int32_t row = top; row <= y; row++)
            memcpy(self->output + (size_t)row * to_bytes, band_row(self->ring, row - top), to_bytes);
    }
}

static void take_across_first(vl_resizer *self)
{
    if (self->taken % VL_BAND_ROWS && self->taken < self->from.height)
        return;
    int32_t top = (self->taken - 1) / VL_BAND_ROWS * VL_BAND_ROWS;
    vl_band place = {band_row(self->ring, top % self->ring_rows), self->ring.stride};
    self->across(&self->columns, self->plan, self->input, place);
    size_t to_bytes = (size_t)self->to.width * 3;
    for (; find_window(self, self->ring, self->ring_rows); self->made++)
        self->down(&self->rows, self->made, self->window, to_bytes,
                   self->output + (size_t)self->made * to_bytes);
}

void vl_resizer_start(vl_resizer *resizer, uint8_t *to)
{
    resizer->output = to;
    resizer->taken = resizer->made = 0;
}

uint8_t *vl_resizer_room(vl_resizer *resizer)
{
    return resizer->down_first ? band_row(resizer->inlet, resizer->taken % resizer->rows.count)
                               : band_row(resizer->input, resizer->taken % VL_BAND_ROWS);
}

void vl_resizer_take(vl_resizer *resizer)
{
    resizer->taken++;
    if (resizer->down_first)
        take_down_first(resizer, resizer->inlet, resizer->rows.count);
    else
        take_across_first(resizer);
}

void vl_resizer_run(vl_resizer *resizer, const uint8_t *from, size_t stride, uint8_t *to)
{
    size_t row_bytes = (size_t)resizer->from.width * 3, height = (size_t)resizer->from.height;
    vl_resizer_start(resizer, to);
    if (vl_extent_equal(resizer->from, resizer->to)) {
        for (size_t y = 0; y < height; y++)
            memcpy(to + y * row_bytes, from + y * stride, row_bytes);
    } else if (resizer->down_first) {
        resizer->taken = resizer->from.height; /* `down` reads the rows where they are */
        take_down_first(resizer, (vl_band){(uint8_t *)from, stride}, resizer->taken);
    } else {
        for (size_t y = 0; y < height; y++) {
            memcpy(vl_resizer_room(resizer), from + y * stride, row_bytes);
            vl_resizer_take(resizer);
        }
    }
}

void vl_resizer_destroy(vl_resizer *resizer)
{
    if (!resizer)
        return;
    vl_taps_free(&resizer->columns);
    vl_taps_free(&resizer->rows);
    free(resizer->plan);
    free(resizer->input.rows - INPUT_SKEW_BYTES);
    free(resizer->inlet.rows - INPUT_SKEW_BYTES);
    free(resizer->ring.rows);
    free(resizer->window);
    free(resizer);
}

void vl_image_crop_resize(vl_image *image, vl_box box, vl_extent size, vl_filter filter)
{
    VL_ASSERT(box.top >= 0 && box.size.height <= image->size.height - box.top);
    VL_ASSERT(box.left >= 0 && box.size.width <= image->size.width - box.left);
    size_t stride = (size_t)image->size.width * 3;
    uint8_t *pixels = vl_pixels_allocate(vl_extent_bytes(size));
    vl_resizer *resizer = vl_resizer_create(box.size, size, filter, vl_simd_best());
    vl_resizer_run(resizer, image->pixels + (size_t)box.top * stride + (size_t)box.left * 3, stride, pixels);
    vl_resizer_destroy(resizer);
    free(image->pixels);
    *image = (vl_image){size, pixels};
}

void vl_image_resize(vl_image *image, vl_extent size, vl_filter filter)
{
    if (!vl_extent_equal(image->size, size))
        vl_image_crop_resize(image, (vl_box){.size = image->size}, size, filter);
}

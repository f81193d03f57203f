#include "prep/image/augment.h"

#include "shared/base/random.h"

#include <math.h>
#include <stdlib.h>

/* Each choice has a stream of its own, so that turning one off leaves the others as they were. */
enum { CROP_STREAM, FLIP_STREAM, OPERATION_STREAM };
enum { CROP_TRIES = 10, OPERATIONS_PER_IMAGE = 2, FILL = 128 };

/* RandAugment at magnitude 7 of 10. */
static const float ENHANCEMENT = 1.36f;
static const double SHEAR = 0.21, SHIFT_PIXELS = 7, TURN_RADIANS = 21 * M_PI / 180;
static const double WIDEST_CROP = 4.0 / 3;

static vl_box centre_box(vl_extent whole)
{
    vl_extent size = {(int32_t)fmin(whole.height, rint(whole.width * WIDEST_CROP)),
                      (int32_t)fmin(whole.width, rint(whole.height * WIDEST_CROP))};
    return (vl_box){(whole.height - size.height) / 2, (whole.width - size.width) / 2, size};
}

/* torchvision's RandomResizedCrop: a uniform share of the area, and a log-uniform aspect ratio. */
static vl_box random_box(vl_extent whole, double min_scale, uint64_t key)
{
    for (uint64_t attempt = 0; attempt < CROP_TRIES; attempt++) {
        uint64_t draws = vl_random(key, attempt);
        double area =
            (double)whole.height * whole.width * (min_scale + (1 - min_scale) * vl_random_unit(draws, 0));
        double aspect = pow(WIDEST_CROP, 2 * vl_random_unit(draws, 1) - 1);
        double height = rint(sqrt(area / aspect)), width = rint(sqrt(area * aspect));
        if (height >= 1 && height <= whole.height && width >= 1 && width <= whole.width)
            return (vl_box){(int32_t)vl_random_below(draws, 2, (uint64_t)(whole.height - height) + 1),
                            (int32_t)vl_random_below(draws, 3, (uint64_t)(whole.width - width) + 1),
                            {(int32_t)height, (int32_t)width}};
    }
    return centre_box(whole);
}

static uint8_t clamp_to_byte(double value)
{
    return (uint8_t)fmin(fmax(value, 0), 255);
}

/* Gives the new value of each level, from how often each occurs in a channel. */
typedef void level_rule(const int64_t *counts, uint8_t *levels);

static void stretch_levels(const int64_t *counts, uint8_t *levels)
{
    int low = 0, high = 255;
    while (low < 255 && counts[low] == 0)
        low++;
    while (high > low && counts[high] == 0)
        high--;
    double scale = high > low ? 255.0 / (high - low) : 1, offset = high > low ? -low * scale : 0;
    for (int level = 0; level < 256; level++)
        levels[level] = clamp_to_byte(level * scale + offset);
}

static void equalise_levels(const int64_t *counts, uint8_t *levels)
{
    int64_t total = 0, brightest = 0;
    for (int level = 0; level < 256; level++) {
        total += counts[level];
        brightest = counts[level] ? counts[level] : brightest;
    }
    int64_t step = (total - brightest) / 255, below = step / 2;
    for (int level = 0; level < 256; level++) {
        levels[level] = (uint8_t)(step ? VL_MIN(below / step, 255) : level);
        below += counts[level];
    }
}

static void brighten_levels(const int64_t *counts, uint8_t *levels)
{
    (void)counts;
    for (int level = 0; level < 256; level++)
        levels[level] = clamp_to_byte((float)level * ENHANCEMENT);
}

static void map_levels(vl_image *image, level_rule *rule)
{
    size_t size = vl_extent_bytes(image->size);
    for (size_t channel = 0; channel < 3; channel++) {
        int64_t counts[256] = {0};
        uint8_t levels[256];
        for (size_t i = channel; i < size; i += 3)
            counts[image->pixels[i]]++;
        rule(counts, levels);
        for (size_t i = channel; i < size; i += 3)
            image->pixels[i] = levels[image->pixels[i]];
    }
}

/* Moves each inner pixel away from a smoothed copy, in which it weighs 5 and each neighbour 1. */
static void sharpen(vl_image *image)
{
    ptrdiff_t stride = (ptrdiff_t)image->size.width * 3;
    uint8_t *before = vl_duplicate(image->pixels, vl_extent_bytes(image->size));
    for (ptrdiff_t y = 1; y + 1 < image->size.height; y++)
        for (ptrdiff_t i = y * stride + 3; i < (y + 1) * stride - 3; i++) {
            int sum = 4 * before[i];
            for (ptrdiff_t row = i - stride; row <= i + stride; row += stride)
                sum += before[row - 3] + before[row] + before[row + 3];
            float smooth = rintf((float)sum / 13);
            image->pixels[i] = clamp_to_byte(smooth + ENHANCEMENT * ((float)before[i] - smooth));
        }
    free(before);
}

/* The pixel (x, y) is taken from (xx x + xy y + x0, yx x + yy y + y0). */
typedef struct {
    double xx, xy, x0, yx, yy, y0;
} affine;

static double level_at(const vl_image *image, double x, double y, size_t channel)
{
    if (x < 0 || x >= image->size.width || y < 0 || y >= image->size.height)
        return FILL;
    return image->pixels[((size_t)y * (size_t)image->size.width + (size_t)x) * 3 + channel];
}

static uint8_t interpolate(const vl_image *image, double x, double y, size_t channel)
{
    double left = floor(x), top = floor(y), across = x - left, down = y - top;
    double upper =
        level_at(image, left, top, channel) * (1 - across) + level_at(image, left + 1, top, channel) * across;
    double lower = level_at(image, left, top + 1, channel) * (1 - across) +
                   level_at(image, left + 1, top + 1, channel) * across;
    return clamp_to_byte(upper * (1 - down) + lower * down + 0.5);
}

static void warp(vl_image *image, affine map)
{
    uint8_t *pixels = vl_allocate_raw(vl_extent_bytes(image->size), 1), *next = pixels;
    for (int32_t y = 0; y < image->size.height; y++)
        for (int32_t x = 0; x < image->size.width; x++)
            for (size_t channel = 0; channel < 3; channel++)
                *next++ = interpolate(image, map.xx * x + map.xy * y + map.x0,
                                      map.yx * x + map.yy * y + map.y0, channel);
    free(image->pixels);
    image->pixels = pixels;
}

static affine turn_about_centre(vl_extent size, double radians)
{
    double x = size.width / 2.0, y = size.height / 2.0, cosine = cos(radians), sine = sin(radians);
    return (affine){cosine, -sine, x - cosine * x + sine * y, sine, cosine, y - sine * x - cosine * y};
}

enum {
    KEEP,
    STRETCH,
    EQUALISE,
    BRIGHTEN,
    SHARPEN,
    SHEAR_X, /* from here on, they move what the picture shows */
    SHEAR_Y,
    SHIFT_X,
    SHIFT_Y,
    TURN,
    OPERATION_COUNT
};

static void apply_random_operation(vl_image *image, bool keeps_places, uint64_t key)
{
    bool is_applied = vl_random_below(key, 0, 2);
    double sign = vl_random_below(key, 1, 2) ? 1 : -1;
    switch (is_applied ? vl_random_below(key, 2, keeps_places ? SHEAR_X : OPERATION_COUNT) : KEEP) {
    case STRETCH:
        map_levels(image, stretch_levels);
        break;
    case EQUALISE:
        map_levels(image, equalise_levels);
        break;
    case BRIGHTEN:
        map_levels(image, brighten_levels);
        break;
    case SHARPEN:
        sharpen(image);
        break;
    case SHEAR_X:
        warp(image, (affine){.xx = 1, .yy = 1, .xy = sign * SHEAR});
        break;
    case SHEAR_Y:
        warp(image, (affine){.xx = 1, .yy = 1, .yx = sign * SHEAR});
        break;
    case SHIFT_X:
        warp(image, (affine){.xx = 1, .yy = 1, .x0 = sign * SHIFT_PIXELS});
        break;
    case SHIFT_Y:
        warp(image, (affine){.xx = 1, .yy = 1, .y0 = sign * SHIFT_PIXELS});
        break;
    case TURN:
        warp(image, turn_about_centre(image->size, sign * TURN_RADIANS));
        break;
    default:
        break;
    }
}

static vl_box enclosing(vl_box one, vl_box other)
{
    if (!other.size.height)
        return one;
    int32_t top = VL_MIN(one.top, other.top),
            bottom = VL_MAX(one.top + one.size.height, other.top + other.size.height);
    int32_t left = VL_MIN(one.left, other.left),
            right = VL_MAX(one.left + one.size.width, other.left + other.size.width);
    return (vl_box){top, left, {bottom - top, right - left}};
}

void vl_augment_keep(vl_augment_rule *rule, vl_box box)
{
    rule->kept = enclosing(box, rule->kept);
}

vl_box vl_augment_crop(const vl_augment_rule *rule, vl_extent size, uint64_t key)
{
    if (rule->min_scale <= 0)
        return (vl_box){.size = size};
    return enclosing(random_box(size, rule->min_scale, vl_random(key, CROP_STREAM)), rule->kept);
}

bool vl_augment_flips(const vl_augment_rule *rule, uint64_t key)
{
    return rule->flip && vl_random_below(key, FLIP_STREAM, 2);
}

void vl_image_augment(vl_image *image, const vl_augment_rule *rule, uint64_t key)
{
    if (vl_augment_flips(rule, key))
        vl_image_orient(image, VL_ORIENT_MIRROR);
    for (uint64_t i = 0; rule->rand_augment && i < OPERATIONS_PER_IMAGE; i++)
        apply_random_operation(image, rule->keeps_places, vl_random(vl_random(key, OPERATION_STREAM), i));
}

/* Pictures as 8-bit RGB, from the files of formats/, which are told apart by content. Everything in
 * prep/image and prep/video is safe from any thread. A fault of the content is VL_BAD_DATA, a fault of the
 * host is VL_IO, and a missing module is VL_FAILED. A function that fails leaves nothing to free. */
#pragma once

#include "prep/image/pixels/pixels.h"
#include "prep/image/source.h"

/* All zero is plain use. */
typedef struct {
    bool ignore_exif;   /* keep the stored orientation */
    bool drop_alpha;    /* keep the colours under transparency, in place of laying it on white */
    bool allow_cut_off; /* a cut-off JPEG or PNG gets a warning, and filler where its data ends */
    bool allow_http;
    double pdf_dpi;
} vl_image_options;

/* The size that vl_image_read would give, from the header; a look at the file's end finds most cut-off ones.
 * Errors name the source. */
vl_status vl_image_probe(vl_source source, const vl_image_options *options, vl_extent *size, vl_error *err);
/* If `wanted` is not NULL, the image is resized to it with the bicubic filter, which is quicker than
 * afterwards. */
vl_status vl_image_read(vl_source source, const vl_image_options *options, const vl_extent *wanted,
                        vl_image *image, vl_error *err);
/* The same two for a source that has its bytes. The first looks at the header alone. */
vl_status vl_image_measure(vl_source loaded, const vl_image_options *options, vl_extent *extent,
                           vl_error *err);
vl_status vl_image_decode(vl_source loaded, const vl_image_options *options, const vl_extent *wanted,
                          vl_image *image, vl_error *err);
/* How that turns the pixels which Pillow's Image.open() gives. */
vl_status vl_image_orientation(vl_source loaded, const vl_image_options *options, vl_orientation *orientation,
                               vl_error *err);

/* The first tag directory of a TIFF structure: an EXIF block, or a TIFF file. Any bytes are safe. */
#pragma once

#include "prep/image/formats/format.h"

enum {
    VL_TAG_WIDTH = 256,
    VL_TAG_HEIGHT = 257,
    VL_TAG_SAMPLE_BITS = 258,
    VL_TAG_COMPRESSION = 259,
    VL_TAG_COLOUR_MODEL = 262,
    VL_TAG_ORIENTATION = 274,
    VL_TAG_TILE_WIDTH = 322,
    VL_TAG_SAMPLE_FORMAT = 339,
};

bool vl_is_tiff(vl_bytes bytes);
/* The value of a tag that holds one integer, or -1. */
int64_t vl_tiff_tag(vl_bytes tiff, uint32_t tag);
/* Removes from the directory every tag but the given ones. */
void vl_tiff_keep_tags(uint8_t *bytes, size_t size, const uint16_t *tags, size_t tag_count);
/* Takes the block with or without "Exif\0\0" before it. A damaged block or value gives VL_ORIENT_KEEP. */
vl_orientation vl_exif_orientation(vl_bytes exif);

/* What the files of the PNG format share. */
#pragma once

#include "prep/image/formats/format.h"

/* A chunk's head is its length and its kind. Its frame is that and its checksum. */
enum { VL_PNG_SIGNATURE_BYTES = 8, VL_PNG_CHUNK_HEAD_BYTES = 8, VL_PNG_CHUNK_FRAME_BYTES = 12 };

/* The usual PNG, at several times libpng's speed. Returns false, with no pixels, for any other or a faulty
 * one. */
bool vl_png_decode_fast(vl_bytes file, const vl_image_header *header, vl_raster *raster);

vl_orientation vl_png_orientation(vl_bytes file); /* any bytes are safe */
bool vl_png_ends_plainly(int fd, size_t size, const vl_image_header *header);

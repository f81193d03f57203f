/* The orientation in an EXIF block, which is a TIFF structure, or in XMP. Any bytes are safe. */
#pragma once

#include "prep/image/formats/format.h"

bool vl_is_tiff(vl_bytes bytes);
/* Takes the block with or without "Exif\0\0" before it. As in Pillow, the XMP counts only if the block has no
 * orientation. Either may be empty, and damage gives VL_ORIENT_KEEP. */
vl_orientation vl_find_orientation(vl_bytes exif, vl_bytes xmp);

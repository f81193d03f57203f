/* The orientation in an EXIF block, which is a TIFF structure. Any bytes are safe. */
#pragma once

#include "prep/image/formats/format.h"

bool vl_is_tiff(vl_bytes bytes);
/* Takes the block with or without "Exif\0\0" before it. A damaged block or value gives VL_ORIENT_KEEP. */
vl_orientation vl_exif_orientation(vl_bytes exif);

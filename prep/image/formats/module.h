/* The border to the modules that decode pictures. Their messages do not name the file. */
#pragma once

#include "prep/image/formats/format.h"

enum { VL_PICTURE_MODULE_VERSION = 1 }; /* raise it with any change to the types here or in format.h */

/* As in vl_image_format. */
typedef struct {
    int version;
    vl_status (*read_header)(vl_bytes file, vl_image_header *header, vl_error *err); /* may be NULL */
    vl_status (*decode)(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err);
} vl_picture_module;

/* The symbol of each such module. */
const vl_picture_module *vl_picture_module_start(void);

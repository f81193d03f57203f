/* The border to the modules that decode pictures. Their messages do not name the file. */
#pragma once

#include "prep/image/formats/format.h"
#include "shared/files/module.h"

enum { VL_PICTURE_MODULE_VERSION = 1 }; /* raise it with any change to the types here or in format.h */

/* As in vl_image_format. */
typedef struct {
    int version;
    vl_status (*read_header)(vl_bytes file, vl_image_header *header, vl_error *err); /* may be NULL */
    vl_status (*decode)(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err);
} vl_picture_module;

/* The symbol of each such module. */
const vl_picture_module *vl_picture_module_start(void);

/* These two load the module and call it. A header always asks for it, so that its absence shows before
 * training starts. */
vl_status vl_module_read_header(vl_lazy_module *module, vl_bytes file, vl_image_header *header,
                                vl_error *err);
vl_status vl_module_decode(vl_lazy_module *module, vl_bytes file, const vl_image_header *header,
                           vl_raster *raster, vl_error *err);

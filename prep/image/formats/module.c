#include "prep/image/formats/module.h"

vl_status vl_module_read_header(vl_lazy_module *module, vl_bytes file, vl_image_header *header, vl_error *err)
{
    const vl_picture_module *entries;
    VL_TRY(vl_module_get(module, (const void **)&entries, err));
    return entries->read_header ? entries->read_header(file, header, err) : VL_OK;
}

vl_status vl_module_decode(vl_lazy_module *module, vl_bytes file, const vl_image_header *header,
                           vl_raster *raster, vl_error *err)
{
    const vl_picture_module *entries;
    VL_TRY(vl_module_get(module, (const void **)&entries, err));
    return entries->decode(file, header, raster, err);
}

#include "train/weights/export/parts.h"
#include "train/weights/files.h"

static vl_status fill(const void *export, const char *folder, vl_error *err)
{
    VL_TRY(vl_export_companions(export, folder, err));
    if (vl_export_is_adapter(export))
        VL_TRY(vl_export_adapter_config(export, folder, err));
    return vl_export_tensors(export, folder, err);
}

vl_status vl_export_write(const vl_export *export, const char *folder, vl_error *err)
{
    return vl_model_files_publish(folder, fill, export, err);
}

#include "train/weights/export/parts.h"
#include "train/weights/files.h"

typedef struct {
    const vl_export *export;
    bool *source_was_called;
} filling;

static vl_status fill(const void *context, const char *folder, vl_error *err)
{
    const filling *job = context;
    VL_TRY(vl_export_companions(job->export, folder, err));
    if (vl_export_is_adapter(job->export))
        VL_TRY(vl_export_adapter_config(job->export, folder, err));
    *job->source_was_called = true;
    return vl_export_tensors(job->export, folder, err);
}

vl_status vl_export_write(const vl_export *export, const char *folder, vl_error *err)
{
    if (!folder)
        return vl_export_tensors(export, NULL, err);
    bool source_was_called = false;
    vl_status status = vl_model_files_publish(folder, fill, &(filling){export, &source_was_called}, err);
    if (!source_was_called) /* the other ranks wait for this one's part in their gathers */
        vl_export_tensors(export, NULL, &(vl_error){0});
    return status;
}

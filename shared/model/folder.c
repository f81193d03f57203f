#include "shared/model/folder.h"

#include "shared/base/files.h"

vl_status vl_model_folder(const vl_model_options *options, vl_model_files files, char **folder, vl_error *err)
{
    (void)files;
    const char *name = options->model_name_or_path;
    if (!name)
        return vl_fail(err, VL_USAGE, "--model_name_or_path is needed");
    if (!vl_is_folder(name))
        return vl_fail(err, VL_BAD_DATA, "%s: no such model folder", name);
    *folder = vl_copy_text(name);
    return VL_OK;
}

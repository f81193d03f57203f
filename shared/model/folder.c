#include "shared/model/folder.h"

#include "shared/files/files.h"
#include "shared/hub/repository.h"
#include "shared/model/hub.h"

#include <stdlib.h>

const char *const vl_text_files[] = {"tokenizer.json",
                                     "tokenizer.model",
                                     "tokenizer_config.json",
                                     "vocab.json",
                                     "merges.txt",
                                     "added_tokens.json",
                                     "special_tokens_map.json",
                                     "chat_template.json",
                                     "chat_template.jinja",
                                     NULL};

vl_status vl_model_folder(const vl_model_options *options, vl_model_files files, char **folder, vl_error *err)
{
    const char *name = options->model_name_or_path;
    if (!name)
        return vl_fail(err, VL_USAGE, "--model_name_or_path is needed");
    if (vl_is_file(name) && (vl_ends_with(name, ".pth") || vl_ends_with(name, ".bin")))
        return vl_fail(err, VL_BAD_DATA,
                       "%s: these weights are a pickle, which vltune does not read; "
                       "vltune-convert-pickle turns them into a model folder",
                       name);
    if (vl_is_file(name))
        return vl_fail(err, VL_BAD_DATA, "%s is a file; give the model's folder", name);
    if (!vl_is_folder(name) && vl_is_hub_name(name))
        return vl_model_fetch(options, files, folder, err);
    if (!vl_is_folder(name))
        return vl_fail(err, VL_BAD_DATA, "%s: no such model folder", name);
    *folder = vl_copy_text(name);
    return VL_OK;
}

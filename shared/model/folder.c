#include "shared/model/folder.h"

#include "shared/files/files.h"
#include "shared/hub/repository.h"
#include "shared/model/config.h"
#include "shared/model/documents.h"
#include "shared/model/safetensors.h"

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

/* Which files of a model on the hub are fetched. */

#define WEIGHTS "model.safetensors"
#define WEIGHTS_INDEX "model.safetensors.index.json"

static vl_status fetch_small_files(const vl_repository *model, vl_error *err)
{
    const char *config = vl_document_name(VL_CONFIG_FILE);
    vl_strings names = {0};
    vl_strings_add(&names, config);
    for (vl_document document = 0; document < VL_DOCUMENTS; document++)
        if (document != VL_CONFIG_FILE)
            vl_strings_add(&names, vl_document_name(document));
    for (const char *const *name = vl_text_files; *name; name++)
        vl_strings_add(&names, *name);
    /* A download by another program need not have noted which files the model lacks. */
    vl_fetching which = vl_repository_has(model, config) ? VL_FETCH_POSSIBLE : VL_FETCH_EXISTING;
    vl_status status = vl_repository_fetch(model, &names, which, err);
    vl_strings_free(&names);
    VL_TRY(status);
    return vl_repository_has(model, config) ? VL_OK : vl_repository_fail_without(model, config, err);
}

static vl_status fetch_shards(const vl_repository *model, vl_error *err)
{
    vl_strings names = {0};
    char *index = vl_path_join(vl_repository_folder(model), WEIGHTS_INDEX);
    vl_status status = vl_safetensors_shards(index, NULL, &names, err);
    if (status == VL_OK)
        status = vl_repository_fetch(model, &names, VL_FETCH_ALL, err);
    free(index);
    vl_strings_free(&names);
    return status;
}

static vl_status fetch_weights(const vl_repository *model, vl_error *err)
{
    if (!vl_repository_has(model, WEIGHTS_INDEX))
        VL_TRY(vl_repository_fetch(model, &(vl_strings){(char *[]){WEIGHTS}, 1}, VL_FETCH_EXISTING, err));
    if (vl_repository_has(model, WEIGHTS))
        return VL_OK;
    VL_TRY(vl_repository_fetch(model, &(vl_strings){(char *[]){WEIGHTS_INDEX}, 1}, VL_FETCH_EXISTING, err));
    if (vl_repository_has(model, WEIGHTS_INDEX))
        return fetch_shards(model, err);
    vl_repository_fail_without(model, "safetensors weights", err);
    return vl_error_advise(err, "if its weights are pickles, download them and run vltune-convert-pickle");
}

/* vl_model_folder, for a name on the hub. */
static vl_status model_fetch(const vl_model_options *options, vl_model_files files, char **folder,
                             vl_error *err)
{
    vl_repository_name name = {VL_HUB_MODEL, options->model_name_or_path, options->model_revision,
                               options->cache_dir};
    vl_repository *model = NULL;
    vl_status status = vl_repository_open(&name, &model, err);
    if (status == VL_OK)
        status = fetch_small_files(model, err);
    /* A model that cannot be trained is refused before its weights come. */
    if (status == VL_OK && files == VL_WITH_WEIGHTS)
        status = vl_model_config_read(vl_repository_folder(model), &(vl_model_config){0}, err);
    if (status == VL_OK && files == VL_WITH_WEIGHTS)
        status = fetch_weights(model, err);
    if (status == VL_OK)
        *folder = vl_copy_text(vl_repository_folder(model));
    vl_repository_close(model);
    return status == VL_OK ? VL_OK : vl_error_locate(err, "%s", name.name);
}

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
        return model_fetch(options, files, folder, err);
    if (!vl_is_folder(name))
        return vl_fail(err, VL_BAD_DATA, "%s: no such model folder", name);
    *folder = vl_copy_text(name);
    return VL_OK;
}

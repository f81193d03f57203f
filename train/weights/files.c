#include "train/weights/files.h"

#include "shared/files/files.h"
#include "shared/model/checksum.h"
#include "shared/model/folder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static vl_status explain_absence(const char *folder, const char *stem, bool required, vl_error *err)
{
    vl_strings names = {0};
    vl_status status = vl_folder_list(folder, &names, err);
    const char *pickle_stem = strcmp(stem, "model") == 0 ? "pytorch_model" : stem;
    for (size_t i = 0; i < names.count && status == VL_OK; i++) {
        const char *name = names.items[i];
        if ((vl_starts_with(name, pickle_stem) && vl_ends_with(name, ".bin")) ||
            (required && strcmp(name, "pretrained.pth") == 0))
            status = vl_fail(err, VL_BAD_DATA,
                             "%s/%s: these weights are a pickle, which vltune does not read; "
                             "convert them with vltune-convert-pickle",
                             folder, name);
    }
    if (status == VL_OK && required)
        status =
            vl_fail(err, VL_BAD_DATA, "%s: there is no %s.safetensors, and no index of shards", folder, stem);
    vl_strings_free(&names);
    return status;
}

vl_status vl_weight_files_open(const char *folder, const char *stem, bool required, vl_safetensors **out,
                               vl_error *err)
{
    char *base = vl_path_join(folder, stem);
    char *single = vl_format("%s.safetensors", base), *index = vl_format("%s.index.json", single);
    const char *path = vl_is_file(single) ? single : vl_is_file(index) ? index : NULL;
    *out = NULL;
    vl_status status =
        path ? vl_safetensors_open(path, out, err) : explain_absence(folder, stem, required, err);
    free(base);
    free(single);
    free(index);
    return status;
}

/* Without these, a folder is no model and no adapter. */
static bool is_marker(const char *name)
{
    return strcmp(name, vl_document_name(VL_CONFIG_FILE)) == 0 || strcmp(name, VL_ADAPTER_CONFIG) == 0;
}

static bool is_model_file(const char *name)
{
    for (vl_document document = 0; document < VL_DOCUMENTS; document++)
        if (strcmp(name, vl_document_name(document)) == 0)
            return true;
    return vl_is_one_of(name, vl_text_files) || is_marker(name) || strcmp(name, "model.safetensors") == 0 ||
           strcmp(name, "model.safetensors.index.json") == 0 ||
           strcmp(name, "adapter_model.safetensors") == 0 ||
           (vl_starts_with(name, "model-0") && vl_ends_with(name, ".safetensors"));
}

/* -1 if there is no such file. */
static int64_t size_of(const char *folder, const char *name)
{
    char *path = vl_path_join(folder, name);
    struct stat facts;
    int64_t size = stat(path, &facts) == 0 ? facts.st_size : -1;
    free(path);
    return size;
}

json_t *vl_model_files_describe(const char *folder, uint64_t checksum)
{
    vl_strings names = {0};
    vl_folder_list(folder, &names, &(vl_error){0});
    json_t *sizes = json_object();
    for (size_t i = 0; i < names.count; i++)
        if (is_model_file(names.items[i]))
            json_object_set_new(sizes, names.items[i], json_integer(size_of(folder, names.items[i])));
    vl_strings_free(&names);
    return json_pack("{s:o, s:o}", "checksum", vl_checksum_to_json(checksum), "sizes", sizes);
}

static vl_status verify_file(const char *folder, const char *name, int64_t written_size, vl_error *err)
{
    int64_t size = size_of(folder, name);
    if (size < 0)
        return vl_fail(err, VL_BAD_DATA, "%s/%s is missing", folder, name);
    if (!vl_ends_with(name, ".json"))
        return size < written_size ? vl_fail(err, VL_BAD_DATA, "%s/%s is cut off", folder, name) : VL_OK;
    json_t *content;
    vl_status status = vl_json_read_in(folder, name, &content, err);
    json_decref(content);
    return status;
}

vl_status vl_model_files_verify(const char *folder, json_t *description, vl_error *err)
{
    bool is_adapter = vl_folder_has(folder, VL_ADAPTER_CONFIG);
    json_t *sizes = json_object_get(description, "sizes"), *size;
    const char *name;
    json_object_foreach (sizes, name, size)
        VL_TRY(verify_file(folder, name, json_integer_value(size), err));
    VL_TRY(verify_file(folder, is_adapter ? VL_ADAPTER_CONFIG : vl_document_name(VL_CONFIG_FILE), 0, err));
    vl_safetensors *files;
    VL_TRY(vl_weight_files_open(folder, is_adapter ? "adapter_model" : "model", true, &files, err));
    char *weights = vl_format("the weights in %s", folder);
    vl_status status =
        description ? vl_checksum_verify(files, json_object_get(description, "checksum"), weights, true, err)
                    : VL_OK;
    free(weights);
    vl_safetensors_close(files);
    return status;
}

static bool is_other_than_marker(const char *name)
{
    return !is_marker(name);
}

static bool is_abandoned_staging(const char *name)
{
    return vl_starts_with(name, "export.") && vl_ends_with(name, ".partial");
}

/* Moves the chosen entries to `to`, or removes them if that is NULL. */
static vl_status move_entries(const char *from, const char *to, bool (*chosen)(const char *name),
                              vl_error *err)
{
    vl_strings names = {0};
    vl_status status = vl_folder_list(from, &names, err);
    for (size_t i = 0; i < names.count && status == VL_OK; i++) {
        if (!chosen(names.items[i]))
            continue;
        char *path = vl_path_join(from, names.items[i]),
             *target = to ? vl_path_join(to, names.items[i]) : NULL;
        if (!target)
            status = vl_remove_tree(path, err);
        else if (rename(path, target) != 0)
            status = vl_fail_errno(err, "create", target);
        free(path);
        free(target);
    }
    vl_strings_free(&names);
    return status == VL_OK ? vl_folder_sync(to ? to : from, err) : status;
}

static vl_status replace_model(const char *staging, const char *folder, vl_error *err)
{
    VL_TRY(move_entries(folder, NULL, is_marker, err));
    VL_TRY(move_entries(folder, NULL, is_model_file, err));
    VL_TRY(move_entries(staging, folder, is_other_than_marker, err));
    return move_entries(staging, folder, is_marker, err);
}

vl_status vl_model_files_publish(const char *folder, vl_folder_filler *fill, const void *context,
                                 vl_error *err)
{
    bool exists = vl_is_folder(folder);
    if (exists)
        VL_TRY(move_entries(folder, NULL, is_abandoned_staging, err));
    char *path = exists ? vl_path_join(folder, "export") : vl_copy_text(folder);
    while (vl_ends_with(path, "/"))
        path[strlen(path) - 1] = '\0';
    char *staging = vl_path_partial(path);
    vl_status status = vl_folder_make(staging, err);
    if (status == VL_OK)
        status = fill(context, staging, err);
    if (status == VL_OK)
        status = exists ? replace_model(staging, folder, err) : vl_publish(staging, path, err);
    vl_remove_tree(staging, &(vl_error){0});
    free(staging);
    free(path);
    return status;
}

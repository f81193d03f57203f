#include "shared/model/documents.h"

#include "shared/files/files.h"

const char *vl_document_name(vl_document document)
{
    static const char *const names[VL_DOCUMENTS] = {"config.json", "generation_config.json",
                                                    "processor_config.json", "preprocessor_config.json",
                                                    "video_preprocessor_config.json"};
    return names[document];
}

static vl_status read_folder(const char *folder, vl_model_documents *documents, vl_error *err)
{
    for (vl_document i = 0; i < VL_DOCUMENTS; i++)
        VL_TRY(vl_json_read_in(folder, vl_document_name(i), &documents->files[i], err));
    return VL_OK;
}

static void replace(vl_model_documents *documents, vl_document document, json_t *file)
{
    json_decref(documents->files[document]);
    documents->files[document] = file;
}

static const char *nested_key(bool video)
{
    return video ? "video_processor" : "image_processor";
}

/* NULL too where video only borrows the pictures' settings. */
static json_t *own_settings(const vl_model_documents *documents, bool video)
{
    vl_document holder;
    json_t *settings = vl_documents_processor(documents, video, &holder);
    return video && holder == VL_IMAGE_PROCESSOR_FILE ? NULL : settings;
}

/* The model's settings for a kind of media must not hide the adapter's. Where that has none, they must
 * outlast the file that nests them. */
static void make_way(vl_model_documents *model, const vl_model_documents *adapter, bool video)
{
    bool adapter_has_them = own_settings(adapter, video);
    if (adapter_has_them || adapter->files[VL_PROCESSOR_FILE]) {
        replace(model, video ? VL_VIDEO_PROCESSOR_FILE : VL_IMAGE_PROCESSOR_FILE,
                adapter_has_them ? NULL : json_incref(own_settings(model, video)));
        json_object_del(model->files[VL_PROCESSOR_FILE], nested_key(video));
    }
}

vl_status vl_documents_read(const char *folder, const char *adapter, vl_model_documents *documents,
                            vl_error *err)
{
    VL_TRY(read_folder(folder, documents, err));
    if (!documents->files[VL_CONFIG_FILE] && vl_folder_has(folder, VL_ADAPTER_CONFIG))
        return vl_fail(
            err, VL_BAD_DATA,
            "%s: this is an adapter; give it as --adapter, and its base model as --model_name_or_path",
            folder);
    if (!documents->files[VL_CONFIG_FILE])
        return vl_fail(err, VL_BAD_DATA, "%s: not a model's folder: there is no config.json", folder);
    vl_model_documents own = {0};
    vl_status status = adapter ? read_folder(adapter, &own, err) : VL_OK;
    /* A configuration that was saved during QLoRA describes that run, and not the base model's files. */
    json_object_del(own.files[VL_CONFIG_FILE], "quantization_config");
    make_way(documents, &own, false);
    make_way(documents, &own, true);
    for (vl_document i = 0; i < VL_DOCUMENTS; i++)
        if (own.files[i])
            replace(documents, i, own.files[i]);
    return status;
}

void vl_documents_free(vl_model_documents *documents)
{
    for (vl_document i = 0; i < VL_DOCUMENTS; i++)
        json_decref(documents->files[i]);
    *documents = (vl_model_documents){0};
}

json_t *vl_documents_processor(const vl_model_documents *documents, bool video, vl_document *holder)
{
    json_t *nested = json_object_get(documents->files[VL_PROCESSOR_FILE], nested_key(video));
    vl_document document = json_is_object(nested)                               ? VL_PROCESSOR_FILE
                           : video && documents->files[VL_VIDEO_PROCESSOR_FILE] ? VL_VIDEO_PROCESSOR_FILE
                                                                                : VL_IMAGE_PROCESSOR_FILE;
    if (holder)
        *holder = document;
    return document == VL_PROCESSOR_FILE ? nested : documents->files[document];
}

vl_status vl_documents_write(const vl_model_documents *documents, const char *folder, vl_error *err)
{
    vl_status status = VL_OK;
    for (vl_document i = 0; i < VL_DOCUMENTS && status == VL_OK; i++)
        if (documents->files[i])
            status = vl_json_write_in(folder, vl_document_name(i), documents->files[i], err);
    return status;
}

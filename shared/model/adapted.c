#include "shared/model/adapted.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/hub/repository.h"
#include "shared/model/documents.h"
#include "shared/model/family.h"
#include "shared/model/safetensors.h"
#include "shared/options/catalog.h"
#include "shared/text/chat_files.h"

#include <stdlib.h>
#include <string.h>

/* A relative name began where the training was started, which is often a folder above the adapter. */
static char *find_local(const char *name, const char *adapter)
{
    if (vl_is_folder(name))
        return vl_copy_text(name);
    char *above = realpath(adapter, NULL), *found = NULL;
    for (char *slash; !found && above && (slash = strrchr(above, '/'));) {
        *slash = '\0';
        found = vl_path_join(slash == above ? "/" : above, name);
        if (!vl_folder_has(found, vl_document_name(VL_CONFIG_FILE))) {
            free(found);
            found = NULL;
        }
    }
    free(above);
    return found;
}

/* Unsloth trains on quantised copies, and publishes the whole weights under the same name without its ending.
 */
static char *unquantised_name(const char *name)
{
    static const char *const endings[] = {"-unsloth-bnb-4bit", "-bnb-4bit"};
    for (size_t i = 0; vl_starts_with(name, "unsloth/") && i < VL_COUNT(endings); i++)
        if (vl_ends_with(name, endings[i]))
            return vl_duplicate(name, strlen(name) - strlen(endings[i]));
    return vl_copy_text(name);
}

static vl_status take_base(vl_settings *settings, const json_t *file, vl_error *err)
{
    const char *adapter = settings->model.adapter;
    const char *name = json_string_value(json_object_get(file, "base_model_name_or_path"));
    const char *revision = json_string_value(json_object_get(file, "revision"));
    if (!name || !*name)
        return vl_fail(err, VL_USAGE, "%s names no base model; give it as --model_name_or_path", adapter);
    char *base = find_local(name, adapter);
    if (!base && !vl_is_hub_name(name))
        return vl_fail(err, VL_USAGE,
                       "%s adapts %s, which is not here; give that model as --model_name_or_path", adapter,
                       name);
    base = base ? base : unquantised_name(name);
    vl_log("The base model of %s is %s", adapter, base);
    vl_status status =
        vl_settings_set(settings, vl_option_name(VL_OPTION(model.model_name_or_path)), base, err);
    if (status == VL_OK && revision && vl_ends_with(base, name))
        status =
            vl_settings_presume(settings, vl_option_name(VL_OPTION(model.model_revision)), revision, err);
    free(base);
    return status;
}

vl_status vl_adapter_find_base(vl_settings *settings, vl_error *err)
{
    const char *adapter = settings->model.adapter;
    if (!adapter || settings->model.model_name_or_path || settings->command.preset)
        return VL_OK;
    json_t *file;
    VL_TRY(vl_json_read_in(adapter, VL_ADAPTER_CONFIG, &file, err));
    if (!file)
        return vl_fail(err, VL_BAD_DATA, "%s: not an adapter's folder: there is no " VL_ADAPTER_CONFIG,
                       adapter);
    vl_status status = take_base(settings, file, err);
    json_decref(file);
    return status;
}

/* peft saves resized tables, and no configuration that says so. */
static vl_status adopt_table_rows(const char *adapter, vl_model_config *config, vl_error *err)
{
    char *path = vl_path_join(adapter, "adapter_model.safetensors");
    vl_safetensors *file = NULL;
    vl_status status = vl_is_file(path) ? vl_safetensors_open(path, &file, err) : VL_OK;
    for (size_t i = 0; file && i < vl_safetensors_count(file); i++) {
        const vl_stored_tensor *tensor = vl_safetensors_at(file, i);
        if (strstr(tensor->name, "embed_tokens.") && vl_ends_with(tensor->name, ".weight") &&
            tensor->axes == 2 && tensor->shape[0] > VL_MAX(config->tokens.video, 0) &&
            tensor->shape[0] <= VL_MAX_VOCABULARY)
            config->decoder.vocabulary = config->stored_vocabulary = (int32_t)tensor->shape[0];
    }
    vl_safetensors_close(file);
    free(path);
    return status;
}

/* peft trains a copy of each of its modules_to_save, which parts a tied table's two uses. */
static vl_status adopt_untying(const char *adapter, vl_model_config *config, vl_error *err)
{
    json_t *file;
    VL_TRY(vl_json_read_in(adapter, VL_ADAPTER_CONFIG, &file, err));
    const json_t *saved = json_object_get(file, "modules_to_save");
    bool may_untie = config->decoder.tied_head && !json_is_true(json_object_get(file, "ensure_weight_tying"));
    for (size_t i = 0; may_untie && i < json_array_size(saved); i++) {
        const char *module = json_string_value(json_array_get(saved, i));
        if (module && (vl_ends_with(module, "embed_tokens") || vl_ends_with(module, "lm_head"))) {
            config->decoder.tied_head = false;
            config->untied_from = VL_STORED_EMBEDDING;
        }
    }
    json_decref(file);
    return VL_OK;
}

vl_status vl_adapted_config_read(const char *folder, const char *adapter, vl_model_config *config,
                                 vl_error *err)
{
    VL_TRY(vl_model_config_read(folder, config, err));
    if (!adapter)
        return VL_OK;
    vl_model_config base = *config;
    vl_model_documents documents = {0};
    vl_status status = vl_documents_read(folder, adapter, &documents, err);
    if (status == VL_OK && vl_model_config_parse(&documents, config, err) != VL_OK)
        status = vl_error_locate(err, "%s", adapter);
    vl_documents_free(&documents);
    VL_TRY(status);
    if (config->family != base.family || config->decoder.width != base.decoder.width ||
        config->decoder.layers != base.decoder.layers)
        return vl_fail(err, VL_BAD_DATA,
                       "%s: it adapts a %s model of %d layers and width %d, which %s is not", adapter,
                       config->family->name, config->decoder.layers, config->decoder.width, folder);
    VL_TRY(adopt_untying(adapter, config, err));
    return adopt_table_rows(adapter, config, err);
}

const char *vl_text_folder(const char *folder, const char *adapter)
{
    bool has_tokenizer =
        adapter && (vl_folder_has(adapter, "tokenizer.json") || vl_folder_has(adapter, "tokenizer.model") ||
                    vl_folder_has(adapter, "vocab.json"));
    return has_tokenizer ? adapter : folder;
}

bool vl_has_template_file(const char *folder)
{
    return vl_folder_has(folder, "chat_template.jinja") || vl_folder_has(folder, "chat_template.json");
}

static bool has_processor_template(const char *folder)
{
    json_t *file = NULL;
    vl_json_read_in(folder, vl_document_name(VL_PROCESSOR_FILE), &file, &(vl_error){0});
    bool is_inside = json_is_string(json_object_get(file, "chat_template"));
    json_decref(file);
    return is_inside || vl_has_template_file(folder);
}

static bool has_template(const char *folder)
{
    char *text = NULL;
    bool lacks = vl_chat_template_read(folder, &text, &(vl_error){0}) == VL_OK && !text;
    free(text);
    return !lacks;
}

const char *vl_template_folder(const char *folder, const char *adapter)
{
    if (!adapter || has_processor_template(adapter))
        return adapter ? adapter : folder;
    return has_processor_template(folder) || !has_template(adapter) ? folder : adapter;
}

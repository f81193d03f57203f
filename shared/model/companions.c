#include "shared/model/companions.h"

#include "shared/files/files.h"
#include "shared/model/adapted.h"
#include "shared/model/folder.h"
#include "shared/text/chat_files.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_TEXT_BYTES = 256 * VL_MIB };

/* A tokenizer's vocabulary comes from one folder, since its files must agree on the added tokens. */
static const char *source_of(const char *name, const char *folder, const char *adapter)
{
    if (vl_starts_with(name, "chat_template."))
        return vl_template_folder(folder, adapter);
    const char *text_folder = vl_text_folder(folder, adapter);
    bool is_setting =
        strcmp(name, "tokenizer_config.json") == 0 || strcmp(name, "special_tokens_map.json") == 0;
    bool lacks_settings = !vl_folder_has(text_folder, "tokenizer_config.json");
    return is_setting && lacks_settings && !vl_folder_has(text_folder, name) ? folder : text_folder;
}

static vl_status read_text(const char *folder, const char *name, vl_companions *out, vl_error *err)
{
    if (!vl_folder_has(folder, name))
        return VL_OK;
    char *path = vl_path_join(folder, name);
    vl_text_file file = {name};
    vl_status status = vl_file_read(path, MAX_TEXT_BYTES, &file.content, err);
    VL_PUSH(&out->texts, file);
    free(path);
    return status;
}

vl_status vl_companions_read(const char *folder, const char *adapter, vl_companions *out, vl_error *err)
{
    VL_TRY(vl_documents_read(folder, adapter, &out->documents, err));
    for (const char *const *name = vl_text_files; *name; name++)
        VL_TRY(read_text(source_of(*name, folder, adapter), *name, out, err));
    const char *template_folder = vl_template_folder(folder, adapter);
    out->hold_template =
        vl_has_template_file(template_folder) && template_folder == vl_text_folder(folder, adapter);
    VL_TRY(vl_chat_template_read(folder, &out->base_template, err));
    return vl_chat_template_read(template_folder, &out->chat_template, err);
}

void vl_companions_free(vl_companions *companions)
{
    vl_documents_free(&companions->documents);
    for (size_t i = 0; i < companions->texts.count; i++)
        vl_buffer_free(&companions->texts.items[i].content);
    free(companions->texts.items);
    free(companions->chat_template);
    free(companions->base_template);
    *companions = (vl_companions){0};
}

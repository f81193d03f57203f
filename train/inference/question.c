#include "train/inference/question.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/options/catalog.h"
#include "shared/text/json_text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static vl_status list_media(const vl_strings *paths, json_t *list, vl_error *err)
{
    for (size_t i = 0; i < paths->count; i++) {
        const char *path = paths->items[i];
        bool is_plain = !strchr(path, ':') && !strstr(path, "#page="); /* vltune-prep checks any other */
        if (is_plain && access(path, R_OK) != 0)
            return vl_fail_errno(err, "open", path);
        json_array_append_new(list, vl_json_text(path));
    }
    return VL_OK;
}

static vl_status write_record(const vl_settings *settings, const char *path, vl_error *err)
{
    const char *prompt = settings->command.prompt ? settings->command.prompt : settings->data.default_prompt;
    json_t *record = json_pack("{s:[{s:s, s:o}], s:[], s:[]}", "messages", "role", "user", "content",
                               vl_json_text(prompt ? prompt : ""), "images", "videos");
    vl_status status = list_media(&settings->command.image, json_object_get(record, "images"), err);
    if (status == VL_OK)
        status = list_media(&settings->command.video, json_object_get(record, "videos"), err);
    char *text = json_dumps(record, 0);
    if (status == VL_OK)
        status = vl_file_write(path, text, strlen(text), err);
    free(text);
    json_decref(record);
    return status;
}

/* A --config file or a recipe may name the data of a training run. */
static vl_status replace_data(vl_settings *settings, const char *folder, const char *path, vl_error *err)
{
    static const vl_option_id choosing_data[] = {
        VL_OPTION(data.eval_path), VL_OPTION(data.data_weights),  VL_OPTION(data.val_size),
        VL_OPTION(data.columns),   VL_OPTION(data.on_bad_record), VL_OPTION(service.lmdb),
        VL_OPTION(service.prep),
    };
    if (VL_CHOSEN(settings, data.data_path) || settings->service.lmdb || settings->service.prep.count)
        vl_log("note: the question takes the place of the data");
    for (size_t i = 0; i < VL_COUNT(choosing_data); i++)
        vl_settings_unset(settings, choosing_data[i]);
    VL_TRY(vl_settings_set(settings, "data_path", path, err));
    VL_TRY(vl_settings_set(settings, "data_format", "chat", err));
    VL_TRY(vl_settings_set(settings, "image_folder", ".", err));
    return vl_settings_set(settings, "index_dir", folder, err);
}

vl_status vl_question_write(vl_settings *settings, char **folder, vl_error *err)
{
    char *pattern = vl_path_join(vl_environment("TMPDIR", "/tmp"), "vltune-XXXXXX");
    if (!mkdtemp(pattern)) {
        vl_status status = vl_fail_errno(err, "create", pattern);
        free(pattern);
        return status;
    }
    *folder = pattern;
    char *path = vl_path_join(*folder, "question");
    vl_status status = write_record(settings, path, err);
    if (status == VL_OK)
        status = replace_data(settings, *folder, path, err);
    free(path);
    return status;
}

void vl_question_print(const json_t *text, bool is_whole, size_t *printed)
{
    static const char broken[] = "\xef\xbf\xbd"; /* U+FFFD */
    const char *bytes = json_string_value(text);
    size_t size = json_string_length(text), width = strlen(broken);
    while (!is_whole && size >= width && memcmp(bytes + size - width, broken, width) == 0)
        size -= width;
    vl_buffer fresh = {0};
    if (size > *printed && isatty(STDOUT_FILENO))
        vl_append_printable(&fresh, bytes + *printed, size - *printed);
    else if (size > *printed)
        vl_buffer_append(&fresh, bytes + *printed, size - *printed);
    vl_buffer_append_text(&fresh, is_whole ? "\n" : "");
    fwrite(fresh.data, 1, fresh.size, stdout);
    fflush(stdout);
    *printed = VL_MAX(*printed, size);
    vl_buffer_free(&fresh);
}

#include "shared/model/score_head.h"

#include "shared/files/files.h"
#include "shared/model/documents.h"
#include "shared/model/sections.h"

#include <stdio.h>
#include <string.h>

void vl_score_head_read(vl_fields root, vl_score_head_config *head)
{
    const char *architecture = json_string_value(json_array_get(vl_field(root, "architectures"), 0));
    if (!architecture || !vl_ends_with(architecture, "ForSequenceClassification"))
        return;
    int32_t named = (int32_t)json_object_size(vl_field(root, "id2label"));
    head->outputs = named ? named : vl_field_size(root, "num_labels", 2, VL_MAX_ROWS);
    head->hidden_width = (int32_t)vl_field_integer(root, "mlp_head_hidden_dim", 0, 0, VL_MAX_WIDTH);
    head->dropout = vl_field_number(root, "mlp_head_dropout", 0);
}

void vl_score_head_write(const vl_score_head_config *head, const vl_strings *labels, json_t *file)
{
    const char *architecture = json_string_value(json_array_get(json_object_get(file, "architectures"), 0));
    const char *task = architecture ? strstr(architecture, "For") : NULL;
    json_t *renamed = json_sprintf("%.*sForSequenceClassification", task ? (int)(task - architecture) : 0,
                                   task ? architecture : "");
    json_object_set_new(file, "architectures", json_pack("[o]", renamed));

    bool named = labels && labels->count == (size_t)head->outputs;
    if (named || json_object_size(json_object_get(file, "id2label")) != (size_t)head->outputs) {
        json_t *names = json_object(), *numbers = json_object();
        for (int32_t i = 0; i < head->outputs; i++) {
            char number[16], fallback[32];
            snprintf(number, sizeof number, "%d", i);
            snprintf(fallback, sizeof fallback, "LABEL_%d", i);
            json_object_set_new(names, number, json_string(named ? labels->items[i] : fallback));
            json_object_set_new(numbers, named ? labels->items[i] : fallback, json_integer(i));
        }
        json_object_set_new(file, "id2label", names);
        json_object_set_new(file, "label2id", numbers);
    }
    json_object_set_new(file, "problem_type",
                        json_string(head->outputs == 1 ? "regression" : "single_label_classification"));
    json_object_set_new(file, "mlp_head_hidden_dim", json_integer(head->hidden_width));
    json_object_set_new(file, "mlp_head_dropout", json_real(head->dropout));
}

vl_status vl_score_head_labels(const char *folder, const char *adapter, vl_strings *labels, vl_error *err)
{
    vl_model_documents documents = {0};
    vl_status status = vl_documents_read(folder, adapter, &documents, err);
    const json_t *names = json_object_get(documents.files[VL_CONFIG_FILE], "id2label");
    for (size_t i = 0; i < json_object_size(names) && status == VL_OK; i++) {
        char key[24];
        snprintf(key, sizeof key, "%zu", i);
        const char *name = json_string_value(json_object_get(names, key));
        if (name)
            vl_strings_add(labels, name);
        else
            status = vl_fail(err, VL_BAD_DATA, "%s/config.json: id2label has no name for class %zu",
                             adapter && vl_folder_has(adapter, "config.json") ? adapter : folder, i);
    }
    vl_documents_free(&documents);
    return status;
}

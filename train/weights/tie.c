#include "train/weights/tie.h"

#include "train/weights/files.h"
#include "train/weights/names.h"

#include <string.h>

vl_status vl_head_repeats_table(const vl_stored_tensor *head, const vl_stored_tensor *table, bool *repeats,
                                vl_error *err)
{
    enum { BATCH = 4096 };
    int64_t elements = vl_stored_elements(table);
    *repeats = vl_stored_elements(head) == elements;
    for (int64_t first = 0; *repeats && first < elements; first += BATCH) {
        float head_values[BATCH], table_values[BATCH];
        int64_t count = VL_MIN(BATCH, elements - first);
        VL_TRY(vl_stored_read(head, first, count, head_values, VL_F32, err));
        VL_TRY(vl_stored_read(table, first, count, table_values, VL_F32, err));
        *repeats = memcmp(head_values, table_values, (size_t)count * sizeof(float)) == 0;
    }
    return VL_OK;
}

static const vl_stored_tensor *find_tensor(const vl_safetensors *files, bool (*is_wanted)(const char *name))
{
    for (size_t i = 0; files && i < vl_safetensors_count(files); i++)
        if (is_wanted(vl_safetensors_at(files, i)->name))
            return vl_safetensors_at(files, i);
    return NULL;
}

vl_status vl_tie_settle(const char *folder, vl_model_config *config, vl_error *err)
{
    if (!config->decoder.tied_only_inside)
        return VL_OK;
    vl_safetensors *files;
    VL_TRY(vl_weight_files_open(folder, "model", false, &files, err));
    const vl_stored_tensor *head = find_tensor(files, vl_is_head_name);
    const vl_stored_tensor *table = find_tensor(files, vl_is_embedding_name);
    bool tied = !head;
    vl_status status = VL_OK;
    if (head && table && config->decoder.heeds_inner_tie)
        status = vl_head_repeats_table(head, table, &tied, err);
    if (!tied) {
        config->decoder.tied_head = false;
        config->untied_from = VL_NOT_UNTIED;
    }
    vl_safetensors_close(files);
    return status;
}

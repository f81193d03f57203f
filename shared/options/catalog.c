#include "shared/options/catalog.h"

#include <string.h>

static const vl_catalog_group groups[] = {
    {&vl_command_group, VL_COMMAND_OPTIONS, offsetof(vl_settings, command)},
    {&vl_model_group, VL_MODEL_OPTIONS, offsetof(vl_settings, model)},
    {&vl_data_group, VL_DATA_OPTIONS, offsetof(vl_settings, data)},
    {&vl_olmocr_group, VL_DATA_OPTIONS, offsetof(vl_settings, data.olmocr)},
    {&vl_llama_factory_group, VL_DATA_OPTIONS, offsetof(vl_settings, data.llama_factory)},
    {&vl_ms_swift_group, VL_DATA_OPTIONS, offsetof(vl_settings, data.ms_swift)},
    {&vl_streaming_vlm_group, VL_DATA_OPTIONS, offsetof(vl_settings, data.streaming_vlm)},
    {&vl_training_group, VL_TRAINING_OPTIONS, offsetof(vl_settings, training)},
    {&vl_tuning_group, VL_TUNING_OPTIONS, offsetof(vl_settings, tuning)},
    {&vl_feedback_group, VL_TUNING_OPTIONS, offsetof(vl_settings, tuning.feedback)},
    {&vl_preference_group, VL_TUNING_OPTIONS, offsetof(vl_settings, tuning.preferences)},
    {&vl_reward_group, VL_TUNING_OPTIONS, offsetof(vl_settings, tuning.rewards)},
    {&vl_service_group, VL_SERVICE_OPTIONS, offsetof(vl_settings, service)},
};

vl_catalog_entry vl_catalog_at(size_t index)
{
    VL_ASSERT(index < VL_MAX_OPTIONS);
    for (size_t i = 0, first = 0; i < VL_COUNT(groups); first += groups[i++].group->count)
        if (index - first < groups[i].group->count)
            return (vl_catalog_entry){&groups[i].group->rows[index - first], &groups[i], index};
    return (vl_catalog_entry){0};
}

vl_catalog_entry vl_catalog_of(vl_option_id option)
{
    for (size_t i = 0;; i++) {
        vl_catalog_entry entry = vl_catalog_at(i);
        VL_ASSERT(entry.row);
        if (entry.row->type != VL_UNUSED && entry.home->offset + entry.row->offset == option)
            return entry;
    }
}

int vl_alternative_index(const char *list, const char *word)
{
    size_t size = strlen(word);
    for (int index = 0; list; index++) {
        const char *end = strchrnul(list, '|');
        if ((size_t)(end - list) == size && strncasecmp(list, word, size) == 0)
            return index;
        list = *end ? end + 1 : NULL;
    }
    return -1;
}

vl_catalog_entry vl_catalog_find(const char *name)
{
    for (size_t i = 0;; i++) {
        vl_catalog_entry entry = vl_catalog_at(i);
        if (!entry.row || strcmp(entry.row->name, name) == 0 ||
            vl_alternative_index(entry.row->aliases, name) >= 0)
            return entry;
    }
}

void *vl_catalog_field(const vl_settings *settings, vl_catalog_entry entry)
{
    return (char *)settings + entry.home->offset + entry.row->offset;
}

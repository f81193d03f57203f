#include "train/report/means.h"

#include "shared/base/memory.h"
#include "shared/files/json.h"

#include <stdlib.h>

static double number_at(const json_t *pair, size_t index)
{
    return json_number_value(json_array_get(pair, index));
}

void vl_means_add(json_t *means, json_t *values, double weight)
{
    const char *name;
    json_t *value;
    json_object_foreach (values, name, value) {
        const json_t *pair = json_object_get(means, name);
        json_object_set_new(means, name,
                            json_pack("[ff]", number_at(pair, 0) + weight * json_number_value(value),
                                      number_at(pair, 1) + (json_is_number(value) ? weight : 0)));
    }
}

void vl_means_report(json_t *means, const char *prefix, json_t *entry)
{
    const char *name;
    json_t *pair;
    json_object_foreach (means, name, pair) {
        char *key = vl_format("%s%s", prefix, name);
        if (!json_object_get(entry, key))
            json_object_set_new(entry, key, vl_json_number(number_at(pair, 0) / number_at(pair, 1)));
        free(key);
    }
}

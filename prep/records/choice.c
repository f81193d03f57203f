#include "prep/records/choice.h"

#include <string.h>

static const char *name_of(const void *row)
{
    return *(const char *const *)row;
}

const void *vl_choose(const char *option, const char *name, const void *const *rows, size_t count,
                      vl_error *err)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(name_of(rows[i]), name) == 0)
            return rows[i];
    vl_buffer names = {0};
    for (size_t i = 0; i < count; i++)
        vl_buffer_printf(&names, "%s%s", i ? ", " : "", name_of(rows[i]));
    vl_error_set(err, VL_USAGE, "--%s %s is unknown; choose from %s", option, name, names.data);
    vl_buffer_free(&names);
    return NULL;
}

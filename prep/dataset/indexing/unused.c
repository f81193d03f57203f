#include "prep/dataset/indexing/unused.h"

#include "shared/base/log.h"

enum { COUNTED = 1000, LISTED = 50 };

void vl_unused_add(json_t *counts, const vl_strings *names)
{
    for (size_t i = 0; i < names->count; i++) {
        json_t *count = json_object_get(counts, names->items[i]);
        if (count)
            json_integer_set(count, json_integer_value(count) + 1);
        else if (json_object_size(counts) < COUNTED)
            json_object_set_new(counts, names->items[i], json_integer(1));
    }
}

static void note_fields(json_t *counts, vl_summary *summary)
{
    vl_buffer line = {0};
    size_t listed = 0;
    const char *name;
    json_t *count;
    json_object_foreach (counts, name, count)
        if (listed++ < LISTED)
            vl_buffer_printf(&line, "%s %.80s (%" JSON_INTEGER_FORMAT " record%s)",
                             line.size ? "," : "unused fields:", name, json_integer_value(count),
                             vl_plural(json_integer_value(count)));
    if (listed > LISTED)
        vl_buffer_append_text(&line, ", and more");
    if (listed)
        vl_strings_take(&summary->notes, line.data);
}

void vl_unused_describe(json_t *counts, const vl_records *records, vl_summary *summary)
{
    note_fields(counts, summary);
    uint64_t bit = 1;
    for (void *at = json_object_iter(records->columns); at;
         at = json_object_iter_next(records->columns, at), bit <<= 1)
        if (!(records->columns_met & bit))
            vl_strings_take(
                &summary->warnings,
                vl_format("--columns renames \"%.80s\", which no record has; the data's name comes first",
                          json_object_iter_key(at)));
}

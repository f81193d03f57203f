#include "shared/text/jinja/value.h"

#include "shared/text/jinja/text.h"

const char *jinja_kind_name(jinja_value value)
{
    static const char *const names[] = {
        "an undefined value", "none",   "a boolean",   "an integer", "a float",
        "a string",           "a list", "a tuple",     "a range",    "a dict's view",
        "a generator",        "a dict", "a namespace", "a loop",     "a macro",
        "a function",
    };
    return names[value.kind];
}

void jinja_refuse(jinja_run *run, const char *verb, jinja_value value)
{
    if (value.kind == JINJA_UNDEFINED)
        jinja_fail(run, "'%.*s' is undefined", jinja_shown(value), value.text);
    jinja_fail(run, "cannot %s %s", verb, jinja_kind_name(value));
}

int64_t jinja_need_integer(jinja_run *run, jinja_value value)
{
    if (!jinja_is_integer(value))
        jinja_refuse(run, "take an integer from", value);
    return value.integer;
}

jinja_value jinja_need_string(jinja_run *run, jinja_value value)
{
    if (value.kind != JINJA_STRING)
        jinja_refuse(run, "take a string from", value);
    return value;
}

jinja_value jinja_collection(jinja_run *run, jinja_kind kind)
{
    jinja_list *list = jinja_allocate(run, 1, sizeof *list);
    *list = (jinja_list){0};
    return (jinja_value){.kind = (uint8_t)kind, .list = list};
}

void jinja_append(jinja_run *run, jinja_value collection, jinja_value item)
{
    JINJA_PUSH(run, collection.list, item);
}

jinja_value *jinja_lookup(jinja_run *run, jinja_value dict, jinja_value key)
{
    if (key.kind == JINJA_LIST || key.kind == JINJA_DICT)
        jinja_refuse(run, "make a key of", key);
    jinja_spend_steps(run, dict.list->count / 8);
    for (size_t i = 0; i < dict.list->count; i += 2)
        if (jinja_equal(run, dict.list->items[i], key))
            return &dict.list->items[i + 1];
    return NULL;
}

void jinja_store(jinja_run *run, jinja_value dict, jinja_value key, jinja_value value)
{
    jinja_value *stored = jinja_lookup(run, dict, key);
    if (stored) {
        *stored = value;
        return;
    }
    jinja_append(run, dict, key);
    jinja_append(run, dict, value);
}

jinja_value jinja_pairs(jinja_run *run, jinja_value dict, jinja_kind kind)
{
    jinja_value pairs = jinja_collection(run, kind);
    for (size_t i = 0; i < dict.list->count; i += 2) {
        jinja_value pair = jinja_collection(run, JINJA_TUPLE);
        *pair.list = (jinja_list){&dict.list->items[i], 2, 2};
        jinja_append(run, pairs, pair);
    }
    return pairs;
}

jinja_list jinja_items(jinja_run *run, jinja_value value)
{
    jinja_list items = {0};
    if (!jinja_is_iterable(value))
        jinja_refuse(run, "loop over", value);
    if (value.kind == JINJA_STRING) {
        for (size_t at = 0, next; at < value.size; at = next) {
            next = jinja_next(value, at);
            JINJA_PUSH(run, &items, jinja_part(value, at, next));
        }
    } else if (value.kind == JINJA_DICT) {
        for (size_t i = 0; i < value.list->count; i += 2)
            JINJA_PUSH(run, &items, value.list->items[i]);
    } else if (value.kind != JINJA_UNDEFINED) {
        items = *value.list;
        if (value.kind == JINJA_GENERATOR)
            *value.list = (jinja_list){0};
    }
    jinja_spend_steps(run, items.count);
    return items;
}

size_t jinja_length(jinja_run *run, jinja_value value)
{
    if (value.kind == JINJA_UNDEFINED)
        return 0;
    if (value.kind == JINJA_LOOP)
        return value.loop->items.count;
    if (!jinja_is_iterable(value) || value.kind == JINJA_GENERATOR)
        jinja_refuse(run, "take the length of", value);
    if (value.kind != JINJA_STRING)
        return value.list->count / (value.kind == JINJA_DICT ? 2 : 1);
    size_t length = 0;
    jinja_spend_bytes(run, value.size);
    for (size_t at = 0; at < value.size; at++)
        length += !jinja_continues(value.text[at]);
    return length;
}

bool jinja_truth(jinja_value value)
{
    if (value.kind <= JINJA_NONE)
        return false;
    if (jinja_is_number(value))
        return jinja_as_real(value) != 0;
    if (value.kind == JINJA_STRING)
        return value.size > 0;
    return value.kind > JINJA_DICT || value.kind == JINJA_GENERATOR || value.list->count > 0;
}

static size_t equal_items(jinja_run *run, const jinja_list *first, const jinja_list *second)
{
    size_t count = 0;
    jinja_enter(run);
    for (; count < VL_MIN(first->count, second->count); count++) {
        jinja_spend_steps(run, 1);
        if (!jinja_equal(run, first->items[count], second->items[count]))
            break;
    }
    jinja_leave(run);
    return count;
}

static bool equal_dicts(jinja_run *run, jinja_value first, jinja_value second)
{
    bool equal = first.list->count == second.list->count;
    jinja_enter(run);
    for (size_t i = 0; equal && i < first.list->count; i += 2) {
        const jinja_value *other = jinja_lookup(run, second, first.list->items[i]);
        equal = other && jinja_equal(run, first.list->items[i + 1], *other);
    }
    jinja_leave(run);
    return equal;
}

static int compare_bytes(jinja_run *run, jinja_value first, jinja_value second)
{
    size_t size = VL_MIN(first.size, second.size);
    jinja_spend_bytes(run, size / 8);
    int order = memcmp(first.text, second.text, size);
    return order ? order : (first.size > size) - (second.size > size);
}

bool jinja_equal(jinja_run *run, jinja_value first, jinja_value second)
{
    if (first.kind == JINJA_STRING)
        return second.kind == JINJA_STRING && first.size == second.size && !compare_bytes(run, first, second);
    if (jinja_is_integer(first) && jinja_is_integer(second))
        return first.integer == second.integer;
    if (jinja_is_number(first) && jinja_is_number(second))
        return jinja_as_real(first) == jinja_as_real(second);
    if (first.kind != second.kind)
        return false;
    if (first.kind <= JINJA_NONE)
        return true;
    if (first.kind == JINJA_DICT)
        return equal_dicts(run, first, second);
    if (first.kind <= JINJA_VIEW)
        return first.list->count == second.list->count &&
               equal_items(run, first.list, second.list) == first.list->count;
    return first.list == second.list;
}

bool jinja_less(jinja_run *run, jinja_value first, jinja_value second)
{
    if (jinja_is_integer(first) && jinja_is_integer(second))
        return first.integer < second.integer;
    if (jinja_is_number(first) && jinja_is_number(second))
        return jinja_as_real(first) < jinja_as_real(second);
    if (first.kind != second.kind || first.kind < JINJA_STRING || first.kind > JINJA_TUPLE)
        jinja_fail(run, "cannot order %s and %s", jinja_kind_name(first), jinja_kind_name(second));
    if (first.kind == JINJA_STRING)
        return compare_bytes(run, first, second) < 0;
    size_t same = equal_items(run, first.list, second.list);
    if (same == first.list->count || same == second.list->count)
        return first.list->count < second.list->count;
    jinja_enter(run);
    bool less = jinja_less(run, first.list->items[same], second.list->items[same]);
    jinja_leave(run);
    return less;
}

bool jinja_contains(jinja_run *run, jinja_value whole, jinja_value part)
{
    if (whole.kind == JINJA_STRING)
        return jinja_find(run, whole, jinja_need_string(run, part), 0) != JINJA_ABSENT;
    if (whole.kind == JINJA_DICT)
        return jinja_lookup(run, whole, part) != NULL;
    jinja_list items = jinja_items(run, whole);
    for (size_t i = 0; i < items.count; i++)
        if (jinja_equal(run, items.items[i], part))
            return true;
    return false;
}

/* A merge sort, since a comparison may fail, and qsort() would then lose its memory. */
jinja_value jinja_sorted(jinja_run *run, jinja_list items, jinja_list keys, bool descending)
{
    size_t count = items.count;
    size_t *order = jinja_allocate(run, count, sizeof *order),
           *merged = jinja_allocate(run, count, sizeof *order);
    for (size_t i = 0; i < count; i++)
        order[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        jinja_spend_steps(run, count);
        for (size_t first = 0; first < count; first += 2 * width) {
            size_t middle = VL_MIN(first + width, count), end = VL_MIN(middle + width, count);
            for (size_t at = first, left = first, right = middle; at < end; at++) {
                bool takes_right =
                    left == middle ||
                    (right < end && jinja_less(run, keys.items[order[descending ? left : right]],
                                               keys.items[order[descending ? right : left]]));
                merged[at] = order[takes_right ? right++ : left++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    jinja_value sorted = jinja_collection(run, JINJA_LIST);
    for (size_t i = 0; i < count; i++)
        jinja_append(run, sorted, items.items[order[i]]);
    return sorted;
}

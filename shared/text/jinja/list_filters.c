/* Filters of lists, dicts and whatever else a loop can read. */
#include "shared/text/jinja/builtins.h"
#include "shared/text/jinja/operators.h"
#include "shared/text/jinja/text.h"

static jinja_value collection_of(jinja_run *run, jinja_kind kind, jinja_list items)
{
    jinja_value collection = jinja_collection(run, kind);
    *collection.list = items;
    return collection;
}

/* Follows a path such as "function.name" or "content.0". None leads to the item itself. */
static jinja_value follow(jinja_run *run, jinja_value item, jinja_value path)
{
    if (path.kind != JINJA_STRING)
        return path.kind == JINJA_NONE ? item : jinja_subscript(run, item, path);
    for (size_t first = 0, end; first <= path.size; first = end + 1) {
        end = jinja_find(run, path, jinja_string("."), first);
        end = VL_MIN(end, path.size);
        size_t at = first;
        int64_t number = 0;
        for (; at < end && path.text[at] >= '0' && path.text[at] <= '9' && number < INT32_MAX; at++)
            number = number * 10 + path.text[at] - '0';
        jinja_spend_steps(run, 1);
        item = jinja_subscript(
            run, item, at == end && at > first ? jinja_integer(number) : jinja_part(path, first, end));
    }
    return item;
}

static jinja_list keys_of(jinja_run *run, jinja_list items, jinja_value path, bool minds_case)
{
    jinja_list keys = {0};
    for (size_t i = 0; i < items.count; i++) {
        jinja_value key = follow(run, items.items[i], path);
        if (key.kind == JINJA_STRING && !minds_case)
            key = jinja_recase(run, key, JINJA_LOWER);
        JINJA_PUSH(run, &keys, key);
    }
    return keys;
}

/* By the arguments `case_sensitive` and `attribute`, from this place on. */
static jinja_list comparison_keys(jinja_call *call, jinja_list items, size_t place)
{
    bool minds_case = jinja_switch(call, place, "case_sensitive");
    return keys_of(call->run, items, jinja_optional(call, place + 1, "attribute", JINJA_NULL), minds_case);
}

static jinja_list attributes(jinja_call *call, size_t place)
{
    jinja_value path = jinja_optional(call, place, "attribute", JINJA_NULL);
    return keys_of(call->run, jinja_items(call->run, call->self), path, true);
}

static jinja_value length(jinja_call *call)
{
    return jinja_integer((int64_t)jinja_length(call->run, call->self));
}

static jinja_value to_list(jinja_call *call)
{
    return collection_of(call->run, JINJA_LIST, jinja_items(call->run, call->self));
}

static jinja_value first(jinja_call *call)
{
    jinja_value self = call->self;
    if (self.kind == JINJA_STRING)
        self.size = jinja_place(call->run, self, 1);
    jinja_list items = jinja_items(call->run, self);
    if (!items.count)
        return jinja_undefined("the first item");
    if (self.kind == JINJA_GENERATOR)
        *self.list = (jinja_list){items.items + 1, items.count - 1};
    return items.items[0];
}

static jinja_value last(jinja_call *call)
{
    jinja_value self = call->self;
    if (self.kind == JINJA_STRING && self.size)
        return jinja_part(self, jinja_previous(self, self.size), self.size);
    jinja_list items = jinja_items(call->run, self);
    return items.count ? items.items[items.count - 1] : jinja_undefined("the last item");
}

static jinja_value reverse(jinja_call *call)
{
    bool is_text = call->self.kind == JINJA_STRING;
    jinja_value reversed = jinja_slice(call->run, is_text ? call->self : to_list(call), JINJA_NULL,
                                       JINJA_NULL, jinja_integer(-1));
    if (!is_text && call->self.kind != JINJA_GENERATOR)
        reversed.kind = JINJA_GENERATOR;
    return reversed;
}

static jinja_value join(jinja_call *call)
{
    jinja_value separator = jinja_str(call->run, jinja_optional(call, 0, "d", jinja_string("")));
    return jinja_join(call->run, attributes(call, 1), separator);
}

static jinja_value sum(jinja_call *call)
{
    jinja_list items = attributes(call, 0);
    jinja_value total = jinja_optional(call, 1, "start", jinja_integer(0));
    for (size_t i = 0; i < items.count; i++)
        total = jinja_operate(call->run, JINJA_ADD, total, items.items[i]);
    return total;
}

static jinja_value extreme(jinja_call *call)
{
    jinja_list items = jinja_items(call->run, call->self), keys = comparison_keys(call, items, 0);
    size_t best = 0;
    for (size_t i = 1; i < keys.count; i++)
        if (jinja_truth(
                jinja_operate(call->run, (jinja_operator)call->variant, keys.items[i], keys.items[best])))
            best = i;
    return items.count ? items.items[best] : jinja_undefined("the extreme of no items");
}

static jinja_value sort(jinja_call *call)
{
    jinja_list items = jinja_items(call->run, call->self), keys = comparison_keys(call, items, 1);
    for (size_t i = 0; i < keys.count; i++) { /* as lists, equal keys need no order */
        jinja_value key = jinja_collection(call->run, JINJA_LIST);
        jinja_append(call->run, key, keys.items[i]);
        keys.items[i] = key;
    }
    return jinja_sorted(call->run, items, keys, jinja_switch(call, 0, "reverse"));
}

static jinja_value unique(jinja_call *call)
{
    jinja_run *run = call->run;
    jinja_list items = jinja_items(run, call->self), keys = comparison_keys(call, items, 0);
    jinja_value seen = jinja_collection(run, JINJA_DICT), kept = jinja_collection(run, JINJA_GENERATOR);
    for (size_t i = 0; i < keys.count; i++) {
        if (!jinja_lookup(run, seen, keys.items[i]))
            jinja_append(run, kept, items.items[i]);
        jinja_store(run, seen, keys.items[i], JINJA_NULL);
    }
    return kept;
}

static jinja_value pairs(jinja_call *call)
{
    if (call->self.kind == JINJA_UNDEFINED)
        return jinja_collection(call->run, JINJA_GENERATOR);
    if (call->self.kind != JINJA_DICT)
        jinja_refuse(call->run, "take the items of", call->self);
    return jinja_pairs(call->run, call->self, JINJA_GENERATOR);
}

static jinja_value sort_dict(jinja_call *call)
{
    jinja_list items = jinja_items(call->run, pairs(call));
    bool minds_case = jinja_switch(call, 0, "case_sensitive");
    bool by_value = jinja_is_word(jinja_optional(call, 1, "by", JINJA_NULL), "value");
    return jinja_sorted(call->run, items, keys_of(call->run, items, jinja_integer(by_value), minds_case),
                        jinja_switch(call, 2, "reverse"));
}

static jinja_value group(jinja_call *call)
{
    jinja_run *run = call->run;
    jinja_value path = jinja_required(call, 0, "attribute"), groups = jinja_collection(run, JINJA_LIST);
    bool minds_case = jinja_switch(call, 2, "case_sensitive");
    jinja_list items = jinja_items(run, call->self);
    items = *jinja_sorted(run, items, keys_of(run, items, path, minds_case), false).list;
    jinja_list keys = keys_of(run, items, path, minds_case);
    for (size_t start = 0, end = 1; start < keys.count; start = end++) {
        while (end < keys.count && jinja_equal(run, keys.items[start], keys.items[end]))
            end++;
        jinja_value pair = jinja_collection(run, JINJA_TUPLE);
        jinja_append(run, pair, follow(run, items.items[start], path));
        jinja_append(run, pair,
                     collection_of(run, JINJA_LIST, (jinja_list){items.items + start, end - start}));
        jinja_append(run, groups, pair);
    }
    return groups;
}

static jinja_value batch(jinja_call *call)
{
    jinja_run *run = call->run;
    size_t size = (size_t)jinja_need_integer(run, jinja_required(call, 0, "linecount"));
    jinja_value fill = jinja_optional(call, 1, "fill_with", JINJA_NULL), row = {0};
    jinja_value rows = jinja_collection(run, JINJA_GENERATOR);
    jinja_list items = jinja_items(run, call->self);
    for (size_t i = 0; i < items.count; i++) {
        if (!i || row.list->count == size) {
            row = jinja_collection(run, JINJA_LIST);
            jinja_append(run, rows, row);
        }
        jinja_append(run, row, items.items[i]);
    }
    while (items.count && fill.kind != JINJA_NONE && row.list->count < size)
        jinja_append(run, row, fill);
    return rows;
}

/* Applies a filter or test to an item, with the call's arguments from this place on. */
static jinja_value apply_to(const jinja_builtin *builtin, jinja_value item, const jinja_call *call,
                            size_t place)
{
    jinja_list rest = {call->positional.items + place, call->positional.count - place};
    return jinja_apply(builtin, (jinja_call){call->run, item, rest, call->named});
}

static jinja_list items_unless_false(jinja_call *call)
{
    return jinja_truth(call->self) ? jinja_items(call->run, call->self) : (jinja_list){0};
}

static jinja_value map(jinja_call *call)
{
    jinja_run *run = call->run;
    jinja_list items = items_unless_false(call);
    jinja_value results = jinja_collection(run, JINJA_GENERATOR);
    jinja_value name = jinja_required(call, 0, "attribute");
    const jinja_builtin *filter = NULL;
    if (call->positional.count)
        filter = jinja_need(run, jinja_find_filter(jinja_need_string(run, name)), "filter", name);
    jinja_value fallback = jinja_optional(call, SIZE_MAX, "default", JINJA_NULL);
    for (size_t i = 0; i < items.count; i++) {
        jinja_value result =
            filter ? apply_to(filter, items.items[i], call, 1) : follow(run, items.items[i], name);
        bool lacks = !filter && result.kind == JINJA_UNDEFINED && fallback.kind != JINJA_NONE;
        jinja_append(run, results, lacks ? fallback : result);
    }
    return results;
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static jinja_value choose(jinja_call *call)
{
    jinja_run *run = call->run;
    size_t place = call->variant & BY_ATTRIBUTE ? 1 : 0;
    jinja_value path = place ? jinja_required(call, 0, "attribute") : JINJA_NULL;
    const jinja_builtin *test = NULL;
    if (call->positional.count > place) {
        jinja_value name = jinja_need_string(run, call->positional.items[place]);
        test = jinja_need(run, jinja_find_in(jinja_tests, name), "test", name);
    }
    jinja_list items = items_unless_false(call);
    jinja_value kept = jinja_collection(run, JINJA_GENERATOR);
    for (size_t i = 0; i < items.count; i++) {
        jinja_value tested = follow(run, items.items[i], path);
        if (jinja_truth(test ? apply_to(test, tested, call, place + 1) : tested) ==
            !(call->variant & REJECTS))
            jinja_append(run, kept, items.items[i]);
    }
    return kept;
}

const jinja_builtin jinja_list_filters[] = {
    {"batch", batch, 2},
    {"count", length},
    {"dictsort", sort_dict, 3},
    {"first", first},
    {"groupby", group, 1},
    {"items", pairs},
    {"join", join, 2},
    {"last", last},
    {"length", length},
    {"list", to_list},
    {"map", map, JINJA_ANY_ARGUMENTS},
    {"max", extreme, 2, JINJA_GREATER},
    {"min", extreme, 2, JINJA_LESS},
    {"reject", choose, JINJA_ANY_ARGUMENTS, REJECTS},
    {"rejectattr", choose, JINJA_ANY_ARGUMENTS, REJECTS | BY_ATTRIBUTE},
    {"reverse", reverse},
    {"select", choose, JINJA_ANY_ARGUMENTS},
    {"selectattr", choose, JINJA_ANY_ARGUMENTS, BY_ATTRIBUTE},
    {"sort", sort, 3},
    {"sum", sum, 2},
    {"unique", unique, 2},
    {0},
};

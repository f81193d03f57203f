#include "shared/text/jinja/builtins.h"

#include "shared/text/jinja/text.h"

const jinja_builtin *jinja_find_in(const jinja_builtin *table, jinja_value name)
{
    for (; name.size && table->name; table++)
        if (table->name[0] == name.text[0] && jinja_is_word(name, table->name))
            return table;
    return NULL;
}

const jinja_builtin *jinja_find_filter(jinja_value name)
{
    const jinja_builtin *filter = jinja_find_in(jinja_text_filters, name);
    return filter ? filter : jinja_find_in(jinja_list_filters, name);
}

const jinja_builtin *jinja_find_method(jinja_value self, jinja_value name)
{
    const jinja_builtin *table = self.kind == JINJA_STRING ? jinja_string_methods
                                 : self.kind == JINJA_DICT ? jinja_dict_methods
                                 : self.kind == JINJA_LOOP ? jinja_loop_methods
                                 : jinja_is_indexed(self)  ? jinja_list_methods
                                                           : NULL;
    return table ? jinja_find_in(table, name) : NULL;
}

const jinja_builtin *jinja_need(jinja_run *run, const jinja_builtin *builtin, const char *what,
                                jinja_value name)
{
    if (!builtin)
        jinja_fail(run, "the %s '%.*s' is not supported", what, jinja_shown(name), name.text);
    return builtin;
}

jinja_value jinja_apply(const jinja_builtin *builtin, jinja_call call)
{
    bool takes_any = builtin->most_arguments == JINJA_ANY_ARGUMENTS;
    if (!takes_any && call.positional.count > (size_t)builtin->most_arguments)
        jinja_fail(call.run, "%s takes at most %d arguments", builtin->name, builtin->most_arguments);
    call.variant = builtin->variant;
    call.named_used = 0;
    jinja_enter(call.run);
    jinja_value result = builtin->call(&call);
    jinja_leave(call.run);
    if (!takes_any && 2 * call.named_used < call.named.list->count)
        jinja_fail(call.run, "%s got an argument by a name that it does not take", builtin->name);
    return result;
}

static const jinja_value *find_argument(jinja_call *call, size_t place, const char *name)
{
    if (place < call->positional.count)
        return &call->positional.items[place];
    const jinja_value *named = jinja_lookup(call->run, call->named, jinja_string(name));
    call->named_used += named != NULL;
    return named;
}

jinja_value jinja_optional(jinja_call *call, size_t place, const char *name, jinja_value fallback)
{
    const jinja_value *given = find_argument(call, place, name);
    return given ? *given : fallback;
}

jinja_value jinja_required(jinja_call *call, size_t place, const char *name)
{
    const jinja_value *given = find_argument(call, place, name);
    if (!given)
        jinja_fail(call->run, "the argument '%s' is missing", name);
    return *given;
}

bool jinja_switch(jinja_call *call, size_t place, const char *name)
{
    return jinja_truth(jinja_optional(call, place, name, JINJA_NULL));
}

int64_t jinja_count(jinja_call *call, size_t place, const char *name, int64_t fallback)
{
    jinja_value given = jinja_optional(call, place, name, JINJA_NULL);
    return given.kind == JINJA_NONE ? fallback : jinja_need_integer(call->run, given);
}

jinja_value jinja_join(jinja_run *run, jinja_list items, jinja_value separator)
{
    jinja_text out = {run};
    for (size_t i = 0; i < items.count; i++) {
        if (i)
            jinja_write(&out, separator);
        jinja_write(&out, jinja_str(run, items.items[i]));
    }
    return jinja_finish(&out);
}

/* Functions */

static jinja_value make_range(jinja_call *call)
{
    enum { LONGEST = 100000 }; /* as in Jinja's sandbox */
    jinja_run *run = call->run;
    int64_t at = jinja_need_integer(run, jinja_required(call, 0, "stop"));
    int64_t stop = jinja_count(call, 1, "", at), step = jinja_count(call, 2, "", 1);
    if (!step)
        jinja_fail(run, "a range's step cannot be zero");
    jinja_value range = jinja_collection(run, JINJA_RANGE);
    for (at = call->positional.count > 1 ? at : 0; step > 0 ? at < stop : at > stop;) {
        if (range.list->count == LONGEST)
            jinja_fail(run, "a range may have at most %d items", LONGEST);
        jinja_append(run, range, jinja_integer(at));
        if (__builtin_add_overflow(at, step, &at))
            break;
    }
    return range;
}

static void store_pairs(jinja_run *run, jinja_value dict, jinja_value from)
{
    jinja_list pairs = jinja_items(run, from.kind == JINJA_DICT ? jinja_pairs(run, from, JINJA_LIST) : from);
    for (size_t i = 0; i < pairs.count; i++) {
        jinja_list pair = jinja_items(run, pairs.items[i]);
        if (pair.count != 2)
            jinja_fail(run, "a dict is made of pairs");
        jinja_store(run, dict, pair.items[0], pair.items[1]);
    }
}

static jinja_value make_dict(jinja_call *call)
{
    jinja_value dict = jinja_collection(call->run, (jinja_kind)call->variant);
    for (size_t i = 0; i < call->positional.count; i++)
        store_pairs(call->run, dict, call->positional.items[i]);
    store_pairs(call->run, dict, call->named);
    return dict;
}

static jinja_value raise_exception(jinja_call *call)
{
    jinja_value message = jinja_str(call->run, jinja_required(call, 0, "message"));
    call->run->was_refused = true;
    jinja_fail(call->run, "it refuses the chat: %.*s", jinja_shown(message), message.text);
}

static jinja_value strftime_now(jinja_call *call)
{
    jinja_value format = jinja_need_string(call->run, jinja_required(call, 0, "format"));
    char pattern[256] = "", text[1024];
    if (format.size >= sizeof pattern || format.marks)
        jinja_fail(call->run, "strftime_now takes a short format from one source");
    memcpy(pattern, format.text, format.size);
    jinja_spend_bytes(call->run, sizeof text);
    call->run->asked_the_time = true;
    jinja_text out = {call->run};
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    jinja_write_bytes(&out, text, strftime(text, sizeof text, pattern, call->run->now), format.origin);
#pragma GCC diagnostic pop
    return jinja_finish(&out);
}

const jinja_builtin jinja_functions[] = {
    {"dict", make_dict, JINJA_ANY_ARGUMENTS, JINJA_DICT},
    {"namespace", make_dict, JINJA_ANY_ARGUMENTS, JINJA_NAMESPACE},
    {"raise_exception", raise_exception, 1},
    {"range", make_range, 3},
    {"strftime_now", strftime_now, 1},
    {0},
};

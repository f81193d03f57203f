/* Filters, tests, methods and functions. Each is a row in the table of its file. */
#pragma once

#include "shared/text/jinja/value.h"

typedef struct {
    jinja_run *run;
    jinja_value self; /* what is filtered or tested, or has the method */
    jinja_list positional;
    jinja_value named; /* a dict */
    int variant;       /* the row's */
    size_t named_used;
} jinja_call;

enum { JINJA_ANY_ARGUMENTS = -1 };

/* A table ends with {0}. */
typedef struct jinja_builtin {
    const char *name;
    jinja_value (*call)(jinja_call *call);
    int most_arguments;
    int variant; /* for a function that serves several rows */
} jinja_builtin;

extern const jinja_builtin jinja_text_filters[], jinja_list_filters[], jinja_tests[], jinja_functions[],
    jinja_string_methods[], jinja_list_methods[], jinja_dict_methods[], jinja_loop_methods[];

/* These return NULL for a name that they lack. */
const jinja_builtin *jinja_find_in(const jinja_builtin *table, jinja_value name);
const jinja_builtin *jinja_find_filter(jinja_value name);
const jinja_builtin *jinja_find_method(jinja_value self, jinja_value name);

/* Fails with "the `what` NAME is not supported" if there is no builtin. */
const jinja_builtin *jinja_need(jinja_run *run, const jinja_builtin *builtin, const char *what,
                                jinja_value name);
jinja_value jinja_apply(const jinja_builtin *builtin, jinja_call call);

/* The argument at this place or of this name. Ask for each only once. */
jinja_value jinja_optional(jinja_call *call, size_t place, const char *name, jinja_value fallback);
jinja_value jinja_required(jinja_call *call, size_t place, const char *name);
bool jinja_switch(jinja_call *call, size_t place, const char *name); /* false if it is left out */
int64_t jinja_count(jinja_call *call, size_t place, const char *name, int64_t fallback);

jinja_value jinja_join(jinja_run *run, jinja_list items, jinja_value separator);

/* A template's values, which behave as Python's do. They are small, are passed by value, and point into the
 * run's memory, the template or the variables. */
#pragma once

#include "shared/text/jinja/run.h"

#include <string.h>

typedef enum {
    JINJA_UNDEFINED, /* its text is the name that was missing */
    JINJA_NONE,
    JINJA_BOOLEAN,
    JINJA_INTEGER,
    JINJA_REAL,
    JINJA_STRING,
    JINJA_LIST,
    JINJA_TUPLE,
    JINJA_RANGE,
    JINJA_VIEW,      /* of a dict's keys, values or items */
    JINJA_GENERATOR, /* always true, and empty once it was read */
    JINJA_DICT,      /* its list holds keys and values in turn, as does the next one's */
    JINJA_NAMESPACE,
    JINJA_LOOP,
    JINJA_MACRO,
    JINJA_BUILTIN,
} jinja_kind;

typedef struct jinja_value jinja_value;

typedef VL_LIST(jinja_value) jinja_list;

/* Text of this origin starts here. */
typedef struct {
    size_t first;
    int32_t origin;
} jinja_mark;

/* The origins of a text that starts at `base`. Its slices share them. */
typedef struct {
    const char *base;
    jinja_mark *items;
    size_t count, capacity;
} jinja_marks;

typedef struct {
    jinja_list items;
    size_t index;
    const jinja_value *last_seen; /* by loop.changed() */
} jinja_loop;

struct jinja_value {
    uint8_t kind;
    bool is_safe;   /* a string that passed |safe or |escape: what is added to it gets escaped */
    int32_t origin; /* unless it has marks */
    union {
        int64_t integer; /* also of a boolean */
        double real;
        struct {
            const char *text; /* UTF-8, with no NUL after it */
            size_t size;
            const jinja_marks *marks;
        };
        jinja_list *list;
        jinja_loop *loop;
        struct {
            const struct jinja_node *macro;
            struct jinja_scope *scope;
        };
        struct {
            const struct jinja_builtin *builtin;
            const jinja_value *self; /* of a method */
        };
    };
};

#define JINJA_NULL ((jinja_value){.kind = JINJA_NONE})

static inline jinja_value jinja_boolean(bool truth)
{
    return (jinja_value){.kind = JINJA_BOOLEAN, .integer = truth};
}

static inline jinja_value jinja_integer(int64_t integer)
{
    return (jinja_value){.kind = JINJA_INTEGER, .integer = integer};
}

static inline jinja_value jinja_real(double real)
{
    return (jinja_value){.kind = JINJA_REAL, .real = real};
}

static inline jinja_value jinja_string(const char *text)
{
    return (jinja_value){.kind = JINJA_STRING, .text = text, .size = strlen(text)};
}

static inline jinja_value jinja_undefined(const char *name)
{
    return (jinja_value){.kind = JINJA_UNDEFINED, .text = name, .size = strlen(name)};
}

static inline bool jinja_is_integer(jinja_value value)
{
    return value.kind == JINJA_INTEGER || value.kind == JINJA_BOOLEAN;
}

static inline bool jinja_is_number(jinja_value value)
{
    return jinja_is_integer(value) || value.kind == JINJA_REAL;
}

static inline double jinja_as_real(jinja_value number)
{
    return number.kind == JINJA_REAL ? number.real : (double)number.integer;
}

static inline bool jinja_is_indexed(jinja_value value)
{
    return value.kind >= JINJA_LIST && value.kind <= JINJA_RANGE;
}

static inline bool jinja_is_iterable(jinja_value value)
{
    return value.kind == JINJA_UNDEFINED || (value.kind >= JINJA_STRING && value.kind <= JINJA_DICT);
}

static inline bool jinja_is_word(jinja_value value, const char *word)
{
    return value.kind == JINJA_STRING && value.size == strlen(word) && !memcmp(value.text, word, value.size);
}

/* Fails with "cannot VERB a list", or with the name of an undefined value. */
__attribute__((noreturn)) void jinja_refuse(jinja_run *run, const char *verb, jinja_value value);
const char *jinja_kind_name(jinja_value value); /* with its article */
int64_t jinja_need_integer(jinja_run *run, jinja_value value);
jinja_value jinja_need_string(jinja_run *run, jinja_value value);

jinja_value jinja_collection(jinja_run *run, jinja_kind kind); /* an empty one */
void jinja_append(jinja_run *run, jinja_value collection, jinja_value item);
jinja_value *jinja_lookup(jinja_run *run, jinja_value dict, jinja_value key); /* NULL if absent */
void jinja_store(jinja_run *run, jinja_value dict, jinja_value key, jinja_value value);
jinja_value jinja_pairs(jinja_run *run, jinja_value dict, jinja_kind kind);

jinja_list jinja_items(jinja_run *run, jinja_value value); /* what a loop over it gives */
size_t jinja_length(jinja_run *run, jinja_value value);
bool jinja_truth(jinja_value value);
bool jinja_equal(jinja_run *run, jinja_value first, jinja_value second);
bool jinja_less(jinja_run *run, jinja_value first, jinja_value second);
bool jinja_contains(jinja_run *run, jinja_value whole, jinja_value part);

/* A new list of the items in the order of their keys. Equal ones keep their order. */
jinja_value jinja_sorted(jinja_run *run, jinja_list items, jinja_list keys, bool descending);

/* Operators, subscripts and attributes. */
#pragma once

#include "shared/text/jinja/value.h"

typedef enum {
    JINJA_EQUAL,
    JINJA_UNEQUAL,
    JINJA_LESS,
    JINJA_AT_MOST,
    JINJA_GREATER,
    JINJA_AT_LEAST,
    JINJA_IN,
    JINJA_NOT_IN,
    JINJA_ADD,
    JINJA_SUBTRACT,
    JINJA_CONCATENATE,
    JINJA_MULTIPLY,
    JINJA_DIVIDE,
    JINJA_FLOOR_DIVIDE,
    JINJA_REMAINDER,
    JINJA_POWER,
} jinja_operator;

extern const char *const jinja_operator_symbols[];

jinja_value jinja_operate(jinja_run *run, jinja_operator operation, jinja_value left, jinja_value right);

/* `value.name` prefers a method to a key, and `value[key]` a key to a method. */
jinja_value jinja_attribute(jinja_run *run, jinja_value value, jinja_value name);
jinja_value jinja_subscript(jinja_run *run, jinja_value value, jinja_value key);
/* A bound that is left out is none. */
jinja_value jinja_slice(jinja_run *run, jinja_value value, jinja_value start, jinja_value stop,
                        jinja_value step);

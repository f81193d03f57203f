/* Jinja's tests, which follow `is`. */
#include "shared/text/jinja/builtins.h"
#include "shared/text/jinja/operators.h"
#include "shared/text/jinja/text.h"

#define KIND(name) (1 << JINJA_##name)

/* An undefined value has a length, items and a call, though the last two fail. */
enum {
    NUMBERS = KIND(BOOLEAN) | KIND(INTEGER) | KIND(REAL),
    SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT),
    ITERABLES = SEQUENCES | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(BUILTIN),
};

static jinja_value is_of_kinds(jinja_call *call)
{
    return jinja_boolean(call->variant & 1 << call->self.kind);
}

static jinja_value is_boolean(jinja_call *call)
{
    return jinja_boolean(call->self.kind == JINJA_BOOLEAN && call->self.integer == call->variant);
}

static jinja_value compares(jinja_call *call)
{
    return jinja_operate(call->run, (jinja_operator)call->variant, call->self,
                         jinja_required(call, 0, "seq"));
}

static jinja_value is_same(jinja_call *call)
{
    jinja_value self = call->self, other = jinja_required(call, 0, "other");
    return jinja_boolean(
        self.kind == other.kind && self.kind != JINJA_UNDEFINED &&
        (self.kind <= JINJA_STRING ? jinja_equal(call->run, self, other) : self.list == other.list));
}

static jinja_value leaves(jinja_call *call, jinja_value divisor, int remainder)
{
    jinja_value left = jinja_operate(call->run, JINJA_REMAINDER, call->self, divisor);
    return jinja_boolean(jinja_equal(call->run, left, jinja_integer(remainder)));
}

static jinja_value has_parity(jinja_call *call)
{
    return leaves(call, jinja_integer(2), call->variant);
}

static jinja_value is_divisible(jinja_call *call)
{
    return leaves(call, jinja_required(call, 0, "num"), 0);
}

static jinja_value has_case(jinja_call *call)
{
    call->self = jinja_str(call->run, call->self);
    jinja_value method = jinja_string(call->variant == JINJA_LOWER ? "islower" : "isupper");
    return jinja_apply(jinja_find_method(call->self, method), *call);
}

const jinja_builtin jinja_tests[] = {
    {"!=", compares, 1, JINJA_UNEQUAL},
    {"<", compares, 1, JINJA_LESS},
    {"<=", compares, 1, JINJA_AT_MOST},
    {"==", compares, 1, JINJA_EQUAL},
    {">", compares, 1, JINJA_GREATER},
    {">=", compares, 1, JINJA_AT_LEAST},
    {"boolean", is_of_kinds, 0, KIND(BOOLEAN)},
    {"callable", is_of_kinds, 0, CALLABLES},
    {"defined", is_of_kinds, 0, ~KIND(UNDEFINED)},
    {"divisibleby", is_divisible, 1},
    {"eq", compares, 1, JINJA_EQUAL},
    {"equalto", compares, 1, JINJA_EQUAL},
    {"even", has_parity, 0, 0},
    {"false", is_boolean, 0, false},
    {"float", is_of_kinds, 0, KIND(REAL)},
    {"ge", compares, 1, JINJA_AT_LEAST},
    {"greaterthan", compares, 1, JINJA_GREATER},
    {"gt", compares, 1, JINJA_GREATER},
    {"in", compares, 1, JINJA_IN},
    {"integer", is_of_kinds, 0, KIND(INTEGER)},
    {"iterable", is_of_kinds, 0, ITERABLES},
    {"le", compares, 1, JINJA_AT_MOST},
    {"lessthan", compares, 1, JINJA_LESS},
    {"lower", has_case, 0, JINJA_LOWER},
    {"lt", compares, 1, JINJA_LESS},
    {"mapping", is_of_kinds, 0, KIND(DICT)},
    {"ne", compares, 1, JINJA_UNEQUAL},
    {"none", is_of_kinds, 0, KIND(NONE)},
    {"number", is_of_kinds, 0, NUMBERS},
    {"odd", has_parity, 0, 1},
    {"sameas", is_same, 1},
    {"sequence", is_of_kinds, 0, SEQUENCES},
    {"string", is_of_kinds, 0, KIND(STRING)},
    {"true", is_boolean, 0, true},
    {"undefined", is_of_kinds, 0, KIND(UNDEFINED)},
    {"upper", has_case, 0, JINJA_UPPER},
    {0},
};

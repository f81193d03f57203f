#include "shared/text/jinja/operators.h"

#include "shared/text/jinja/builtins.h"
#include "shared/text/jinja/text.h"

#include <math.h>

const char *const jinja_operator_symbols[] = {"==", "!=", "<", "<=", ">", ">=", "in", "not in",
                                              "+",  "-",  "~", "*",  "/", "//", "%",  "**"};

static bool compare(jinja_run *run, jinja_operator operation, jinja_value left, jinja_value right)
{
    if (operation <= JINJA_UNEQUAL)
        return jinja_equal(run, left, right) == (operation == JINJA_EQUAL);
    if (operation >= JINJA_IN)
        return jinja_contains(run, right, left) == (operation == JINJA_IN);
    bool strictly = operation <= JINJA_AT_MOST ? jinja_less(run, left, right) : jinja_less(run, right, left);
    return strictly ||
           ((operation == JINJA_AT_MOST || operation == JINJA_AT_LEAST) && jinja_equal(run, left, right));
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result)
{
    for (*result = 1; exponent; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

static bool integers_overflow(jinja_operator operation, int64_t left, int64_t right, int64_t *result)
{
    if (operation == JINJA_ADD)
        return __builtin_add_overflow(left, right, result);
    if (operation == JINJA_SUBTRACT)
        return __builtin_sub_overflow(left, right, result);
    if (operation == JINJA_MULTIPLY)
        return __builtin_mul_overflow(left, right, result);
    if (operation == JINJA_POWER)
        return power_overflows(left, right, result);
    if (left == INT64_MIN && right == -1)
        return true;
    bool rounded_up = left % right && (left < 0) != (right < 0);
    *result =
        operation == JINJA_REMAINDER ? left % right + (rounded_up ? right : 0) : left / right - rounded_up;
    return false;
}

static double on_reals(jinja_operator operation, double left, double right)
{
    if (operation == JINJA_ADD || operation == JINJA_SUBTRACT)
        return operation == JINJA_ADD ? left + right : left - right;
    if (operation == JINJA_MULTIPLY || operation == JINJA_DIVIDE)
        return operation == JINJA_MULTIPLY ? left * right : left / right;
    if (operation == JINJA_POWER)
        return pow(left, right);
    double remainder = fmod(left, right);
    if (remainder != 0 && (remainder < 0) != (right < 0))
        remainder += right;
    if (operation == JINJA_REMAINDER)
        return copysign(remainder, right);
    return copysign(round((left - remainder) / right), left / right);
}

static jinja_value on_numbers(jinja_run *run, jinja_operator operation, jinja_value left, jinja_value right)
{
    bool inverts = operation == JINJA_POWER && jinja_as_real(right) < 0;
    if ((operation >= JINJA_DIVIDE && operation <= JINJA_REMAINDER && !jinja_truth(right)) ||
        (inverts && !jinja_truth(left)))
        jinja_fail(run, "division by zero");
    if (!jinja_is_integer(left) || !jinja_is_integer(right) || operation == JINJA_DIVIDE || inverts)
        return jinja_real(on_reals(operation, jinja_as_real(left), jinja_as_real(right)));
    int64_t result;
    if (integers_overflow(operation, left.integer, right.integer, &result))
        jinja_fail(run, "integers beyond 64 bits are not supported");
    return jinja_integer(result);
}

static jinja_value concatenate(jinja_run *run, jinja_value left, jinja_value right, bool is_safe)
{
    jinja_text out = {run};
    out.data = jinja_grow(run, NULL, 0, &out.capacity, left.size + right.size, 1);
    jinja_write(&out, left);
    jinja_write(&out, right);
    jinja_value both = jinja_finish(&out);
    both.is_safe = is_safe;
    return both;
}

static void extend(jinja_run *run, jinja_value list, jinja_value more)
{
    for (size_t i = 0; i < more.list->count; i++)
        jinja_append(run, list, more.list->items[i]);
}

static jinja_value repeat(jinja_run *run, jinja_value value, int64_t times)
{
    if (value.kind == JINJA_STRING) {
        jinja_text out = {run};
        jinja_write_repeated(&out, value, times);
        return jinja_finish(&out);
    }
    jinja_value list = jinja_collection(run, value.kind);
    for (int64_t i = 0; i < times && value.list->count; i++)
        extend(run, list, value);
    return list;
}

static bool is_sequence(jinja_value value)
{
    return value.kind >= JINJA_STRING && value.kind <= JINJA_TUPLE;
}

static jinja_value add_sequences(jinja_run *run, jinja_value left, jinja_value right)
{
    if (left.kind == JINJA_STRING && (left.is_safe || right.is_safe))
        return concatenate(run, jinja_escape_html(run, left), jinja_escape_html(run, right), true);
    if (left.kind == JINJA_STRING)
        return concatenate(run, left, right, false);
    jinja_value both = repeat(run, left, 1);
    extend(run, both, right);
    return both;
}

jinja_value jinja_operate(jinja_run *run, jinja_operator operation, jinja_value left, jinja_value right)
{
    if (operation <= JINJA_NOT_IN)
        return jinja_boolean(compare(run, operation, left, right));
    if (operation == JINJA_CONCATENATE)
        return concatenate(run, jinja_str(run, left), jinja_str(run, right), false);
    if (jinja_is_number(left) && jinja_is_number(right))
        return on_numbers(run, operation, left, right);
    if (operation == JINJA_ADD && is_sequence(left) && left.kind == right.kind)
        return add_sequences(run, left, right);
    if (operation == JINJA_MULTIPLY && is_sequence(left) && jinja_is_integer(right))
        return repeat(run, left, right.integer);
    if (operation == JINJA_MULTIPLY && is_sequence(right) && jinja_is_integer(left))
        return repeat(run, right, left.integer);
    if (operation == JINJA_REMAINDER && left.kind == JINJA_STRING)
        return jinja_percent(run, left, right);
    if (left.kind == JINJA_UNDEFINED || right.kind == JINJA_UNDEFINED)
        jinja_refuse(run, "use", left.kind == JINJA_UNDEFINED ? left : right);
    jinja_fail(run, "%s cannot stand between %s and %s", jinja_operator_symbols[operation],
               jinja_kind_name(left), jinja_kind_name(right));
}

/* Subscripts */

static jinja_value missing(jinja_value key)
{
    if (key.kind != JINJA_STRING)
        return jinja_undefined("the item");
    key.kind = JINJA_UNDEFINED;
    return key;
}

static jinja_value loop_attribute(const jinja_loop *loop, jinja_value name)
{
    int64_t index = (int64_t)loop->index, count = (int64_t)loop->items.count;
    const struct {
        const char *name;
        int64_t value;
    } numbers[] = {{"index0", index},
                   {"index", index + 1},
                   {"length", count},
                   {"revindex0", count - index - 1},
                   {"revindex", count - index},
                   {"depth0", 0},
                   {"depth", 1}};
    if (jinja_is_word(name, "first") || jinja_is_word(name, "last"))
        return jinja_boolean(index == (jinja_is_word(name, "first") ? 0 : count - 1));
    for (size_t i = 0; i < VL_COUNT(numbers); i++)
        if (jinja_is_word(name, numbers[i].name))
            return jinja_integer(numbers[i].value);
    if (jinja_is_word(name, "previtem") && index > 0)
        return loop->items.items[index - 1];
    if (jinja_is_word(name, "nextitem") && index + 1 < count)
        return loop->items.items[index + 1];
    return missing(name);
}

jinja_value jinja_attribute(jinja_run *run, jinja_value value, jinja_value name)
{
    if (value.kind == JINJA_UNDEFINED)
        jinja_refuse(run, "look into", value);
    const jinja_builtin *method = jinja_find_method(value, name);
    if (method) {
        jinja_value *self = jinja_allocate(run, 1, sizeof *self);
        *self = value;
        return (jinja_value){.kind = JINJA_BUILTIN, .builtin = method, .self = self};
    }
    if (value.kind == JINJA_LOOP)
        return loop_attribute(value.loop, name);
    bool has_keys = value.kind == JINJA_DICT || value.kind == JINJA_NAMESPACE;
    const jinja_value *found = has_keys ? jinja_lookup(run, value, name) : NULL;
    return found ? *found : missing(name);
}

jinja_value jinja_subscript(jinja_run *run, jinja_value value, jinja_value key)
{
    if (value.kind == JINJA_UNDEFINED)
        jinja_refuse(run, "look into", value);
    if (value.kind == JINJA_DICT && key.kind != JINJA_LIST && key.kind != JINJA_DICT) {
        const jinja_value *found = jinja_lookup(run, value, key);
        if (found)
            return *found;
    }
    if (key.kind == JINJA_STRING)
        return jinja_attribute(run, value, key);
    if (!jinja_is_integer(key) || (value.kind != JINJA_STRING && !jinja_is_indexed(value)))
        return missing(key);
    int64_t length = (int64_t)jinja_length(run, value), index = key.integer + (key.integer < 0 ? length : 0);
    if (index < 0 || index >= length)
        return missing(key);
    if (value.kind != JINJA_STRING)
        return value.list->items[index];
    size_t at = jinja_place(run, value, index);
    return jinja_part(value, at, jinja_next(value, at));
}

static int64_t bound(jinja_run *run, jinja_value given, int64_t fallback, int64_t length, bool backwards)
{
    if (given.kind == JINJA_NONE)
        return fallback;
    int64_t index = jinja_need_integer(run, given);
    index += index < 0 ? length : 0;
    return VL_MAX(VL_MIN(index, length - backwards), -(int64_t)backwards);
}

jinja_value jinja_slice(jinja_run *run, jinja_value value, jinja_value start, jinja_value stop,
                        jinja_value step)
{
    if (value.kind != JINJA_STRING && !jinja_is_indexed(value))
        jinja_refuse(run, "slice", value);
    int64_t length = (int64_t)jinja_length(run, value);
    int64_t stride = step.kind == JINJA_NONE ? 1 : jinja_need_integer(run, step);
    if (!stride)
        jinja_fail(run, "a slice's step cannot be zero");
    stride = VL_MAX(VL_MIN(stride, length + 1), -length - 1);
    bool backwards = stride < 0;
    int64_t first = bound(run, start, backwards ? length - 1 : 0, length, backwards);
    int64_t end = bound(run, stop, backwards ? -1 : length, length, backwards);
    if (value.kind == JINJA_STRING && stride == 1)
        return jinja_part(value, jinja_place(run, value, first), jinja_place(run, value, VL_MAX(first, end)));

    jinja_list items = jinja_items(run, value);
    jinja_value taken = jinja_collection(run, value.kind == JINJA_STRING ? JINJA_LIST : value.kind);
    for (int64_t i = first; backwards ? i > end : i < end; i += stride)
        jinja_append(run, taken, items.items[i]);
    return value.kind == JINJA_STRING ? jinja_join(run, *taken.list, jinja_string("")) : taken;
}

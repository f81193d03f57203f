/* The % operator and str.format(), with widths, precisions and the usual conversions. */
#include "shared/text/jinja/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum { MAX_PRECISION = 100, MAX_WIDTH = 1 << 24 };

typedef struct {
    jinja_value fill;
    char align; /* '<', '>', '^', or '=' to pad after the sign */
    char sign, type;
    int width, precision; /* the latter is -1 if there is none */
} field;

typedef struct {
    jinja_run *run;
    jinja_value pattern;
    size_t at;
} reader;

/* Takes the next byte if it is one of these, and returns it; else 0. */
static char take(reader *in, const char *bytes)
{
    bool fits =
        in->at < in->pattern.size && in->pattern.text[in->at] && strchr(bytes, in->pattern.text[in->at]);
    return (char)(fits ? in->pattern.text[in->at++] : 0);
}

static int take_number(reader *in)
{
    int number = 0;
    for (char digit; (digit = take(in, "0123456789"));)
        number = VL_MIN(number * 10 + digit - '0', MAX_WIDTH);
    return number;
}

/* Copies the text up to one of these bytes, and takes that. Returns 0 at the end. */
static char copy_until(reader *in, jinja_text *out, const char *bytes)
{
    size_t first = in->at;
    char found = 0;
    while (in->at < in->pattern.size && !(found = take(in, bytes)))
        in->at++;
    jinja_spend_bytes(in->run, 4 * (in->at - first));
    jinja_write(out, jinja_part(in->pattern, first, in->at - (found != 0)));
    return found;
}

static jinja_value take_until(reader *in, const char *bytes, char *found)
{
    jinja_text text = {in->run};
    *found = copy_until(in, &text, bytes);
    return jinja_finish(&text);
}

__attribute__((noreturn)) static void refuse_pattern(const reader *in)
{
    jinja_fail(in->run, "the format '%.*s' is not supported, or does not fit its values",
               jinja_shown(in->pattern), in->pattern.text);
}

static jinja_value spell_number(const reader *in, jinja_value number, const field *form)
{
    enum { BYTES = 320 + MAX_PRECISION, STEPS = 20 };
    if (!jinja_is_number(number))
        jinja_refuse(in->run, "format as a number", number);
    double real = jinja_as_real(number);
    bool is_whole = strchr("dix", form->type);
    if (form->precision > MAX_PRECISION || (is_whole && (form->precision >= 0 || !(fabs(real) < 0x1p63))))
        refuse_pattern(in);
    jinja_spend_steps(in->run, STEPS);
    char digits[BYTES];
    int64_t whole = !is_whole ? 0 : jinja_is_integer(number) ? number.integer : (int64_t)real;
    if (is_whole)
        snprintf(digits, sizeof digits, form->type == 'x' ? "%" PRIx64 : "%" PRIu64,
                 (uint64_t)imaxabs(whole));
    else
        snprintf(digits, sizeof digits,
                 form->type == 'f'   ? "%.*f"
                 : form->type == 'e' ? "%.*e"
                                     : "%.*g",
                 form->precision, fabs(real));
    jinja_text out = {in->run};
    bool is_negative = is_whole ? whole < 0 : signbit(real);
    jinja_write_bytes(&out, is_negative ? "-" : &form->sign, is_negative || form->sign, number.origin);
    jinja_write_words(&out, digits, number.origin);
    return jinja_finish(&out);
}

static void write_field(const reader *in, jinja_text *out, jinja_value value, const field *form)
{
    jinja_value text = form->type == 'r'   ? jinja_repr(in->run, value)
                       : form->type == 's' ? jinja_str(in->run, value)
                                           : spell_number(in, value, form);
    if (strchr("rs", form->type) && form->precision >= 0)
        text = jinja_part(text, 0, jinja_place(in->run, text, form->precision));
    int64_t room = form->width ? VL_MAX(form->width - (int64_t)jinja_length(in->run, text), 0) : 0;
    int64_t before = form->align == '<' ? 0 : form->align == '^' ? room / 2 : room;
    size_t sign = form->align == '=' && text.size && !isalnum((uint8_t)text.text[0]);
    jinja_write(out, jinja_part(text, 0, sign));
    jinja_write(out,
                jinja_pad(in->run, jinja_part(text, sign, text.size), before, room - before, form->fill));
}

static jinja_value named_value(const reader *in, jinja_value named, jinja_value name)
{
    const jinja_value *value = named.kind == JINJA_DICT ? jinja_lookup(in->run, named, name) : NULL;
    if (!value)
        refuse_pattern(in);
    return *value;
}

static jinja_value numbered_value(const reader *in, jinja_list values, size_t number)
{
    if (number >= values.count)
        refuse_pattern(in);
    return values.items[number];
}

static field read_conversion(reader *in)
{
    field form = {jinja_string(" "), '>'};
    bool zeros = false;
    for (char flag; (flag = take(in, "-0+ "));) {
        zeros |= flag == '0';
        if (flag == '-')
            form.align = '<';
        else if (flag != '0' && form.sign != '+')
            form.sign = flag;
    }
    form.width = take_number(in);
    form.precision = take(in, ".") ? take_number(in) : -1;
    form.type = take(in, "srdixfeg");
    if (!form.type)
        refuse_pattern(in);
    if (zeros && form.align == '>' && !strchr("rs", form.type)) {
        form.fill = jinja_string("0");
        form.align = '=';
    }
    return form;
}

jinja_value jinja_percent(jinja_run *run, jinja_value pattern, jinja_value values)
{
    reader in = {run, pattern};
    jinja_text out = {run};
    jinja_list list = values.kind == JINJA_TUPLE ? *values.list : (jinja_list){&values, 1};
    size_t used = 0;
    jinja_spend_bytes(run, pattern.size);
    while (copy_until(&in, &out, "%")) {
        char found;
        jinja_spend_steps(run, 1);
        if (take(&in, "%")) {
            jinja_write(&out, jinja_part(pattern, in.at - 1, in.at));
            continue;
        }
        jinja_value value = take(&in, "(") ? named_value(&in, values, take_until(&in, ")", &found))
                                           : numbered_value(&in, list, used++);
        field form = read_conversion(&in);
        write_field(&in, &out, value, &form);
    }
    if (used < list.count && values.kind != JINJA_DICT && values.kind != JINJA_LIST)
        refuse_pattern(&in);
    return jinja_finish(&out);
}

/* What follows the colon, with the closing brace. */
static field read_specification(reader *in, jinja_value value)
{
    field form = {jinja_string(" ")};
    size_t first = in->at;
    in->at = jinja_next(in->pattern, first);
    if (first < in->pattern.size && in->pattern.text[first] != '}' && (form.align = take(in, "<>^"))) {
        form.fill = jinja_part(in->pattern, first, in->at - 1);
    } else {
        in->at = first;
        form.align = take(in, "<>^");
    }
    form.sign = take(in, "+ ");
    if (take(in, "0")) {
        form.fill = jinja_string("0");
        form.align = (char)(form.align || !jinja_is_number(value) ? form.align : '=');
    }
    form.width = take_number(in);
    form.precision = take(in, ".") ? take_number(in) : -1;
    form.type = take(in, "sdxfeg");
    if (!take(in, "}") || (!form.type && value.kind == JINJA_REAL && (form.precision >= 0 || form.sign)))
        refuse_pattern(in);
    if (!form.type)
        form.type = value.kind == JINJA_INTEGER ? 'd' : 's';
    if (!form.align)
        form.align = jinja_is_number(value) ? '>' : '<';
    return form;
}

jinja_value jinja_format(jinja_run *run, jinja_value pattern, jinja_list values, jinja_value named)
{
    reader in = {run, pattern};
    jinja_text out = {run};
    size_t used = 0;
    jinja_spend_bytes(run, pattern.size);
    for (char brace, found; (brace = copy_until(&in, &out, "{}"));) {
        jinja_spend_steps(run, 1);
        if (take(&in, brace == '{' ? "{" : "}")) {
            jinja_write(&out, jinja_part(pattern, in.at - 1, in.at));
            continue;
        }
        reader name = {run, take_until(&in, "!:}", &found)};
        size_t number = name.pattern.size ? (size_t)take_number(&name) : used++;
        jinja_value value = name.at == name.pattern.size ? numbered_value(&in, values, number)
                                                         : named_value(&in, named, name.pattern);
        if (found == '!') {
            value = take(&in, "rs") == 'r' ? jinja_repr(run, value) : jinja_str(run, value);
            found = take(&in, ":}");
        }
        if (!found || brace != '{')
            refuse_pattern(&in);
        field form = found == ':' ? read_specification(&in, value)
                                  : (field){jinja_string(" "), '<', .type = 's', .precision = -1};
        write_field(&in, &out, value, &form);
    }
    return jinja_finish(&out);
}

#include "shared/text/jinja/parser.h"

#include "shared/text/jinja/text.h"
#include "shared/text/tokenizer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

typedef struct {
    jinja_run *run;
    const char *start, *at, *end; /* a NUL stands at the end */
    VL_LIST(jinja_token) tokens;
} lexer;

static jinja_value between(const char *first, const char *end)
{
    return (jinja_value){.kind = JINJA_STRING, .text = first, .size = (size_t)(end - first)};
}

static void move_to(lexer *in, const char *place)
{
    for (; in->at < place; in->at++)
        in->run->line += *in->at == '\n';
}

static void emit(lexer *in, jinja_token_kind kind, jinja_value value, const char *end)
{
    JINJA_PUSH(in->run, &in->tokens, (jinja_token){kind, in->run->line, value});
    move_to(in, end);
}

static const char *past_spaces(const lexer *in, const char *at)
{
    return jinja_strip(in->run, between(at, in->end), JINJA_NULL, JINJA_LEFT).text;
}

static bool looks_at(const char *at, const char *text)
{
    return strncmp(at, text, strlen(text)) == 0;
}

/* Literals */

static const char *read_code(lexer *in, const char *at, int base, int most, int32_t *character)
{
    char digits[9] = "";
    int count = 0;
    for (; count < most && (base == 8 ? at[count] >= '0' && at[count] <= '7' : isxdigit((uint8_t)at[count]));
         count++)
        digits[count] = at[count];
    long code = strtol(digits, NULL, base);
    if ((base == 16 && count < most) || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
        jinja_fail(in->run, "a string has an escape that is no character");
    *character = (int32_t)code;
    return at + count;
}

/* `at` follows the backslash. Returns where the escape ends. */
static const char *read_escape(lexer *in, const char *at, jinja_text *out)
{
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char *simple = memchr(letters, *at, sizeof letters - 1);
    int32_t character = '\\'; /* which stays if it starts no escape */
    if (*at == '\n')
        return at + 1;
    if (*at == 'N')
        jinja_fail(in->run, "the escape \\N is not supported");
    if (simple) {
        character = (uint8_t)meanings[simple - letters];
        at++;
    } else if (*at >= '0' && *at <= '7') {
        at = read_code(in, at, 8, 3, &character);
    } else if (*at == 'x' || *at == 'u' || *at == 'U') {
        at = read_code(in, at + 1, 16, *at == 'x' ? 2 : *at == 'u' ? 4 : 8, &character);
    }
    jinja_write_character(out, character, 0);
    return at;
}

static void read_string(lexer *in)
{
    jinja_text out = {in->run};
    const char *at = in->at + 1;
    while (at < in->end && *at != *in->at) {
        if (*at == '\\')
            at = read_escape(in, at + 1, &out);
        else
            jinja_write_bytes(&out, at++, 1, 0);
    }
    if (at == in->end)
        jinja_fail(in->run, "a string has no end");
    emit(in, JINJA_TOKEN_LITERAL, jinja_finish(&out), at + 1);
}

static const char *past_digits(const char *at, int (*is_digit)(int))
{
    while (is_digit((uint8_t)*at) || (*at == '_' && is_digit((uint8_t)at[1])))
        at++;
    return at;
}

static const char *past_fraction(const char *at)
{
    if (*at == '.' && isdigit((uint8_t)at[1]))
        at = past_digits(at + 1, isdigit);
    if (*at != 'e' && *at != 'E')
        return at;
    const char *exponent = at + 1 + (at[1] == '+' || at[1] == '-');
    return isdigit((uint8_t)*exponent) ? past_digits(exponent, isdigit) : at;
}

static void read_number(lexer *in)
{
    int prefix = *in->at == '0' ? tolower((uint8_t)in->at[1]) : 0;
    int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    const char *first = in->at + (base == 10 ? 0 : 2),
               *whole = past_digits(first, base == 16 ? isxdigit : isdigit);
    const char *end =
        base == 10 && in->at[-1] != '.' ? past_fraction(whole) : whole; /* a.0.1 is two subscripts */
    char *digits = jinja_allocate(in->run, (size_t)(end - first) + 1, 1), *next = digits;
    for (const char *at = first; at < end; at++)
        if (*at != '_')
            *next++ = *at;
    *next = '\0';
    errno = 0;
    jinja_value number =
        end > whole ? jinja_real(strtod(digits, &next)) : jinja_integer(strtoll(digits, &next, base));
    if (*next || next == digits || (errno && end == whole))
        jinja_fail(in->run, "the number %.*s is malformed, or beyond 64 bits",
                   jinja_shown(between(in->at, end)), in->at);
    emit(in, JINJA_TOKEN_LITERAL, number, end);
}

/* Tags */

static bool is_in_name(char byte)
{
    return isalnum((uint8_t)byte) || byte == '_' || (uint8_t)byte >= 0x80;
}

/* Returns by how much it changes the number of open brackets. */
static int read_token(lexer *in)
{
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    const char *end = in->at;
    char first = *in->at;
    if (first == '"' || first == '\'') {
        read_string(in);
    } else if (isdigit((uint8_t)first)) {
        read_number(in);
    } else if (is_in_name(first)) {
        while (is_in_name(*end))
            end++;
        emit(in, JINJA_TOKEN_NAME, between(in->at, end), end);
    } else if ((first && strchr("+-/*%~[](){}<>=.:|,", first)) || looks_at(in->at, "!=")) {
        end++;
        for (size_t i = 0; i < VL_COUNT(pairs); i++)
            end += looks_at(in->at, pairs[i]);
        emit(in, JINJA_TOKEN_SYMBOL, between(in->at, end), end);
        return !!strchr("([{", first) - !!strchr(")]}", first);
    } else {
        jinja_fail(in->run, "the character '%c' is unexpected", isprint((uint8_t)first) ? first : '?');
    }
    return 0;
}

/* If a tag's closing stands here, returns where the text after it starts; else NULL. */
static const char *past_closing(const lexer *in, const char *at, const char *closing)
{
    bool is_block = closing[0] != '}';
    if (*at == '-' && looks_at(at + 1, closing))
        return past_spaces(in, at + 3);
    if (*at == '+' && is_block && looks_at(at + 1, closing))
        return at + 3;
    return looks_at(at, closing) ? at + 2 + (is_block && at[2] == '\n') : NULL;
}

static const char *past_opening(const char *opening)
{
    return opening + 2 + (opening[2] == '-' || opening[2] == '+');
}

static void read_tag(lexer *in)
{
    const char *closing = in->at[1] == '{' ? "}}" : "%}", *after = NULL;
    emit(in, JINJA_TOKEN_SYMBOL, between(in->at, in->at + 2), past_opening(in->at));
    for (int brackets = 0;; brackets += read_token(in)) {
        move_to(in, past_spaces(in, in->at));
        if (in->at == in->end)
            jinja_fail(in->run, "the template ends before a tag's %s", closing);
        if (brackets <= 0 && (after = past_closing(in, in->at, closing)))
            break;
    }
    emit(in, JINJA_TOKEN_SYMBOL, jinja_string(closing), after);
}

static void skip_comment(lexer *in)
{
    const char *at = past_opening(in->at), *after;
    for (; !(after = past_closing(in, at, "#}")); at++)
        if (at == in->end)
            jinja_fail(in->run, "a comment has no end");
    move_to(in, after);
}

/* Emits the text before a tag, less what the tag strips: all white space, or a block's indentation. */
static void read_text(lexer *in, const char *opening)
{
    jinja_value text = between(in->at, opening);
    if (opening < in->end && opening[2] == '-') {
        text = jinja_strip(in->run, text, JINJA_NULL, JINJA_RIGHT);
    } else if (opening < in->end && opening[2] != '+' && opening[1] != '{') {
        const char *line = opening;
        while (line > in->at && line[-1] != '\n')
            line--;
        if ((line == in->start || line[-1] == '\n') && past_spaces(in, line) == opening)
            text = between(in->at, line);
    }
    if (text.size)
        emit(in, JINJA_TOKEN_TEXT, text, opening);
    move_to(in, opening);
}

/* If the tag that opens here holds just this word, returns where its closing starts; else NULL. */
static const char *after_lone_word(const lexer *in, const char *opening, const char *word)
{
    if (!looks_at(opening, "{%"))
        return NULL;
    const char *at = past_spaces(in, past_opening(opening));
    if (!looks_at(at, word))
        return NULL;
    at = past_spaces(in, at + strlen(word));
    return past_closing(in, at, "%}") ? at : NULL;
}

static void read_raw(lexer *in, const char *closing)
{
    move_to(in, *closing == '%' ? closing + 2 : past_closing(in, closing, "%}"));
    const char *opening = in->at;
    for (; !(closing = after_lone_word(in, opening, "endraw")); opening++)
        if (opening == in->end)
            jinja_fail(in->run, "raw has no endraw");
    read_text(in, opening);
    move_to(in, past_closing(in, closing, "%}"));
}

/* Every kind of line ending becomes "\n", and a last one goes. */
static void copy_source(lexer *in, const char *text, size_t size)
{
    if (vl_utf8_prefix(text, size) < size)
        jinja_fail(in->run, "the template is not UTF-8");
    char *copy = jinja_allocate(in->run, size + 1, 1), *end = copy;
    for (size_t i = 0; i < size; i++)
        if (text[i] != '\n' || !i || text[i - 1] != '\r')
            *end++ = (char)(text[i] == '\r' ? '\n' : text[i]);
    end -= end > copy && end[-1] == '\n';
    *end = '\0';
    in->start = in->at = copy;
    in->end = end;
}

const jinja_token *jinja_tokenize(jinja_run *run, const char *text, size_t size)
{
    lexer in = {run};
    run->line = 1;
    copy_source(&in, text, size);
    while (in.at < in.end) {
        const char *opening = in.at;
        while (opening < in.end && !(*opening == '{' && opening[1] && strchr("{%#", opening[1])))
            opening++;
        read_text(&in, opening);
        const char *raw = after_lone_word(&in, opening, "raw");
        if (raw)
            read_raw(&in, raw);
        else if (looks_at(opening, "{#"))
            skip_comment(&in);
        else if (opening < in.end)
            read_tag(&in);
    }
    emit(&in, JINJA_TOKEN_END, jinja_string("the end of the template"), in.end);
    return in.tokens.items;
}

#include "shared/text/jinja/text.h"

#include <utf8proc.h>

/* What decoding a character costs, beside copying a byte. */
enum { CHARACTER_COST = 8 };

void jinja_write_bytes(jinja_text *out, const char *bytes, size_t size, int32_t origin)
{
    if (!size)
        return;
    if (!out->marks.count || out->marks.items[out->marks.count - 1].origin != origin)
        JINJA_PUSH(out->run, &out->marks, (jinja_mark){out->size, origin});
    out->data = jinja_grow(out->run, out->data, out->size, &out->capacity, size, 1);
    memcpy(out->data + out->size, bytes, size);
    out->size += size;
}

void jinja_write_words(jinja_text *out, const char *words, int32_t origin)
{
    jinja_write_bytes(out, words, strlen(words), origin);
}

void jinja_write_character(jinja_text *out, int32_t character, int32_t origin)
{
    uint8_t bytes[4];
    jinja_write_bytes(out, (const char *)bytes, (size_t)utf8proc_encode_char(character, bytes), origin);
}

static size_t mark_at(const jinja_marks *marks, size_t at)
{
    size_t low = 0, high = marks->count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(marks->items[middle].first <= at ? &low : &high) = middle;
    }
    return low;
}

int32_t jinja_origin(jinja_value string, size_t at)
{
    const jinja_marks *marks = string.marks;
    return marks ? marks->items[mark_at(marks, (size_t)(string.text - marks->base) + at)].origin
                 : string.origin;
}

void jinja_write(jinja_text *out, jinja_value string)
{
    const jinja_marks *marks = string.marks;
    if (!marks) {
        jinja_write_bytes(out, string.text, string.size, string.origin);
        return;
    }
    size_t at = (size_t)(string.text - marks->base), end = at + string.size;
    out->data = jinja_grow(out->run, out->data, out->size, &out->capacity, string.size, 1);
    for (size_t i = mark_at(marks, at); at < end; i++) {
        size_t next = i + 1 < marks->count ? VL_MIN(marks->items[i + 1].first, end) : end;
        jinja_write_bytes(out, marks->base + at, next - at, marks->items[i].origin);
        at = next;
    }
}

void jinja_write_repeated(jinja_text *out, jinja_value string, int64_t times)
{
    for (int64_t i = 0; i < times && string.size; i++) {
        jinja_spend_bytes(out->run, CHARACTER_COST);
        jinja_write(out, string);
    }
}

jinja_value jinja_finish(jinja_text *text)
{
    jinja_value string = {.kind = JINJA_STRING, .text = text->size ? text->data : "", .size = text->size};
    if (text->marks.count == 1)
        string.origin = text->marks.items[0].origin;
    if (text->marks.count > 1) {
        jinja_marks *marks = jinja_allocate(text->run, 1, sizeof *marks);
        *marks = text->marks;
        marks->base = text->data;
        string.marks = marks;
    }
    return string;
}

size_t jinja_next(jinja_value string, size_t at)
{
    for (at++; at < string.size && jinja_continues(string.text[at]);)
        at++;
    return at;
}

size_t jinja_previous(jinja_value string, size_t at)
{
    for (at--; at > 0 && jinja_continues(string.text[at]);)
        at--;
    return at;
}

size_t jinja_place(jinja_run *run, jinja_value string, int64_t characters)
{
    size_t at = 0;
    for (; characters > 0 && at < string.size; characters--)
        at = jinja_next(string, at);
    jinja_spend_bytes(run, 2 * at);
    return at;
}

int32_t jinja_character(jinja_value string, size_t at)
{
    int32_t character = (uint8_t)string.text[at];
    if (character >= 0x80)
        utf8proc_iterate((const uint8_t *)string.text + at, (ssize_t)(string.size - at), &character);
    return character < 0 ? 0xfffd : character;
}

int jinja_shown(jinja_value string)
{
    enum { MOST = 300 };
    return (int)(string.size <= MOST ? string.size : jinja_previous(string, MOST));
}

size_t jinja_find(jinja_run *run, jinja_value whole, jinja_value part, size_t from)
{
    const char *found = memmem(whole.text + from, whole.size - from, part.text, part.size);
    size_t at = found ? (size_t)(found - whole.text) : whole.size;
    jinja_spend_bytes(run, at - from + part.size);
    return found ? at : JINJA_ABSENT;
}

size_t jinja_find_last(jinja_run *run, jinja_value whole, jinja_value part)
{
    for (size_t end = whole.size + 1; end-- > part.size;) {
        jinja_spend_bytes(run, 2 + part.size / 8);
        if (!memcmp(whole.text + end - part.size, part.text, part.size))
            return end - part.size;
    }
    return JINJA_ABSENT;
}

static bool is_stripped(jinja_run *run, jinja_value string, size_t at, jinja_value characters)
{
    jinja_spend_bytes(run, CHARACTER_COST);
    if (characters.kind == JINJA_NONE)
        return vl_is_space(jinja_character(string, at));
    return jinja_find(run, characters, jinja_part(string, at, jinja_next(string, at)), 0) != JINJA_ABSENT;
}

jinja_value jinja_strip(jinja_run *run, jinja_value string, jinja_value characters, int sides)
{
    size_t first = 0, end = string.size;
    if (characters.kind != JINJA_NONE)
        jinja_need_string(run, characters);
    while ((sides & JINJA_LEFT) && first < end && is_stripped(run, string, first, characters))
        first = jinja_next(string, first);
    while ((sides & JINJA_RIGHT) && first < end &&
           is_stripped(run, string, jinja_previous(string, end), characters))
        end = jinja_previous(string, end);
    return jinja_part(string, first, end);
}

jinja_value jinja_pad(jinja_run *run, jinja_value string, int64_t before, int64_t after, jinja_value fill)
{
    jinja_text out = {run};
    jinja_write_repeated(&out, fill, before);
    jinja_write(&out, string);
    jinja_write_repeated(&out, fill, after);
    return jinja_finish(&out);
}

static bool ends_line(int32_t character)
{
    return (character >= '\n' && character <= '\r') || (character >= 0x1c && character <= 0x1e) ||
           character == 0x85 || character == 0x2028 || character == 0x2029;
}

jinja_value jinja_lines(jinja_run *run, jinja_value string, bool keeps_ends)
{
    jinja_value lines = jinja_collection(run, JINJA_LIST);
    jinja_spend_bytes(run, CHARACTER_COST * string.size);
    for (size_t first = 0, next; first < string.size; first = next) {
        size_t end = first;
        while (end < string.size && !ends_line(jinja_character(string, end)))
            end = jinja_next(string, end);
        next = end < string.size ? jinja_next(string, end) : end;
        next += next < string.size && string.text[end] == '\r' && string.text[next] == '\n';
        jinja_append(run, lines, jinja_part(string, first, keeps_ends ? next : end));
    }
    return lines;
}

jinja_value jinja_replace(jinja_run *run, jinja_value string, jinja_value old, jinja_value new, int64_t limit)
{
    jinja_text out = {run};
    size_t done = 0;
    for (size_t from = 0; limit != 0 && from <= string.size; limit -= limit > 0) {
        size_t at = jinja_find(run, string, old, from);
        if (at == JINJA_ABSENT)
            break;
        jinja_spend_bytes(run, 2 * (size_t)CHARACTER_COST);
        jinja_write(&out, jinja_part(string, done, at));
        jinja_write(&out, new);
        done = at + old.size;
        from = old.size ? done : jinja_next(string, at);
    }
    jinja_write(&out, jinja_part(string, done, string.size));
    return jinja_finish(&out);
}

jinja_value jinja_escape_html(jinja_run *run, jinja_value string)
{
    static const char special[] = "&<>'\"", *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (string.is_safe)
        return string;
    jinja_text out = {run};
    jinja_spend_bytes(run, CHARACTER_COST * string.size);
    for (size_t at = 0; at < string.size; at++) {
        const char *found = memchr(special, string.text[at], sizeof special - 1);
        if (found)
            jinja_write_words(&out, entities[found - special], jinja_origin(string, at));
        else
            jinja_write(&out, jinja_part(string, at, at + 1));
    }
    string = jinja_finish(&out);
    string.is_safe = true;
    return string;
}

/* Cases */

static bool has_case(int32_t character)
{
    utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

static void write_lower(jinja_text *out, jinja_value string, size_t at, bool after_letter)
{
    enum { SIGMA = 0x3a3, FINAL_SIGMA = 0x3c2, DOTTED_I = 0x130, DOT_ABOVE = 0x307 };
    int32_t character = jinja_character(string, at), origin = jinja_origin(string, at);
    size_t next = jinja_next(string, at);
    bool is_final = character == SIGMA && after_letter &&
                    (next == string.size || !has_case(jinja_character(string, next)));
    jinja_write_character(out, is_final ? FINAL_SIGMA : utf8proc_tolower(character), origin);
    if (character == DOTTED_I)
        jinja_write_character(out, DOT_ABOVE, origin);
}

/* A small letter that folds to several, as a ligature or a sharp s does, becomes several capitals. */
static void write_upper(jinja_text *out, int32_t character, int32_t origin, bool as_title)
{
    int32_t letters[4] = {character};
    ssize_t count = 1;
    if (utf8proc_category(character) == UTF8PROC_CATEGORY_LL)
        count = utf8proc_decompose_char(character, letters, VL_COUNT(letters), UTF8PROC_CASEFOLD, NULL);
    if (count < 2 || count > (ssize_t)VL_COUNT(letters)) {
        jinja_write_character(out, as_title ? utf8proc_totitle(character) : utf8proc_toupper(character),
                              origin);
        return;
    }
    for (ssize_t i = 0; i < count; i++)
        jinja_write_character(out, as_title && i ? letters[i] : utf8proc_toupper(letters[i]), origin);
}

static bool is_raised(jinja_case wanted, size_t at, int32_t before)
{
    if (wanted == JINJA_TITLE_METHOD)
        return !has_case(before);
    if (wanted == JINJA_TITLE_FILTER)
        return vl_is_space(before) || (before > 0 && before < 0x80 && strchr("-({[<", before));
    return wanted == JINJA_UPPER || (wanted == JINJA_CAPITALIZED && at == 0);
}

jinja_value jinja_recase(jinja_run *run, jinja_value string, jinja_case wanted)
{
    jinja_text out = {run};
    jinja_spend_bytes(run, 2 * string.size * CHARACTER_COST);
    int32_t before = ' ';
    for (size_t at = 0; at < string.size; at = jinja_next(string, at)) {
        int32_t character = jinja_character(string, at);
        if (is_raised(wanted, at, before))
            write_upper(&out, character, jinja_origin(string, at),
                        wanted == JINJA_CAPITALIZED || wanted == JINJA_TITLE_METHOD);
        else
            write_lower(&out, string, at, has_case(before));
        before = character;
    }
    jinja_value result = jinja_finish(&out);
    result.is_safe = string.is_safe && wanted != JINJA_TITLE_FILTER;
    return result;
}

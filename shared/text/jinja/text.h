/* Strings: taking them apart and putting them together, so that each byte keeps its origin. Places count
 * bytes. */
#pragma once

#include "shared/text/jinja/value.h"
#include "shared/text/tokenizers/spaces.h"

/* A string in the making. Set `run` and zero the rest. */
typedef struct {
    jinja_run *run;
    char *data;
    size_t size, capacity;
    jinja_marks marks;
} jinja_text;

void jinja_write(jinja_text *out, jinja_value string);
void jinja_write_bytes(jinja_text *out, const char *bytes, size_t size, int32_t origin);
void jinja_write_words(jinja_text *out, const char *words, int32_t origin);
void jinja_write_character(jinja_text *out, int32_t character, int32_t origin);
void jinja_write_repeated(jinja_text *out, jinja_value string, int64_t times);
jinja_value jinja_finish(jinja_text *text);

static inline bool jinja_continues(char byte)
{
    return (byte & 0xc0) == 0x80;
}

static inline jinja_value jinja_part(jinja_value string, size_t first, size_t end)
{
    string.text += first;
    string.size = end - first;
    return string;
}

size_t jinja_next(jinja_value string, size_t at); /* where the next character starts */
size_t jinja_previous(jinja_value string, size_t at);
size_t jinja_place(jinja_run *run, jinja_value string, int64_t characters); /* the size, if it has fewer */
int32_t jinja_character(jinja_value string, size_t at);
int32_t jinja_origin(jinja_value string, size_t at);
int jinja_shown(jinja_value string); /* how many bytes a message quotes */

#define JINJA_ABSENT SIZE_MAX
size_t jinja_find(jinja_run *run, jinja_value whole, jinja_value part, size_t from);
size_t jinja_find_last(jinja_run *run, jinja_value whole, jinja_value part);

enum { JINJA_LEFT = 1, JINJA_RIGHT = 2, JINJA_BOTH = 3 };
/* `characters` is a string, or none for white space. */
jinja_value jinja_strip(jinja_run *run, jinja_value string, jinja_value characters, int sides);
jinja_value jinja_pad(jinja_run *run, jinja_value string, int64_t before, int64_t after, jinja_value fill);
jinja_value jinja_lines(jinja_run *run, jinja_value string, bool keeps_ends);
/* Replaces all if `limit` is negative. */
jinja_value jinja_replace(jinja_run *run, jinja_value string, jinja_value old, jinja_value new,
                          int64_t limit);
jinja_value jinja_escape_html(jinja_run *run, jinja_value string); /* unless it is safe */

/* Python's title() starts a word after anything without a case, and Jinja's filter after a space or bracket.
 */
typedef enum {
    JINJA_LOWER,
    JINJA_UPPER,
    JINJA_CAPITALIZED,
    JINJA_TITLE_METHOD,
    JINJA_TITLE_FILTER
} jinja_case;
jinja_value jinja_recase(jinja_run *run, jinja_value string, jinja_case wanted);

/* Values as text: Python's str(), repr(), json.dumps(), the % operator and str.format(). */
jinja_value jinja_str(jinja_run *run, jinja_value value);
jinja_value jinja_repr(jinja_run *run, jinja_value value);

typedef struct {
    bool ascii_only, sorts_keys;
    jinja_value indent; /* a string, or none */
    jinja_value after_item, after_key;
} jinja_json_style;

jinja_value jinja_json(jinja_run *run, jinja_value value, const jinja_json_style *style);

jinja_value jinja_percent(jinja_run *run, jinja_value pattern, jinja_value values);
jinja_value jinja_format(jinja_run *run, jinja_value pattern, jinja_list values, jinja_value named);

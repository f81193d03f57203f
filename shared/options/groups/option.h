/* An option is one row. The parser, the YAML reader, --help, the manual and the record of a run's settings
 * all come from the rows. */
#pragma once

#include "shared/base/memory.h"

typedef enum {
    VL_SWITCH,   /* bool */
    VL_INT,      /* int64_t */
    VL_FLOAT,    /* double */
    VL_TEXT,     /* char *; NULL without a value */
    VL_PATH,     /* as text, and a leading ~ is the home folder */
    VL_JSON,     /* as text, and a file of options may give it as a mapping */
    VL_LIST,     /* vl_strings: `--x a b`, `--x a,b`, `--x "['a', 'b']"`, or a YAML list */
    VL_PATTERNS, /* as a list, but a comma inside brackets is part of a regular expression */
    VL_PATHS,    /* as a list of VL_PATH, but a comma may be part of a name */
    VL_CHOICE,   /* int, or an enum: the value's place in `choices` */
    VL_UNUSED,   /* no field: has no meaning here, and gets a note. With `choices`, any other value is refused
                  */
} vl_option_type;

typedef struct {
    const char *name;
    vl_option_type type;
    size_t offset;
    const char *fallback; /* as a user would write it; NULL leaves the field zero */
    const char *help;
    double min, max;        /* numbers may be any that is not below `min`, nor above a `max` other than 0 */
    const char *choices;    /* "error|skip" */
    const char *aliases;    /* "other_name|a_third" */
    bool changes_results;   /* a resumed run must have the same value */
    bool paces_ranks;       /* decides how samples are dealt or when ranks meet, so all must have one value */
    bool minus_one_is_zero; /* other tools write -1 for off */
    bool secret;            /* never printed or saved */
} vl_option;

static inline bool vl_option_is_text(const vl_option *row)
{
    return row->type == VL_TEXT || row->type == VL_PATH || row->type == VL_JSON;
}

static inline bool vl_option_is_list(const vl_option *row)
{
    return row->type == VL_LIST || row->type == VL_PATTERNS || row->type == VL_PATHS;
}

/* A table of these ends with a row of NULLs. */
typedef struct {
    const char *from, *to;
} vl_pair;

typedef struct {
    const vl_option *rows;
    size_t count;
    vl_pair needs; /* a text option and its value, without which nothing reads these rows; optional */
} vl_option_group;

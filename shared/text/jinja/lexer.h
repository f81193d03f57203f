/* A template's tokens. Comments are gone, and so is the white space that tags strip. */
#pragma once

#include "shared/text/jinja/value.h"

typedef enum {
    JINJA_TOKEN_TEXT,    /* outside any tag */
    JINJA_TOKEN_LITERAL, /* a string or a number */
    JINJA_TOKEN_NAME,
    JINJA_TOKEN_SYMBOL, /* an operator, a bracket, or one of {{ }} {% %} */
    JINJA_TOKEN_END,
} jinja_token_kind;

typedef struct {
    jinja_token_kind kind;
    int line;
    jinja_value value; /* a string, unless it is a number */
} jinja_token;

/* The last one is JINJA_TOKEN_END. None points into `text`. */
const jinja_token *jinja_tokenize(jinja_run *run, const char *text, size_t size);

/* What the parsers of expressions and of statements share. */
#pragma once

#include "shared/text/jinja/tree.h"

/* A template's tokens. Comments are gone, and so is the white space that tags strip. */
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

typedef struct {
    jinja_run *run;
    const jinja_token *token; /* the next one */
    bool in_loop;
} jinja_parser;

/* `word` is a name or a symbol. */
bool jinja_at(const jinja_parser *in, const char *word);
bool jinja_accept(jinja_parser *in, const char *word);
void jinja_expect(jinja_parser *in, const char *word);
__attribute__((noreturn)) void jinja_unexpected(const jinja_parser *in, const char *wanted);

jinja_node *jinja_new_node(jinja_parser *in, jinja_node_kind kind, jinja_node *subject);
jinja_node *jinja_named_node(jinja_parser *in, jinja_node_kind kind,
                             jinja_node *subject); /* takes the name */

typedef jinja_node *jinja_rule(jinja_parser *in);
jinja_rule jinja_parse_expression, jinja_parse_or; /* the second stops before an inline `if` */
/* One item, or a tuple of several that commas part. */
jinja_node *jinja_parse_tuple(jinja_parser *in, jinja_rule *parse_item);
jinja_node *jinja_parse_filter(jinja_parser *in, jinja_node *subject); /* after the bar */

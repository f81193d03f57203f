/* A parsed template. */
#pragma once

#include "shared/text/jinja/operators.h"
#include "shared/text/jinja/text.h"

/* Each comment lists the fields that the kind uses. Lists are chained by `next`. */
typedef enum {
    JINJA_CONSTANT,   /* value */
    JINJA_VARIABLE,   /* name */
    JINJA_COLLECTION, /* items; value.kind */
    JINJA_ATTRIBUTE,  /* subject, name */
    JINJA_SUBSCRIPT,  /* subject, operand */
    JINJA_SLICE,      /* subject, three items */
    JINJA_CALL,       /* subject, items; a body is the macro that it gets as `caller` */
    JINJA_FILTER,     /* subject, name, builtin, items; a block's text stands in for a missing subject */
    JINJA_TEST,       /* the same */
    JINJA_KEYWORD,    /* an argument: name, operand; or a parameter, whose operand is its default */
    JINJA_SPREAD,     /* the argument *operand, or with the operator ** a dict's */
    JINJA_NOT,        /* subject */
    JINJA_AND,        /* subject, operand */
    JINJA_OR,         /* the same */
    JINJA_BINARY,     /* subject, operator, operand */
    JINJA_COMPARISON, /* subject; each of the items has an operator and an operand */
    JINJA_CHOICE,     /* subject if condition else otherwise */

    JINJA_PRINT,   /* subject */
    JINJA_IF,      /* condition, body, otherwise */
    JINJA_FOR,     /* target in subject if condition, body, otherwise */
    JINJA_SET,     /* target = subject */
    JINJA_CAPTURE, /* the text of body, through the filters in subject; it is set to target, or printed */
    JINJA_DEFINE,  /* a macro: name, items, body */
    JINJA_WITH,    /* the items are assignments; body */
    JINJA_BREAK,
    JINJA_CONTINUE,
} jinja_node_kind;

typedef struct jinja_node jinja_node;

struct jinja_node {
    jinja_node_kind kind;
    int line;
    jinja_operator operation;
    jinja_value value; /* or the name */
    uint64_t key;      /* of the name */
    const struct jinja_builtin *builtin;
    bool takes_varargs, takes_kwargs; /* a macro does if its body names them */
    jinja_node *subject, *operand, *items, *target, *condition, *body, *otherwise, *next;
};

uint64_t jinja_key(jinja_value name);
const jinja_node *jinja_parse(jinja_run *run, const char *text, size_t size); /* its statements */

/* Runs a parsed template. `variables` is a dict. */
void jinja_interpret(const jinja_node *statements, jinja_value variables, jinja_text *out);

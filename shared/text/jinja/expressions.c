/* The parser of expressions, from the tightest binding to the loosest. */
#include "shared/text/jinja/builtins.h"
#include "shared/text/jinja/parser.h"
#include "shared/text/jinja/text.h"

#include <xxhash.h>

uint64_t jinja_key(jinja_value name)
{
    return XXH3_64bits(name.text, name.size);
}

static bool is_word(const jinja_token *token, const char *word)
{
    return (token->kind == JINJA_TOKEN_NAME || token->kind == JINJA_TOKEN_SYMBOL) &&
           token->value.text[0] == word[0] && jinja_is_word(token->value, word);
}

bool jinja_at(const jinja_parser *in, const char *word)
{
    return is_word(in->token, word);
}

bool jinja_accept(jinja_parser *in, const char *word)
{
    bool found = jinja_at(in, word);
    in->token += found;
    in->run->line = in->token->line;
    return found;
}

void jinja_unexpected(const jinja_parser *in, const char *wanted)
{
    jinja_value found = in->token->value.kind == JINJA_STRING ? in->token->value : jinja_string("a number");
    in->run->line = in->token->line;
    jinja_fail(in->run, "expected %s, but found %.*s", wanted, jinja_shown(found), found.text);
}

void jinja_expect(jinja_parser *in, const char *word)
{
    if (!jinja_accept(in, word))
        jinja_unexpected(in, word);
}

jinja_node *jinja_new_node(jinja_parser *in, jinja_node_kind kind, jinja_node *subject)
{
    jinja_node *node = jinja_allocate(in->run, 1, sizeof *node);
    *node = (jinja_node){kind, in->token->line, .subject = subject};
    return node;
}

jinja_node *jinja_named_node(jinja_parser *in, jinja_node_kind kind, jinja_node *subject)
{
    if (in->token->kind != JINJA_TOKEN_NAME)
        jinja_unexpected(in, "a name");
    jinja_node *node = jinja_new_node(in, kind, subject);
    node->value = in->token++->value;
    node->key = jinja_key(node->value);
    return node;
}

static jinja_node *constant(jinja_parser *in, jinja_value value)
{
    jinja_node *node = jinja_new_node(in, JINJA_CONSTANT, NULL);
    node->value = value;
    return node;
}

/* Whether a list goes on. It may end in a comma. */
static bool has_item(jinja_parser *in, bool is_first, const char *closing)
{
    if (!is_first && !jinja_at(in, closing))
        jinja_expect(in, ",");
    return !jinja_accept(in, closing);
}

static jinja_node *parse_collection(jinja_parser *in, jinja_kind kind, const char *closing)
{
    jinja_node *node = jinja_new_node(in, JINJA_COLLECTION, NULL);
    node->value.kind = (uint8_t)kind;
    for (jinja_node **item = &node->items; has_item(in, item == &node->items, closing);
         item = &(*item)->next) {
        *item = jinja_parse_expression(in);
        if (kind == JINJA_DICT) {
            jinja_expect(in, ":");
            item = &(*item)->next;
            *item = jinja_parse_expression(in);
        }
    }
    return node;
}

jinja_node *jinja_parse_tuple(jinja_parser *in, jinja_rule *parse_item)
{
    jinja_node *item = parse_item(in);
    if (!jinja_at(in, ","))
        return item;
    jinja_node *tuple = jinja_new_node(in, JINJA_COLLECTION, NULL);
    tuple->value.kind = JINJA_TUPLE;
    tuple->items = item;
    while (jinja_accept(in, ",") && !jinja_at(in, ")") && !jinja_at(in, "}}") && !jinja_at(in, "%}"))
        item = item->next = parse_item(in);
    return tuple;
}

static bool at_string(const jinja_parser *in)
{
    return in->token->kind == JINJA_TOKEN_LITERAL && in->token->value.kind == JINJA_STRING;
}

static jinja_node *parse_literal(jinja_parser *in)
{
    if (!at_string(in))
        return constant(in, in->token++->value);
    jinja_text joined = {in->run};
    while (at_string(in))
        jinja_write(&joined, in->token++->value);
    return constant(in, jinja_finish(&joined));
}

static jinja_node *parse_primary(jinja_parser *in)
{
    if (in->token->kind == JINJA_TOKEN_LITERAL)
        return parse_literal(in);
    if (jinja_accept(in, "true") || jinja_accept(in, "True"))
        return constant(in, jinja_boolean(true));
    if (jinja_accept(in, "false") || jinja_accept(in, "False"))
        return constant(in, jinja_boolean(false));
    if (jinja_accept(in, "none") || jinja_accept(in, "None"))
        return constant(in, JINJA_NULL);
    if (in->token->kind == JINJA_TOKEN_NAME)
        return jinja_named_node(in, JINJA_VARIABLE, NULL);
    if (jinja_accept(in, "["))
        return parse_collection(in, JINJA_LIST, "]");
    if (jinja_accept(in, "{"))
        return parse_collection(in, JINJA_DICT, "}");
    if (!jinja_accept(in, "("))
        jinja_unexpected(in, "an expression");
    if (jinja_at(in, ")"))
        return parse_collection(in, JINJA_TUPLE, ")");
    jinja_node *inner = jinja_parse_tuple(in, jinja_parse_expression);
    jinja_expect(in, ")");
    return inner;
}

static jinja_node *parse_argument(jinja_parser *in)
{
    jinja_node *node;
    if (jinja_at(in, "*") || jinja_at(in, "**")) {
        node = jinja_new_node(in, JINJA_SPREAD, NULL);
        node->operation = jinja_at(in, "*") ? JINJA_MULTIPLY : JINJA_POWER;
    } else if (in->token->kind == JINJA_TOKEN_NAME && is_word(in->token + 1, "=")) {
        node = jinja_named_node(in, JINJA_KEYWORD, NULL);
    } else {
        return jinja_parse_expression(in);
    }
    in->token++;
    node->operand = jinja_parse_expression(in);
    return node;
}

/* After the opening bracket. */
static jinja_node *with_arguments(jinja_parser *in, jinja_node *node)
{
    for (jinja_node **item = &node->items; has_item(in, item == &node->items, ")"); item = &(*item)->next)
        *item = parse_argument(in);
    return node;
}

static jinja_node *parse_bound(jinja_parser *in)
{
    return jinja_at(in, ":") || jinja_at(in, "]") ? constant(in, JINJA_NULL) : jinja_parse_expression(in);
}

static jinja_node *parse_subscript(jinja_parser *in, jinja_node *subject)
{
    jinja_node *node = jinja_new_node(in, JINJA_SUBSCRIPT, subject);
    node->operand = jinja_at(in, ":") ? parse_bound(in) : jinja_parse_tuple(in, jinja_parse_expression);
    if (jinja_accept(in, ":")) {
        node->kind = JINJA_SLICE;
        node->items = node->operand;
        node->items->next = parse_bound(in);
        node->items->next->next = jinja_accept(in, ":") ? parse_bound(in) : constant(in, JINJA_NULL);
    }
    jinja_expect(in, "]");
    return node;
}

static jinja_node *parse_dotted(jinja_parser *in, jinja_node *subject)
{
    if (in->token->value.kind != JINJA_INTEGER)
        return jinja_named_node(in, JINJA_ATTRIBUTE, subject);
    jinja_node *node = jinja_new_node(in, JINJA_SUBSCRIPT, subject);
    node->operand = parse_literal(in);
    return node;
}

static jinja_node *with_postfixes(jinja_parser *in, jinja_node *node)
{
    for (;;) {
        if (jinja_accept(in, "."))
            node = parse_dotted(in, node);
        else if (jinja_accept(in, "["))
            node = parse_subscript(in, node);
        else if (jinja_accept(in, "("))
            node = with_arguments(in, jinja_new_node(in, JINJA_CALL, node));
        else
            return node;
    }
}

/* An unknown filter or test fails only where it is reached, as it does inside Jinja's conditions. */
jinja_node *jinja_parse_filter(jinja_parser *in, jinja_node *subject)
{
    jinja_node *node = jinja_named_node(in, JINJA_FILTER, subject);
    node->builtin = jinja_find_filter(node->value);
    return jinja_accept(in, "(") ? with_arguments(in, node) : node;
}

static bool at_test_argument(const jinja_parser *in)
{
    if (in->token->kind == JINJA_TOKEN_NAME)
        return !jinja_at(in, "else") && !jinja_at(in, "or") && !jinja_at(in, "and");
    return in->token->kind == JINJA_TOKEN_LITERAL || jinja_at(in, "[") || jinja_at(in, "{");
}

static jinja_node *parse_test(jinja_parser *in, jinja_node *subject)
{
    bool is_negated = jinja_accept(in, "not");
    jinja_node *node = jinja_named_node(in, JINJA_TEST, subject);
    node->builtin = jinja_find_in(jinja_tests, node->value);
    if (jinja_accept(in, "("))
        with_arguments(in, node);
    else if (at_test_argument(in))
        node->items = with_postfixes(in, parse_primary(in));
    return is_negated ? jinja_new_node(in, JINJA_NOT, node) : node;
}

/* A sign is a product with 1 or -1. */
static jinja_node *parse_signed(jinja_parser *in)
{
    bool is_negative = jinja_accept(in, "-");
    if (!is_negative && !jinja_accept(in, "+"))
        return with_postfixes(in, parse_primary(in));
    jinja_enter(in->run);
    jinja_node *node = jinja_new_node(in, JINJA_BINARY, parse_signed(in));
    jinja_leave(in->run);
    node->operation = JINJA_MULTIPLY;
    node->operand = constant(in, jinja_integer(is_negative ? -1 : 1));
    return node;
}

static jinja_node *parse_filtered(jinja_parser *in)
{
    for (jinja_node *node = parse_signed(in);;) {
        if (jinja_accept(in, "|"))
            node = jinja_parse_filter(in, node);
        else if (jinja_accept(in, "is"))
            node = parse_test(in, node);
        else
            return node;
    }
}

static bool accept_operator(jinja_parser *in, jinja_operator first, jinja_operator last,
                            jinja_operator *found)
{
    if (last == JINJA_NOT_IN && jinja_at(in, "not") && is_word(in->token + 1, "in")) {
        in->token += 2;
        *found = JINJA_NOT_IN;
        return true;
    }
    for (*found = first; *found <= last; (*found)++)
        if (jinja_accept(in, jinja_operator_symbols[*found]))
            return true;
    return false;
}

static jinja_node *parse_arithmetic(jinja_parser *in, size_t level)
{
    static const struct {
        jinja_operator first, last;
    } levels[] = {{JINJA_ADD, JINJA_SUBTRACT},
                  {JINJA_CONCATENATE, JINJA_CONCATENATE},
                  {JINJA_MULTIPLY, JINJA_REMAINDER},
                  {JINJA_POWER, JINJA_POWER}};
    if (level == VL_COUNT(levels))
        return parse_filtered(in);
    jinja_node *node = parse_arithmetic(in, level + 1);
    for (jinja_operator found; accept_operator(in, levels[level].first, levels[level].last, &found);) {
        node = jinja_new_node(in, JINJA_BINARY, node);
        node->operation = found;
        node->operand = parse_arithmetic(in, level + 1);
    }
    return node;
}

static jinja_node *parse_comparison(jinja_parser *in)
{
    jinja_node *node = parse_arithmetic(in, 0), *links = NULL, **link = &links;
    for (jinja_operator found; accept_operator(in, JINJA_EQUAL, JINJA_NOT_IN, &found);
         link = &(*link)->next) {
        *link = jinja_new_node(in, JINJA_BINARY, NULL);
        (*link)->operation = found;
        (*link)->operand = parse_arithmetic(in, 0);
    }
    if (links) {
        node = jinja_new_node(in, JINJA_COMPARISON, node);
        node->items = links;
    }
    return node;
}

static jinja_node *parse_not(jinja_parser *in)
{
    jinja_enter(in->run);
    jinja_node *node =
        jinja_accept(in, "not") ? jinja_new_node(in, JINJA_NOT, parse_not(in)) : parse_comparison(in);
    jinja_leave(in->run);
    return node;
}

static jinja_node *parse_chain(jinja_parser *in, const char *word, jinja_node_kind kind,
                               jinja_rule *parse_operand)
{
    jinja_node *node = parse_operand(in);
    while (jinja_accept(in, word)) {
        node = jinja_new_node(in, kind, node);
        node->operand = parse_operand(in);
    }
    return node;
}

static jinja_node *parse_and(jinja_parser *in)
{
    return parse_chain(in, "and", JINJA_AND, parse_not);
}

jinja_node *jinja_parse_or(jinja_parser *in)
{
    return parse_chain(in, "or", JINJA_OR, parse_and);
}

jinja_node *jinja_parse_expression(jinja_parser *in)
{
    jinja_enter(in->run);
    jinja_node *node = jinja_parse_or(in);
    while (jinja_accept(in, "if")) {
        node = jinja_new_node(in, JINJA_CHOICE, node);
        node->condition = jinja_parse_or(in);
        node->otherwise = jinja_accept(in, "else") ? jinja_parse_expression(in)
                                                   : constant(in, jinja_undefined("an if without an else"));
    }
    jinja_leave(in->run);
    return node;
}

/* The parser of statements. Each function starts after its tag's name, and ends before the last "%}". */
#include "shared/text/jinja/parser.h"
#include "shared/text/jinja/text.h"

static jinja_node *parse_statements(jinja_parser *in);

/* Up to the name in the tag that ends it. */
static jinja_node *parse_body(jinja_parser *in)
{
    jinja_accept(in, ":");
    jinja_expect(in, "%}");
    jinja_enter(in->run);
    jinja_node *body = parse_statements(in);
    jinja_leave(in->run);
    jinja_accept(in, "{%");
    return body;
}

/* For a body in which break and continue mean something else than around it. */
static jinja_node *parse_inner_body(jinja_parser *in, bool in_loop)
{
    bool outer = in->in_loop;
    in->in_loop = in_loop;
    jinja_node *body = parse_body(in);
    in->in_loop = outer;
    return body;
}

static jinja_node *parse_if(jinja_parser *in)
{
    jinja_node *first = NULL, **branch = &first;
    do {
        *branch = jinja_new_node(in, JINJA_IF, NULL);
        (*branch)->condition = jinja_parse_tuple(in, jinja_parse_or);
        (*branch)->body = parse_body(in);
        branch = &(*branch)->otherwise;
    } while (jinja_accept(in, "elif"));
    if (jinja_accept(in, "else"))
        *branch = parse_body(in);
    jinja_expect(in, "endif");
    return first;
}

static jinja_node *parse_target(jinja_parser *in)
{
    if (jinja_accept(in, "(")) {
        jinja_enter(in->run);
        jinja_node *tuple = jinja_parse_tuple(in, parse_target);
        jinja_leave(in->run);
        jinja_expect(in, ")");
        return tuple;
    }
    jinja_node *name = jinja_named_node(in, JINJA_VARIABLE, NULL);
    return jinja_accept(in, ".") ? jinja_named_node(in, JINJA_ATTRIBUTE, name) : name;
}

static jinja_node *parse_for(jinja_parser *in)
{
    jinja_node *node = jinja_new_node(in, JINJA_FOR, NULL);
    node->target = jinja_parse_tuple(in, parse_target);
    node->key = jinja_key(jinja_string("loop"));
    jinja_expect(in, "in");
    node->subject = jinja_parse_tuple(in, jinja_parse_or);
    if (jinja_accept(in, "if"))
        node->condition = jinja_parse_expression(in);
    if (jinja_at(in, "recursive"))
        jinja_fail(in->run, "a recursive loop is not supported");
    node->body = parse_inner_body(in, true);
    if (jinja_accept(in, "else"))
        node->otherwise = parse_body(in);
    jinja_expect(in, "endfor");
    return node;
}

static jinja_node *parse_capture(jinja_parser *in, jinja_node *filters, const char *end)
{
    while (jinja_accept(in, "|"))
        filters = jinja_parse_filter(in, filters);
    jinja_node *node = jinja_new_node(in, JINJA_CAPTURE, filters);
    node->body = parse_body(in);
    jinja_expect(in, end);
    return node;
}

static jinja_node *parse_set(jinja_parser *in)
{
    jinja_node *target = jinja_parse_tuple(in, parse_target);
    jinja_node *node = jinja_accept(in, "=")
                           ? jinja_new_node(in, JINJA_SET, jinja_parse_tuple(in, jinja_parse_expression))
                           : parse_capture(in, NULL, "endset");
    node->target = target;
    return node;
}

static jinja_node *parse_filter_block(jinja_parser *in)
{
    return parse_capture(in, jinja_parse_filter(in, NULL), "endfilter");
}

/* transformers notes where its text goes. To the template it is only a scope. */
static jinja_node *parse_generation(jinja_parser *in)
{
    jinja_node *node = jinja_new_node(in, JINJA_WITH, NULL);
    node->body = parse_inner_body(in, false);
    jinja_expect(in, "endgeneration");
    return node;
}

static jinja_node *parse_with(jinja_parser *in)
{
    jinja_node *node = jinja_new_node(in, JINJA_WITH, NULL);
    for (jinja_node **item = &node->items; !jinja_at(in, "%}"); item = &(*item)->next) {
        if (item != &node->items)
            jinja_expect(in, ",");
        jinja_node *target = parse_target(in);
        jinja_expect(in, "=");
        *item = jinja_new_node(in, JINJA_SET, jinja_parse_expression(in));
        (*item)->target = target;
    }
    node->body = parse_body(in);
    jinja_expect(in, "endwith");
    return node;
}

static void parse_parameters(jinja_parser *in, jinja_node *macro)
{
    jinja_expect(in, "(");
    for (jinja_node **item = &macro->items; !jinja_accept(in, ")"); item = &(*item)->next) {
        if (item != &macro->items)
            jinja_expect(in, ",");
        *item = jinja_named_node(in, JINJA_KEYWORD, NULL);
        if (jinja_accept(in, "="))
            (*item)->operand = jinja_parse_expression(in);
    }
}

static void parse_macro_body(jinja_parser *in, jinja_node *macro, const char *end)
{
    jinja_parser again = *in;
    macro->body = parse_inner_body(in, false);
    jinja_spend_bytes(in->run, (size_t)(in->token - again.token));
    for (; again.token < in->token; again.token++) {
        macro->takes_varargs |= jinja_at(&again, "varargs");
        macro->takes_kwargs |= jinja_at(&again, "kwargs");
    }
    jinja_expect(in, end);
}

static jinja_node *parse_macro(jinja_parser *in)
{
    jinja_node *node = jinja_named_node(in, JINJA_DEFINE, NULL);
    parse_parameters(in, node);
    parse_macro_body(in, node, "endmacro");
    return node;
}

static jinja_node *parse_call_block(jinja_parser *in)
{
    jinja_node *caller = jinja_new_node(in, JINJA_DEFINE, NULL);
    caller->value = jinja_string("caller");
    if (jinja_at(in, "("))
        parse_parameters(in, caller);
    jinja_node *call = jinja_parse_expression(in);
    if (call->kind != JINJA_CALL)
        jinja_fail(in->run, "a call block needs a call");
    call->body = caller;
    parse_macro_body(in, caller, "endcall");
    return jinja_new_node(in, JINJA_PRINT, call);
}

static jinja_node *parse_loop_control(jinja_parser *in)
{
    if (!in->in_loop)
        jinja_fail(in->run, "break and continue need a loop");
    return jinja_new_node(in, jinja_is_word(in->token[-1].value, "break") ? JINJA_BREAK : JINJA_CONTINUE,
                          NULL);
}

static jinja_node *parse_tag(jinja_parser *in)
{
    static const struct {
        const char *name;
        jinja_rule *parse;
    } tags[] = {
        {"if", parse_if},
        {"for", parse_for},
        {"set", parse_set},
        {"macro", parse_macro},
        {"call", parse_call_block},
        {"filter", parse_filter_block},
        {"with", parse_with},
        {"generation", parse_generation},
        {"break", parse_loop_control},
        {"continue", parse_loop_control},
    };
    for (size_t i = 0; i < VL_COUNT(tags); i++)
        if (jinja_accept(in, tags[i].name))
            return tags[i].parse(in);
    jinja_value name = jinja_named_node(in, JINJA_VARIABLE, NULL)->value;
    jinja_fail(in->run, "the tag '%.*s' is not supported", jinja_shown(name), name.text);
}

static bool at_end_of_body(const jinja_parser *in)
{
    if (!jinja_at(in, "{%") || in->token[1].kind != JINJA_TOKEN_NAME)
        return in->token->kind == JINJA_TOKEN_END;
    jinja_value name = in->token[1].value;
    return jinja_is_word(name, "else") || jinja_is_word(name, "elif") ||
           jinja_is_word(jinja_part(name, 0, VL_MIN(name.size, 3)), "end");
}

static jinja_node *parse_statements(jinja_parser *in)
{
    jinja_node *first = NULL;
    for (jinja_node **node = &first; !at_end_of_body(in); node = &(*node)->next) {
        if (jinja_accept(in, "{%")) {
            *node = parse_tag(in);
            jinja_expect(in, "%}");
        } else if (jinja_accept(in, "{{")) {
            *node = jinja_new_node(in, JINJA_PRINT, jinja_parse_tuple(in, jinja_parse_expression));
            jinja_expect(in, "}}");
        } else {
            *node = jinja_new_node(in, JINJA_PRINT, jinja_new_node(in, JINJA_CONSTANT, NULL));
            (*node)->subject->value = in->token++->value;
        }
    }
    return first;
}

const jinja_node *jinja_parse(jinja_run *run, const char *text, size_t size)
{
    jinja_parser in = {run, jinja_tokenize(run, text, size)};
    const jinja_node *statements = parse_statements(&in);
    if (jinja_accept(&in, "{%"))
        jinja_unexpected(&in, "a tag that opens a block");
    return statements;
}

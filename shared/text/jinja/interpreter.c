#include "shared/text/jinja/tree.h"

#include "shared/text/jinja/builtins.h"

typedef struct {
    uint64_t key;
    jinja_value value;
} binding;

/* A pass of a loop, a call of a macro and a block each have one; an `if` has none. It lasts as long as the
 * run, since a macro may keep it. */
typedef struct jinja_scope {
    jinja_run *run;
    const struct jinja_scope *outer;
    binding *items;
    size_t count, capacity;
    const jinja_value *captured; /* a block's text, for its filters */
    const jinja_call *surplus;   /* a macro's arguments that no parameter took */
} scope;

typedef enum { GO_ON, BREAK, CONTINUE } outcome;

static jinja_value evaluate(scope *here, const jinja_node *node);
static outcome execute(scope *here, const jinja_node *statements, jinja_text *out);

/* Variables */

static scope *new_scope(jinja_run *run, const scope *outer)
{
    scope *inner = jinja_allocate(run, 1, sizeof *inner);
    *inner = (scope){run, outer};
    return inner;
}

static binding *find_binding(const scope *here, uint64_t key)
{
    jinja_spend_bytes(here->run, here->count + 1);
    for (size_t i = 0; i < here->count; i++)
        if (here->items[i].key == key)
            return &here->items[i];
    return NULL;
}

static void bind(scope *here, uint64_t key, jinja_value value)
{
    binding *bound = find_binding(here, key);
    if (bound)
        bound->value = value;
    else
        JINJA_PUSH(here->run, here, (binding){key, value});
}

static jinja_value surplus_arguments(const jinja_call *surplus, jinja_value name, jinja_value fallback)
{
    if (jinja_is_word(name, "kwargs"))
        return surplus->named;
    if (jinja_is_word(name, "caller"))
        return surplus->self;
    if (!jinja_is_word(name, "varargs"))
        return fallback;
    jinja_value rest = jinja_collection(surplus->run, JINJA_TUPLE);
    *rest.list = surplus->positional;
    return rest;
}

static jinja_value read_variable(const scope *here, const jinja_node *node)
{
    const jinja_call *surplus = NULL;
    for (; here; here = here->outer) {
        const binding *bound = find_binding(here, node->key);
        if (bound)
            return bound->value;
        surplus = here->surplus ? here->surplus : surplus;
    }
    const jinja_builtin *function = jinja_find_in(jinja_functions, node->value);
    if (function)
        return (jinja_value){.kind = JINJA_BUILTIN, .builtin = function};
    jinja_value undefined = node->value;
    undefined.kind = JINJA_UNDEFINED;
    return surplus ? surplus_arguments(surplus, node->value, undefined) : undefined;
}

static void assign(scope *here, const jinja_node *target, jinja_value value)
{
    jinja_run *run = here->run;
    jinja_spend_steps(run, 1);
    if (target->kind == JINJA_VARIABLE) {
        bind(here, target->key, value);
    } else if (target->kind == JINJA_ATTRIBUTE) {
        jinja_value owner = evaluate(here, target->subject);
        if (owner.kind != JINJA_NAMESPACE)
            jinja_refuse(run, "set an attribute of", owner);
        jinja_store(run, owner, target->value, value);
    } else {
        jinja_list values = jinja_items(run, value);
        size_t count = 0;
        for (target = target->items; target && count < values.count; target = target->next)
            assign(here, target, values.items[count++]);
        if (target || count < values.count)
            jinja_fail(run, "%zu values do not fit the names that they are given", values.count);
    }
}

/* Calls */

static void spread(jinja_call *call, jinja_value values, bool by_name)
{
    if (by_name && values.kind != JINJA_DICT)
        jinja_refuse(call->run, "take named arguments from", values);
    jinja_list items = by_name ? *values.list : jinja_items(call->run, values);
    for (size_t i = 0; i < items.count; i++)
        JINJA_PUSH(call->run, by_name ? call->named.list : &call->positional, items.items[i]);
}

static jinja_call read_arguments(scope *here, const jinja_node *node, jinja_value self)
{
    jinja_run *run = here->run;
    jinja_call call = {run, self, .named = jinja_collection(run, JINJA_DICT)};
    for (const jinja_node *item = node->items; item; item = item->next) {
        bool is_plain = item->kind != JINJA_KEYWORD && item->kind != JINJA_SPREAD;
        jinja_value value = evaluate(here, is_plain ? item : item->operand);
        if (is_plain)
            JINJA_PUSH(run, &call.positional, value);
        else if (item->kind == JINJA_KEYWORD)
            jinja_store(run, call.named, item->value, value);
        else
            spread(&call, value, item->operation == JINJA_POWER);
    }
    run->line = node->line;
    return call;
}

static bool take_argument(jinja_call *call, jinja_value name, jinja_value *value)
{
    if (call->positional.count) {
        *value = call->positional.items[0];
        call->positional = (jinja_list){call->positional.items + 1, call->positional.count - 1};
        return true;
    }
    jinja_value *named = jinja_lookup(call->run, call->named, name);
    if (!named)
        return false;
    *value = *named;
    jinja_list *pairs = call->named.list;
    memmove(named - 1, named + 1, (size_t)(pairs->items + pairs->count - named - 1) * sizeof *named);
    pairs->count -= 2;
    return true;
}

/* The call's `self` is the macro's `caller`. */
static jinja_value call_macro(jinja_value macro, jinja_call given)
{
    jinja_run *run = given.run;
    jinja_call *call = jinja_allocate(run, 1, sizeof *call);
    *call = given;
    scope *inner = new_scope(run, macro.scope);
    inner->surplus = call;
    for (const jinja_node *parameter = macro.macro->items; parameter; parameter = parameter->next) {
        jinja_value value = parameter->value;
        value.kind = JINJA_UNDEFINED;
        if (!take_argument(call, parameter->value, &value) && parameter->operand)
            value = evaluate(inner, parameter->operand);
        bind(inner, parameter->key, value);
    }
    if ((call->positional.count && !macro.macro->takes_varargs) ||
        (call->named.list->count && !macro.macro->takes_kwargs))
        jinja_fail(run, "the macro '%.*s' gets an argument that it does not take",
                   jinja_shown(macro.macro->value), macro.macro->value.text);
    jinja_text out = {run};
    execute(inner, macro.macro->body, &out);
    return jinja_finish(&out);
}

static jinja_value as_macro(scope *here, const jinja_node *definition)
{
    return (jinja_value){.kind = JINJA_MACRO, .macro = definition, .scope = here};
}

static jinja_value evaluate_call(scope *here, const jinja_node *node)
{
    jinja_value callee = evaluate(here, node->subject);
    if (callee.kind == JINJA_MACRO) {
        jinja_value caller = node->body ? as_macro(here, node->body) : jinja_undefined("caller");
        return call_macro(callee, read_arguments(here, node, caller));
    }
    if (callee.kind == JINJA_UNDEFINED)
        jinja_need(here->run, NULL, node->subject->kind == JINJA_ATTRIBUTE ? "method" : "function", callee);
    if (callee.kind != JINJA_BUILTIN)
        jinja_refuse(here->run, "call", callee);
    return jinja_apply(callee.builtin, read_arguments(here, node, callee.self ? *callee.self : JINJA_NULL));
}

/* Expressions */

static jinja_value evaluate_collection(scope *here, const jinja_node *node)
{
    jinja_value collection = jinja_collection(here->run, node->value.kind);
    for (const jinja_node *item = node->items; item; item = item->next) {
        jinja_value value = evaluate(here, item);
        if (collection.kind != JINJA_DICT) {
            jinja_append(here->run, collection, value);
            continue;
        }
        item = item->next;
        jinja_store(here->run, collection, value, evaluate(here, item));
    }
    return collection;
}

static jinja_value evaluate_comparison(scope *here, const jinja_node *links, jinja_value left)
{
    for (; links; links = links->next) {
        jinja_value right = evaluate(here, links->operand);
        if (!jinja_operate(here->run, links->operation, left, right).integer)
            return jinja_boolean(false);
        left = right;
    }
    return jinja_boolean(true);
}

static jinja_value evaluate_slice(scope *here, const jinja_node *bounds, jinja_value subject)
{
    jinja_value start = evaluate(here, bounds), stop = evaluate(here, bounds->next);
    return jinja_slice(here->run, subject, start, stop, evaluate(here, bounds->next->next));
}

/* The kinds that start by evaluating their subject. */
static jinja_value evaluate_on(scope *here, const jinja_node *node, jinja_value subject)
{
    jinja_run *run = here->run;
    switch (node->kind) {
    case JINJA_ATTRIBUTE:
        return jinja_attribute(run, subject, node->value);
    case JINJA_SUBSCRIPT:
        return jinja_subscript(run, subject, evaluate(here, node->operand));
    case JINJA_SLICE:
        return evaluate_slice(here, node->items, subject);
    case JINJA_NOT:
        return jinja_boolean(!jinja_truth(subject));
    case JINJA_AND:
    case JINJA_OR:
        return jinja_truth(subject) == (node->kind == JINJA_OR) ? subject : evaluate(here, node->operand);
    case JINJA_BINARY:
        return jinja_operate(run, node->operation, subject, evaluate(here, node->operand));
    case JINJA_COMPARISON:
        return evaluate_comparison(here, node->items, subject);
    default:
        jinja_need(run, node->builtin, node->kind == JINJA_TEST ? "test" : "filter", node->value);
        return jinja_apply(node->builtin, read_arguments(here, node, subject));
    }
}

static jinja_value evaluate(scope *here, const jinja_node *node)
{
    if (!node) {
        VL_ASSERT(here->captured);
        return *here->captured;
    }
    jinja_run *run = here->run;
    jinja_value value;
    run->line = node->line;
    jinja_enter(run);
    if (node->kind == JINJA_CONSTANT)
        value = node->value;
    else if (node->kind == JINJA_VARIABLE)
        value = read_variable(here, node);
    else if (node->kind == JINJA_COLLECTION)
        value = evaluate_collection(here, node);
    else if (node->kind == JINJA_CALL)
        value = evaluate_call(here, node);
    else if (node->kind == JINJA_CHOICE)
        value =
            evaluate(here, jinja_truth(evaluate(here, node->condition)) ? node->subject : node->otherwise);
    else
        value = evaluate_on(here, node, evaluate(here, node->subject));
    jinja_leave(run);
    return value;
}

/* Statements */

static jinja_list passing_items(scope *inner, const jinja_node *node, jinja_list items)
{
    jinja_list passing = {0};
    for (size_t i = 0; i < items.count; i++) {
        assign(inner, node->target, items.items[i]);
        if (jinja_truth(evaluate(inner, node->condition)))
            JINJA_PUSH(inner->run, &passing, items.items[i]);
    }
    return passing;
}

static outcome execute_for(scope *here, const jinja_node *node, jinja_text *out)
{
    jinja_run *run = here->run;
    scope *inner = new_scope(run, here);
    jinja_list items = jinja_items(run, evaluate(here, node->subject));
    jinja_loop *loop = jinja_allocate(run, 1, sizeof *loop);
    *loop = (jinja_loop){node->condition ? passing_items(inner, node, items) : items};
    bool any_pass_ended = false; /* Jinja runs `else` also if break or continue cut every pass short */
    for (size_t i = 0; i < loop->items.count; i++) {
        loop->index = i;
        inner->count = 0;
        bind(inner, node->key, (jinja_value){.kind = JINJA_LOOP, .loop = loop});
        assign(inner, node->target, loop->items.items[i]);
        outcome result = execute(inner, node->body, out);
        any_pass_ended |= result == GO_ON;
        if (result == BREAK)
            break;
    }
    inner->count = 0;
    return any_pass_ended ? GO_ON : execute(inner, node->otherwise, out);
}

static outcome execute_capture(scope *here, const jinja_node *node, jinja_text *out)
{
    scope *inner = new_scope(here->run, here);
    jinja_text captured = {here->run};
    outcome result = execute(inner, node->body, &captured);
    if (result != GO_ON)
        return result;
    jinja_value text = jinja_finish(&captured);
    inner->captured = &text;
    jinja_value filtered = evaluate(inner, node->subject);
    inner->captured = NULL;
    if (node->target)
        assign(here, node->target, filtered);
    else
        jinja_write(out, jinja_str(here->run, filtered));
    return GO_ON;
}

static outcome execute_with(scope *here, const jinja_node *node, jinja_text *out)
{
    scope *inner = new_scope(here->run, here);
    for (const jinja_node *item = node->items; item; item = item->next)
        assign(inner, item->target, evaluate(here, item->subject));
    return execute(inner, node->body, out);
}

static outcome execute_one(scope *here, const jinja_node *node, jinja_text *out)
{
    switch (node->kind) {
    case JINJA_PRINT:
        jinja_write(out, jinja_str(here->run, evaluate(here, node->subject)));
        return GO_ON;
    case JINJA_IF:
        return execute(here, jinja_truth(evaluate(here, node->condition)) ? node->body : node->otherwise,
                       out);
    case JINJA_FOR:
        return execute_for(here, node, out);
    case JINJA_SET:
        assign(here, node->target, evaluate(here, node->subject));
        return GO_ON;
    case JINJA_CAPTURE:
        return execute_capture(here, node, out);
    case JINJA_DEFINE:
        bind(here, node->key, as_macro(here, node));
        return GO_ON;
    case JINJA_WITH:
        return execute_with(here, node, out);
    default:
        return node->kind == JINJA_BREAK ? BREAK : CONTINUE;
    }
}

static outcome execute(scope *here, const jinja_node *statements, jinja_text *out)
{
    outcome result = GO_ON;
    jinja_enter(here->run);
    for (const jinja_node *node = statements; node && result == GO_ON; node = node->next) {
        jinja_spend_steps(here->run, 1);
        result = execute_one(here, node, out);
    }
    jinja_leave(here->run);
    return result;
}

void jinja_interpret(const jinja_node *statements, jinja_value variables, jinja_text *out)
{
    scope *top = new_scope(out->run, NULL);
    for (size_t i = 0; i < variables.list->count; i += 2)
        bind(top, jinja_key(variables.list->items[i]), variables.list->items[i + 1]);
    execute(top, statements, out);
}

#include "shared/text/jinja/jinja.h"

#include "shared/text/jinja/tree.h"

#include <stdlib.h>

/* The budgets of a rendering grow with its variables, so that a long chat fits, and a template that runs away
 * on a short one stops at once. */
enum { STEPS = 1 << 20, STEPS_PER_VALUE = 1000, STEPS_PER_BYTE = 4, DEPTH = 600 };
enum { BYTES = 16 * VL_MIB, BYTES_PER_VALUE = 16 * VL_KIB, BYTES_PER_BYTE = 256 };
enum { PARSER_BYTES = 64 * VL_MIB, PARSER_DEPTH = 200 };
static const int64_t most_bytes = 2 * (int64_t)VL_GIB;

struct vl_jinja {
    jinja_run memory;
    const jinja_node *statements;
};

typedef struct {
    const char *text;
    size_t size;
    vl_jinja *template;
} parsing;

static void parse(jinja_run *run, void *context)
{
    parsing *job = context;
    job->template->statements = jinja_parse(run, job->text, job->size);
}

vl_status vl_jinja_parse(const char *text, size_t size, vl_jinja **out, vl_error *err)
{
    vl_jinja *template = vl_allocate(1, sizeof *template);
    template->memory = (jinja_run){STEPS, PARSER_BYTES, PARSER_DEPTH};
    vl_status status = jinja_try(&template->memory, parse, &(parsing){text, size, template}, err);
    *out = status == VL_OK ? template : NULL;
    if (status != VL_OK)
        vl_jinja_free(template);
    return status;
}

void vl_jinja_free(vl_jinja *template)
{
    if (template)
        jinja_release(&template->memory);
    free(template);
}

static int compare_sources(const void *first, const void *second)
{
    uintptr_t one = (uintptr_t)((const vl_jinja_source *)first)->value;
    uintptr_t other = (uintptr_t)((const vl_jinja_source *)second)->value;
    return (one > other) - (one < other);
}

static jinja_value adopt_text(jinja_run *run, const char *text, size_t size, int32_t origin)
{
    run->steps += STEPS_PER_BYTE * (int64_t)size;
    run->bytes += BYTES_PER_BYTE * (int64_t)size;
    return (jinja_value){.kind = JINJA_STRING, .origin = origin, .text = text, .size = size};
}

static jinja_value with_origins(jinja_run *run, jinja_value string, const vl_text_origin *spans)
{
    jinja_text text = {run};
    for (; text.size < string.size; spans++)
        jinja_write_bytes(&text, string.text + spans->first, spans->end - spans->first, spans->origin);
    return jinja_finish(&text);
}

static jinja_value adopt(jinja_run *run, const vl_jinja_input *input, json_t *json, int32_t origin)
{
    const vl_jinja_source *source = origin == VL_OWN_TEXT && input->sources.count
                                        ? bsearch(&(vl_jinja_source){json}, input->sources.items,
                                                  input->sources.count, sizeof *source, compare_sources)
                                        : NULL;
    origin = source ? source->origin : origin;
    run->steps += STEPS_PER_VALUE;
    run->bytes += BYTES_PER_VALUE;
    jinja_enter(run);
    jinja_value value = JINJA_NULL;
    if (json_is_object(json)) {
        value = jinja_collection(run, JINJA_DICT);
        for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
            const char *key = json_object_iter_key(at);
            jinja_append(run, value, adopt_text(run, key, strlen(key), origin));
            jinja_append(run, value, adopt(run, input, json_object_iter_value(at), origin));
        }
    } else if (json_is_array(json)) {
        value = jinja_collection(run, JINJA_LIST);
        for (size_t i = 0; i < json_array_size(json); i++)
            jinja_append(run, value, adopt(run, input, json_array_get(json, i), origin));
    } else if (json_is_string(json)) {
        value = adopt_text(run, json_string_value(json), json_string_length(json), origin);
        if (source && source->spans)
            value = with_origins(run, value, source->spans);
    } else if (json_is_number(json)) {
        value =
            json_is_real(json) ? jinja_real(json_real_value(json)) : jinja_integer(json_integer_value(json));
    } else if (json_is_boolean(json)) {
        value = jinja_boolean(json_is_true(json));
    }
    jinja_leave(run);
    if (value.kind != JINJA_STRING)
        value.origin = origin;
    return value;
}

typedef struct {
    const vl_jinja *template;
    const vl_jinja_input *input;
    vl_rendering *out;
} render_job;

static void render(jinja_run *run, void *context)
{
    render_job *job = context;
    jinja_value variables = adopt(run, job->input, job->input->variables, VL_OWN_TEXT);
    run->bytes = VL_MIN(run->bytes, most_bytes);
    jinja_text text = {run};
    jinja_interpret(job->template->statements, variables, &text);
    vl_buffer_append(&job->out->text, text.size ? text.data : "", text.size);
    for (size_t i = 0; i < text.marks.count; i++) {
        const jinja_mark *mark = &text.marks.items[i];
        size_t end = i + 1 < text.marks.count ? mark[1].first : text.size;
        VL_PUSH(&job->out->origins, (vl_text_origin){mark->first, end, mark->origin});
    }
}

vl_status vl_jinja_render(const vl_jinja *template, vl_jinja_input *input, vl_rendering *out, vl_error *err)
{
    VL_ASSERT(json_is_object(input->variables));
    if (input->sources.count)
        qsort(input->sources.items, input->sources.count, sizeof *input->sources.items, compare_sources);
    vl_buffer_truncate(&out->text, 0);
    out->origins.count = 0;
    jinja_run run = {STEPS, BYTES, DEPTH, .line = 1, .now = &input->now};
    vl_status status = jinja_try(&run, render, &(render_job){template, input, out}, err);
    out->asked_the_time = run.asked_the_time;
    out->was_refused = run.was_refused;
    jinja_release(&run);
    return status;
}

void vl_rendering_free(vl_rendering *rendering)
{
    vl_buffer_free(&rendering->text);
    free(rendering->origins.items);
    *rendering = (vl_rendering){0};
}

/* Jinja, as transformers runs chat templates: sandboxed, with trim_blocks, lstrip_blocks and loop controls. A
 * template reaches nothing but its variables, and its steps, depth and memory are bounded. Each byte that it
 * writes keeps the origin of the value that it came from. */
#pragma once

#include "shared/base/memory.h"

#include <jansson.h>
#include <time.h>

typedef struct vl_jinja vl_jinja;

/* An error names the line, and any syntax that this subset lacks. */
vl_status vl_jinja_parse(const char *text, size_t size, vl_jinja **out, vl_error *err);
void vl_jinja_free(vl_jinja *template); /* NULL is fine */

/* The origin of the template's own text, and of variables that have no other. The caller numbers the rest. */
enum { VL_OWN_TEXT };

typedef struct {
    size_t first, end;
    int32_t origin;
} vl_text_origin;

/* A value among the variables, and the origin of all that is in it. */
typedef struct {
    const json_t *value;
    int32_t origin;
    vl_text_origin *spans; /* NULL, or those of a string of several origins; they cover it in order */
} vl_jinja_source;

typedef struct {
    json_t *variables;                /* an object */
    VL_LIST(vl_jinja_source) sources; /* rendering reorders them */
    struct tm now;                    /* for strftime_now() */
} vl_jinja_input;

/* Start from {0}. The origins cover the text in order. None is empty, and neighbours differ. */
typedef struct {
    vl_buffer text;
    VL_LIST(vl_text_origin) origins;
    bool asked_the_time;
    bool was_refused; /* it failed because the template called raise_exception() */
} vl_rendering;

/* Replaces what `out` held. A failure is VL_BAD_DATA. Safe from any thread. */
vl_status vl_jinja_render(const vl_jinja *template, vl_jinja_input *input, vl_rendering *out, vl_error *err);
void vl_rendering_free(vl_rendering *rendering);

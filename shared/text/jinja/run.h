/* One run of the parser or the renderer: its memory and its budgets. All memory is released together, so a
 * failure jumps straight back to jinja_try(). */
#pragma once

#include "shared/base/memory.h"

#include <setjmp.h>
#include <time.h>

typedef struct {
    int64_t steps, bytes; /* left to spend */
    int depth;            /* levels left */
    int line;             /* for messages */
    const struct tm *now;
    bool asked_the_time, was_refused;

    struct jinja_block *blocks;
    char *spare;
    size_t spare_size;
    jmp_buf escape;
    vl_error *err;
} jinja_run;

vl_status jinja_try(jinja_run *run, void (*work)(jinja_run *run, void *context), void *context,
                    vl_error *err);
__attribute__((noreturn)) void jinja_fail(jinja_run *run, const char *format, ...) VL_PRINTF(2);
void jinja_release(jinja_run *run);

void *jinja_allocate(jinja_run *run, size_t count, size_t size); /* not zeroed */
/* Returns `items`, or a copy of the first `count`, with room for `more`. */
void *jinja_grow(jinja_run *run, void *items, size_t count, size_t *capacity, size_t more, size_t size);

#define JINJA_PUSH(run, list, ...)                                                                      \
    do {                                                                                                \
        (list)->items =                                                                                 \
            jinja_grow(run, (list)->items, (list)->count, &(list)->capacity, 1, sizeof *(list)->items); \
        (list)->items[(list)->count++] = (__VA_ARGS__);                                                 \
    } while (0)

/* Whatever takes time in proportion to its input pays for it with one of these two. */
void jinja_spend_steps(jinja_run *run, size_t steps);
void jinja_spend_bytes(jinja_run *run, size_t bytes);

/* Around every recursive call. Entering costs a step. */
void jinja_enter(jinja_run *run);
static inline void jinja_leave(jinja_run *run)
{
    run->depth++;
}

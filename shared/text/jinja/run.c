#include "shared/text/jinja/run.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct jinja_block {
    struct jinja_block *next;
    char bytes[];
};

vl_status jinja_try(jinja_run *run, void (*work)(jinja_run *run, void *context), void *context, vl_error *err)
{
    run->err = err;
    if (setjmp(run->escape))
        return VL_BAD_DATA;
    work(run, context);
    return VL_OK;
}

void jinja_fail(jinja_run *run, const char *format, ...)
{
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    vl_error_set(run->err, VL_BAD_DATA, "line %d: %s", run->line, cause);
    longjmp(run->escape, 1);
}

void jinja_release(jinja_run *run)
{
    while (run->blocks) {
        struct jinja_block *block = run->blocks;
        run->blocks = block->next;
        free(block);
    }
}

void jinja_spend_steps(jinja_run *run, size_t steps)
{
    if (steps > (size_t)run->steps)
        jinja_fail(run, "the template takes too many steps");
    run->steps -= (int64_t)steps;
}

void jinja_spend_bytes(jinja_run *run, size_t bytes)
{
    if (bytes > (size_t)run->bytes)
        jinja_fail(run, "the template makes too much text");
    run->bytes -= (int64_t)bytes;
}

void jinja_enter(jinja_run *run)
{
    jinja_spend_steps(run, 1);
    if (--run->depth < 0)
        jinja_fail(run, "the template nests too deeply");
}

static char *add_block(jinja_run *run, size_t size)
{
    struct jinja_block *block = vl_allocate_raw(1, sizeof *block + size);
    block->next = run->blocks;
    run->blocks = block;
    return block->bytes;
}

void *jinja_allocate(jinja_run *run, size_t count, size_t size)
{
    enum { BLOCK_BYTES = 16 * VL_KIB, ALIGNMENT = 8 };
    size_t bytes;
    jinja_spend_bytes(run, __builtin_mul_overflow(count, size, &bytes) ? SIZE_MAX : bytes);
    bytes = (size_t)vl_round_up((int64_t)VL_MAX(bytes, 1), ALIGNMENT);
    if (bytes > BLOCK_BYTES / 4)
        return add_block(run, bytes);
    if (bytes > run->spare_size) {
        run->spare = add_block(run, BLOCK_BYTES);
        run->spare_size = BLOCK_BYTES;
    }
    run->spare += bytes;
    run->spare_size -= bytes;
    return run->spare - bytes;
}

void *jinja_grow(jinja_run *run, void *items, size_t count, size_t *capacity, size_t more, size_t size)
{
    if (count + more <= *capacity)
        return items;
    *capacity = VL_MAX(count + more, 2 * count + 4);
    void *larger = jinja_allocate(run, *capacity, size);
    return count ? memcpy(larger, items, count * size) : larger;
}

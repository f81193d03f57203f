#include "kernels/profile.h"

#include "kernels/work.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LABEL_SIZE = 64 };
enum { FLOPS_PER_BYTE = 240 }; /* below which memory bounds an operation, such as an adapter's matmul */

/* Calls of one operation that differ at most in their rows. */
typedef struct {
    char label[LABEL_SIZE];
    int64_t calls;
    double flops, bytes, seconds;
} line;

typedef struct {
    vl_event *start, *end;
    size_t line;
} timing;

typedef struct vl_profile {
    VL_LIST(line) lines;
    VL_LIST(timing) timings;
    size_t timed; /* the timings after these are spare */
} profile;

bool vl_begin(const vl_kernels *k, double flops, double bytes, const char *label_format, ...)
{
    profile *p = k->profile;
    if (k->flops)
        *k->flops += flops;
    if (!p)
        return !k->rehearses;
    line fresh = {0};
    va_list arguments;
    va_start(arguments, label_format);
    vsnprintf(fresh.label, sizeof fresh.label, label_format, arguments);
    va_end(arguments);
    size_t at = 0;
    while (at < p->lines.count && strcmp(p->lines.items[at].label, fresh.label) != 0)
        at++;
    if (at == p->lines.count)
        VL_PUSH(&p->lines, fresh);
    p->lines.items[at].calls++;
    p->lines.items[at].flops += flops;
    p->lines.items[at].bytes += bytes;
    if (k->rehearses)
        return false;

    if (p->timed == p->timings.count)
        VL_PUSH(&p->timings, (timing){k->event_create(k), k->event_create(k)});
    p->timings.items[p->timed].line = at;
    k->range(k, fresh.label);
    k->event_record(k, p->timings.items[p->timed].start, VL_COMPUTE_STREAM);
    return true;
}

void vl_end(const vl_kernels *k)
{
    profile *p = k->profile;
    if (!p)
        return;
    k->event_record(k, p->timings.items[p->timed++].end, VL_COMPUTE_STREAM);
    k->range(k, NULL);
}

void vl_profile_start(vl_kernels *k)
{
    k->profile = vl_allocate(1, sizeof *k->profile);
}

void vl_profile_stop(vl_kernels *k)
{
    profile *p = k->profile;
    if (!p)
        return;
    for (size_t i = 0; i < p->timings.count; i++) {
        k->event_destroy(k, p->timings.items[i].start);
        k->event_destroy(k, p->timings.items[i].end);
    }
    free(p->timings.items);
    free(p->lines.items);
    free(p);
    k->profile = NULL;
}

void vl_profile_add_work(const vl_kernels *k, vl_work *work)
{
    for (size_t i = 0; i < k->profile->lines.count; i++) {
        const line *l = &k->profile->lines.items[i];
        double *flops = vl_starts_with(l->label, "attention_backward") ? &work->attention_backward_flops
                        : vl_starts_with(l->label, "attention")        ? &work->attention_flops
                        : vl_ends_with(l->label, " fp8")               ? &work->fp8_flops
                                                                       : &work->matmul_flops;
        if (l->flops > FLOPS_PER_BYTE * l->bytes)
            *flops += l->flops;
        else
            work->bytes += l->bytes;
        work->calls += (double)l->calls;
    }
}

static int slowest_first(const void *left, const void *right)
{
    double a = ((const line *)left)->seconds, b = ((const line *)right)->seconds;
    return (a < b) - (a > b);
}

static void print_line(vl_buffer *out, const line *l, double whole)
{
    vl_buffer_printf(out, "%-48s %6" PRId64 " %10.2f %5.1f%%", l->label, l->calls, l->seconds * 1e3,
                     whole > 0 ? 100 * l->seconds / whole : 0);
    if (l->seconds > 0 && l->flops > 0)
        vl_buffer_printf(out, " %8.*f TFLOP/s", l->flops / l->seconds < 1e13 ? 3 : 0,
                         l->flops / l->seconds / 1e12);
    else if (l->seconds > 0 && l->bytes > 0)
        vl_buffer_printf(out, " %8.0f GB/s", l->bytes / l->seconds / 1e9);
    vl_buffer_append_text(out, "\n");
}

static void print_report(const vl_kernels *k, vl_buffer *out)
{
    profile *p = k->profile;
    line whole = {"total", (int64_t)p->timed}, between = {"between operations", (int64_t)p->timed - 1};
    whole.seconds = between.seconds =
        k->event_seconds(k, p->timings.items[0].start, p->timings.items[p->timed - 1].end);
    for (size_t i = 0; i < p->timed; i++) {
        const timing *t = &p->timings.items[i];
        double seconds = k->event_seconds(k, t->start, t->end);
        p->lines.items[t->line].seconds += seconds;
        between.seconds -= seconds;
    }
    qsort(p->lines.items, p->lines.count, sizeof(line), slowest_first);
    vl_buffer_printf(out, "%-48s %6s %10s %6s %8s\n", "operation", "calls", "ms", "share", "rate");
    for (size_t i = 0; i < p->lines.count; i++) {
        print_line(out, &p->lines.items[i], whole.seconds);
        whole.flops += p->lines.items[i].flops;
    }
    print_line(out, &between, whole.seconds);
    print_line(out, &whole, whole.seconds);
}

vl_status vl_profile_report(const vl_kernels *k, vl_buffer *out, vl_error *err)
{
    profile *p = k->profile;
    vl_status status = VL_OK;
    if (out && p->timed > 0) {
        status = k->host_wait(k, p->timings.items[p->timed - 1].end, err);
        if (status == VL_OK)
            print_report(k, out);
    }
    p->timed = p->lines.count = 0;
    return status;
}

/* The loop around an operation, which times it. */
#include "tests/kernels/harness/record.h"

#include "shared/base/log.h"

#include <stdio.h>

enum { MOST_CALLS = 1000 };

static void start_timing(trial *t)
{
    const vl_kernels *k = t->k;
    double each = (vl_seconds() - t->repeat.began) / (double)VL_MAX(t->repeat.calls - 1, 1);
    t->repeat.warm_calls = t->repeat.calls;
    t->repeat.last_call = t->repeat.calls + 1 + (int64_t)VL_MIN(t->timing_seconds / each, MOST_CALLS);
    t->repeat.start = k->event_create(k);
    t->repeat.end = k->event_create(k);
    k->event_record(k, t->repeat.start, VL_COMPUTE_STREAM);
}

static void finish_timing(trial *t, const char *label, double flops, double bytes)
{
    const vl_kernels *k = t->k;
    k->event_record(k, t->repeat.end, VL_COMPUTE_STREAM);
    if (trial_wait(t)) {
        double each = k->event_seconds(k, t->repeat.start, t->repeat.end) /
                      (double)(t->repeat.calls - t->repeat.warm_calls);
        printf("%-44s %-16s %9.3f ms %8.1f %s\n", t->test->name, label, each * 1e3,
               (flops > 0 ? flops / 1e12 : bytes / 1e9) / each, flops > 0 ? "TFLOP/s" : "GB/s");
    }
    k->event_destroy(k, t->repeat.start);
    k->event_destroy(k, t->repeat.end);
}

/* The first call loads kernels, so the clock starts after it. */
static bool warm_up(trial *t)
{
    if (!trial_wait(t))
        return false;
    if (t->repeat.calls == 1)
        t->repeat.began = vl_seconds();
    else if (t->repeat.calls == CONTEST_CALLS || vl_seconds() - t->repeat.began > 2 * t->timing_seconds)
        start_timing(t);
    return true;
}

bool trial_repeat(trial *t, const char *label, double flops, double bytes)
{
    bool again = t->repeat.calls == 0;
    if (!again && t->timing_seconds > 0)
        again = t->repeat.last_call ? t->repeat.calls < t->repeat.last_call : warm_up(t);
    if (!again && t->repeat.last_call)
        finish_timing(t, label, flops, bytes);
    t->repeat.calls = again ? t->repeat.calls + 1 : 0;
    t->repeat.last_call = again ? t->repeat.last_call : 0;
    return again;
}

bool trial_is_timed(const trial *t)
{
    return t->timing_seconds > 0;
}

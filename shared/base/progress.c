#include "shared/base/progress.h"

#include "shared/base/log.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static const double quiet_seconds = 1, terminal_period_seconds = 0.2, log_period_seconds = 10;
static const char FULL_BAR[] = "####################";
enum { BAR_WIDTH = sizeof FULL_BAR - 1 };

struct vl_progress {
    pthread_mutex_t lock;
    char *what;
    const char *unit;
    int64_t done, total;
    double started, next_report;
    bool reported;
};

vl_progress *vl_progress_start(const char *what, const char *unit, int64_t total)
{
    vl_progress *progress = vl_allocate(1, sizeof *progress);
    *progress =
        (vl_progress){.what = vl_copy_text(what), .unit = unit, .total = total, .started = vl_seconds()};
    progress->next_report = progress->started + quiet_seconds;
    pthread_mutex_init(&progress->lock, NULL);
    return progress;
}

static vl_phrase amount(const vl_progress *progress, int64_t count)
{
    if (!progress->unit)
        return vl_size((double)count);
    vl_phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "%" PRId64 " %s", count, progress->unit);
    return phrase;
}

static void report(const vl_progress *progress, double now)
{
    if (!progress->total || !progress->done) {
        vl_log_transient("%s: %s", progress->what, amount(progress, progress->done).text);
        return;
    }
    double share = (double)progress->done / (double)progress->total;
    char bar[BAR_WIDTH + 4] = "";
    if (vl_log_is_terminal())
        snprintf(bar, sizeof bar, "[%-*.*s] ", BAR_WIDTH, (int)(VL_MIN(share, 1) * BAR_WIDTH), FULL_BAR);
    vl_log_transient("%s: %s%.0f%% of %s, %s left", progress->what, bar, 100 * share,
                     amount(progress, progress->total).text,
                     vl_duration((now - progress->started) * (1 - share) / share).text);
}

void vl_progress_add(vl_progress *progress, int64_t done)
{
    if (!progress)
        return;
    double now = vl_seconds();
    pthread_mutex_lock(&progress->lock);
    progress->done += done;
    if (now >= progress->next_report) {
        report(progress, now);
        progress->reported = true;
        progress->next_report = now + (vl_log_is_terminal() ? terminal_period_seconds : log_period_seconds);
    }
    pthread_mutex_unlock(&progress->lock);
}

void vl_progress_finish(vl_progress *progress)
{
    if (!progress)
        return;
    if (progress->reported)
        vl_log("%s: %s in %s", progress->what, amount(progress, progress->done).text,
               vl_duration(vl_seconds() - progress->started).text);
    pthread_mutex_destroy(&progress->lock);
    free(progress->what);
    free(progress);
}

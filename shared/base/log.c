#include "shared/base/log.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

double vl_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void vl_sleep_ms(int64_t ms)
{
    struct timespec left = {.tv_sec = ms / 1000, .tv_nsec = ms % 1000 * 1000000};
    while (nanosleep(&left, &left) != 0 && errno == EINTR)
        continue;
}

bool vl_log_is_terminal(void)
{
    return isatty(STDERR_FILENO);
}

void vl_append_printable(vl_buffer *out, const char *text, size_t size)
{
    const unsigned char *bytes = (const unsigned char *)text;
    vl_buffer_extend(out, 0);
    for (size_t i = 0; i < size; i++) {
        bool c0 = (bytes[i] < 0x20 && bytes[i] != '\n' && bytes[i] != '\t') || bytes[i] == 0x7f;
        bool c1 = bytes[i] == 0xc2 && i + 1 < size && bytes[i + 1] >= 0x80 && bytes[i + 1] < 0xa0;
        i += c1;
        if (c0 || c1)
            vl_buffer_printf(out, "\\x%02x", bytes[i]);
        else
            vl_buffer_append(out, &bytes[i], 1);
    }
}

/* One write per line keeps the lines of threads and processes apart. */
VL_VPRINTF(3)
static void print_line(const char *label, bool transient, const char *format, va_list arguments)
{
    bool terminal = vl_log_is_terminal();
    vl_buffer text = {0}, line = {0};
    vl_buffer_vprintf(&text, format, arguments);
    vl_buffer_printf(&line, "%s%s", terminal ? "\r\033[K" : "", label);
    /* A transient line must not wrap, or only its last row would be replaced. */
    if (terminal && transient)
        vl_buffer_append_text(&line, "\033[?7l");
    vl_append_printable(&line, text.data, text.size);
    vl_buffer_append_text(&line, terminal && transient ? "\033[?7h\r" : "\n");
    fwrite(line.data, 1, line.size, stderr);
    vl_buffer_free(&text);
    vl_buffer_free(&line);
}

void vl_log(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line("", false, format, arguments);
    va_end(arguments);
}

void vl_warn(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line("warning: ", false, format, arguments);
    va_end(arguments);
}

void vl_log_transient(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line("", true, format, arguments);
    va_end(arguments);
}

void vl_log_error(const vl_error *err)
{
    vl_log("%s%s", err->status == VL_STOPPED ? "" : "error: ", err->message);
}

vl_phrase vl_duration(double seconds)
{
    vl_phrase phrase;
    int whole = (int)VL_MIN(VL_MAX(seconds, 0), 1e9);
    if (whole >= 86400)
        snprintf(phrase.text, sizeof phrase.text, "%dd %02dh", whole / 86400, whole % 86400 / 3600);
    else if (whole >= 3600)
        snprintf(phrase.text, sizeof phrase.text, "%dh %02dm", whole / 3600, whole % 3600 / 60);
    else if (whole >= 60)
        snprintf(phrase.text, sizeof phrase.text, "%dm %02ds", whole / 60, whole % 60);
    else
        snprintf(phrase.text, sizeof phrase.text, "%.1fs", seconds);
    return phrase;
}

vl_phrase vl_size(double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < VL_COUNT(units); unit++)
        bytes /= 1024;
    vl_phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "%.*f %s", unit ? 1 : 0, bytes, units[unit]);
    return phrase;
}

/* Progress */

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
    /* The first report may come at the first of many items that end together, and tells no rate. */
    char left[sizeof(vl_phrase) + sizeof ",  left"] = "";
    if (progress->reported)
        snprintf(left, sizeof left, ", %s left",
                 vl_duration((now - progress->started) * (1 - share) / share).text);
    vl_log_transient("%s: %s%.0f%% of %s%s", progress->what, bar, 100 * share,
                     amount(progress, progress->total).text, left);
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

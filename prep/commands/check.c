/* `check`: decodes every record, lists the bad ones, and shows how long the others are. */
#include "prep/commands/commands.h"
#include "prep/commands/sweep.h"
#include "prep/dataset/dataset.h"
#include "shared/base/log.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

/* Bin k holds the values from 2^(k-1) up to 2^k - 1, and bin 0 the zeros. */
enum { BINS = 32, BAR_WIDTH = 40 };
typedef atomic_int_fast64_t histogram[BINS];

typedef struct {
    const vl_summary *summary;
    bool skips_overlong;
    vl_faults faults;
    atomic_int_fast64_t good, left_out;
    histogram tokens, labels, media_tokens;
} checking;

static void count_in(histogram bins, int32_t value)
{
    bins[value ? 32 - __builtin_clz((unsigned)value) : 0]++;
}

static vl_status check_sample(void *context, const vl_sample *sample, vl_skip_kind kind, vl_error *err)
{
    (void)err;
    checking *check = context;
    if (!sample->fault) {
        check->good++;
        count_in(check->tokens, sample->tokens);
        count_in(check->labels, vl_sample_count_role(sample, VL_TOKEN_LABEL));
        count_in(check->media_tokens, vl_sample_count_role(sample, VL_TOKEN_MEDIA));
    } else if (kind == VL_SKIP_BY_FORMAT || (kind == VL_SKIP_TOO_LONG && check->skips_overlong)) {
        check->left_out++;
    } else {
        vl_faults_add(&check->faults, sample);
    }
    return VL_OK;
}

static void append_histogram(vl_buffer *out, const char *title, const histogram bins)
{
    int first = BINS, last = 0;
    int64_t most = 0;
    for (int bin = 0; bin < BINS; bin++) {
        if (!bins[bin])
            continue;
        first = VL_MIN(first, bin);
        last = bin;
        most = VL_MAX(most, bins[bin]);
    }
    if (!last)
        return;
    vl_buffer_printf(out, "\n%s\n", title);
    for (int bin = first; bin <= last; bin++) {
        int64_t end = (int64_t)1 << bin, count = bins[bin];
        vl_buffer_printf(out, "%8" PRId64 " to %-7" PRId64 " %9" PRId64 "%s", end / 2, end - 1, count,
                         count ? " " : "");
        size_t width = (size_t)vl_divide_up(count * BAR_WIDTH, most);
        memset(vl_buffer_extend(out, width), '#', width);
        vl_buffer_append_text(out, "\n");
    }
}

static void print_report(checking *check)
{
    vl_buffer report = {0}, printable = {0};
    vl_faults_sort(&check->faults);
    for (size_t i = 0; i < check->faults.count; i++)
        vl_buffer_printf(&report, "%s: %s\n", check->faults.items[i].place, check->faults.items[i].cause);
    vl_buffer_printf(&report, "%" PRId64 " records: %" PRId64 " good, %zu bad", check->summary->records,
                     (int64_t)check->good, check->faults.count);
    if (check->left_out)
        vl_buffer_printf(&report, ", %" PRId64 " left out", (int64_t)check->left_out);
    vl_buffer_append_text(&report, "\n");
    append_histogram(&report, "Tokens in a record", check->tokens);
    append_histogram(&report, "Trained tokens", check->labels);
    append_histogram(&report, "Image and video tokens", check->media_tokens);
    vl_append_printable(&printable, report.data, report.size);
    fwrite(printable.data, 1, printable.size, stdout);
    fflush(stdout);
    vl_buffer_free(&printable);
    vl_buffer_free(&report);
}

vl_status vl_check_command(vl_settings *settings, vl_error *err)
{
    vl_dataset *dataset;
    VL_TRY(vl_dataset_open_leniently(settings, &dataset, err));
    checking check = {.summary = &vl_dataset_index(dataset)->summary,
                      .skips_overlong = settings->data.on_overlength == VL_OVERLENGTH_SKIP,
                      .faults = {PTHREAD_MUTEX_INITIALIZER}};
    vl_summary_log(check.summary);
    vl_sweep sweep = {"Checking", 0, check.summary->records, true, check_sample, &check};
    vl_status status = vl_sweep_run(&sweep, dataset, settings, err);
    if (status == VL_OK)
        print_report(&check);
    if (status == VL_OK && check.faults.count)
        status = vl_fail(err, VL_BAD_DATA, "%zu of %" PRId64 " records %s bad", check.faults.count,
                         check.summary->records, check.faults.count == 1 ? "is" : "are");
    else if (status == VL_OK && !check.good)
        status = vl_fail(err, VL_BAD_DATA, "no usable record is left");
    vl_faults_free(&check.faults);
    vl_dataset_close(dataset);
    return status;
}

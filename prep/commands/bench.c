/* `bench`: how fast this host makes samples from the data's files, in the order of training. */
#include "prep/commands/commands.h"
#include "prep/commands/sweep.h"
#include "prep/index/order.h"
#include "shared/base/log.h"
#include "shared/base/pool.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

typedef struct {
    vl_dataset *dataset;
    const vl_index *index;
    vl_draw draw;
    vl_ordering ordering;
    double deadline;
    int64_t most_samples;
    atomic_int_fast64_t next, samples, tokens, pixel_bytes;
    atomic_bool has_failed;
    vl_error *failure;
} timing;

static vl_status prepare_at(timing *run, int64_t place, vl_error *err)
{
    int64_t count = run->index->summary.splits[run->draw.split].samples;
    vl_draw draw = {run->draw.split, run->draw.seed, place / count};
    uint32_t record;
    vl_order_records(run->index,
                     &(vl_address){draw.split, run->ordering, draw.seed, draw.epoch, place % count}, 1,
                     &record);
    vl_sample sample;
    VL_TRY(vl_dataset_prepare(run->dataset, record, draw, &sample, err));
    vl_status status = VL_OK;
    if (sample.fault && !run->index->summary.skip_bad_records)
        status = vl_fail(err, VL_BAD_DATA, "%s: %s", sample.place, sample.fault);
    run->samples += !sample.fault;
    run->tokens += sample.tokens;
    for (int32_t i = 0; i < sample.media_count; i++)
        run->pixel_bytes += vl_medium_bytes(&sample.media[i]);
    vl_sample_free(&sample);
    return status;
}

static void prepare_until_deadline(void *context, int64_t item, int worker)
{
    (void)item, (void)worker;
    timing *run = context;
    vl_error err;
    for (int64_t place; (place = run->next++) < run->most_samples;) {
        if (prepare_at(run, place, &err) != VL_OK && !atomic_exchange(&run->has_failed, true))
            *run->failure = err;
        if (run->has_failed || vl_seconds() >= run->deadline)
            return;
    }
}

static double cpu_seconds(void)
{
    return (double)clock() / CLOCKS_PER_SEC;
}

vl_status vl_bench_command(vl_settings *settings, vl_error *err)
{
    timing run = {.draw = vl_first_draw(settings),
                  .ordering = settings->training.shuffle ? VL_SHUFFLED : VL_IN_ORDER,
                  .failure = err};
    VL_TRY(vl_dataset_open(settings, &run.dataset, err));
    run.index = vl_dataset_index(run.dataset);
    if (!run.index->summary.splits[VL_TRAIN_SPLIT].samples)
        run.draw.split = VL_EVAL_SPLIT;
    vl_summary_log(&run.index->summary);

    vl_pool *pool = vl_pool_create((int)settings->data.threads);
    double started = vl_seconds(), cpu_started = cpu_seconds();
    run.deadline = settings->command.samples ? INFINITY : started + settings->command.seconds;
    run.most_samples = settings->command.samples ? settings->command.samples : INT64_MAX;
    vl_pool_run(pool, vl_pool_size(pool), prepare_until_deadline, &run);
    double seconds = vl_seconds() - started, samples = (double)run.samples;
    if (!run.has_failed)
        printf(
            "{\"samples_per_second\": %.2f, \"samples_per_cpu_second\": %.2f, \"tokens_per_second\": %.0f, "
            "\"pixel_bytes_per_second\": %.0f, \"samples\": %.0f, \"seconds\": %.3f, \"threads\": %d}\n",
            samples / seconds, samples / VL_MAX(cpu_seconds() - cpu_started, 1e-6),
            (double)run.tokens / seconds, (double)run.pixel_bytes / seconds, samples, seconds,
            vl_pool_size(pool));
    vl_pool_destroy(pool);
    vl_dataset_close(run.dataset);
    return run.has_failed ? err->status : VL_OK;
}

/* Opens the feed with the trainer's flags, and then obeys the lines of its standard input:
 *
 *   start SPLIT EPOCH FIRST_SAMPLE STEPS BATCH PACK_SAMPLES   opens a route on top of the others
 *   steps N                                                   prints a line of JSON for each pack of N steps
 *   time N STEP_MS                                            takes N steps of that length, and prints the
 * rates close                                                     closes the top route
 *
 * It prints "ok" when it is ready for the next. SIGTERM sets the feed's stop flag. */
#include "shared/base/log.h"
#include "shared/options/program/program.h"
#include "shared/wire/message.h"
#include "train/ranks/feeding.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static atomic_bool stop;

typedef struct {
    const vl_launch *launch;
    vl_feed *feed;
    const vl_summary *summary;
    vl_model_config *config;
    vl_packs *routes[4];
    size_t depth;
} driver;

static void set_stop(int signal_number)
{
    (void)signal_number;
    atomic_store(&stop, true);
}

static uint64_t digest(const vl_sample *sample)
{
    size_t tokens = (size_t)sample->tokens;
    uint64_t hash =
        XXH3_64bits_withSeed(sample->ids, tokens * sizeof(int32_t), (uint64_t)sample->prompt_tokens);
    hash = XXH3_64bits_withSeed(sample->roles, tokens, hash);
    hash = XXH3_64bits_withSeed(sample->positions, 3 * tokens * sizeof(float), hash);
    hash = XXH3_64bits_withSeed(&sample->target, sizeof sample->target, hash);
    for (const vl_medium *medium = sample->media; medium && medium < sample->media + sample->media_count;
         medium++) {
        float shape[] = {medium->is_video, medium->frames, medium->height, medium->width,
                         medium->seconds_per_grid};
        hash = XXH3_64bits_withSeed(shape, sizeof shape, hash);
        hash = XXH3_64bits_withSeed(medium->pixels, (size_t)vl_medium_bytes(medium), hash);
    }
    return hash;
}

static void print_pack(const vl_pack *pack, const vl_address *address)
{
    printf("{\"epoch\": %" PRId64 ", \"first\": %" PRId64 ", \"pass\": %d, \"passes\": %d, \"samples\": [",
           address->epoch, address->first_sample, address->pass, pack->passes);
    for (int32_t i = 0; i < pack->count; i++) {
        const vl_pack_entry *entry = &pack->entries[i];
        const vl_sample *sample = &entry->sample;
        int64_t id_sum = 0, pixel_sum = 0;
        for (int32_t t = 0; t < sample->tokens; t++)
            id_sum += sample->ids[t];
        for (int32_t m = 0; m < sample->media_count; m++)
            for (int64_t p = 0; p < vl_medium_bytes(&sample->media[m]); p++)
                pixel_sum += sample->media[m].pixels[p];
        printf("%s{\"record\": %" PRId64 ", \"ordinal\": %" PRId64
               ", \"share\": %.17g, \"fault\": %d, \"ids\": %" PRId64 ", \"pixels\": %" PRId64
               ", \"digest\": \"%016" PRIx64 "\"}",
               i ? ", " : "", sample->record, entry->ordinal, entry->loss_share, sample->fault != NULL,
               id_sum, pixel_sum, digest(sample));
    }
    puts("]}");
}

static vl_status take_steps(driver *d, int64_t steps, int64_t step_ms, bool timed, vl_error *err)
{
    double started = vl_seconds(), waited = vl_feed_waited_seconds(d->feed), bytes = 0;
    while (steps > 0) {
        vl_pack pack;
        vl_address address;
        VL_TRY(vl_packs_next(d->routes[d->depth - 1], &pack, &address, err));
        bytes += (double)vl_pack_bytes(&pack);
        if (!timed)
            print_pack(&pack, &address);
        bool ends_step = address.pass + 1 == pack.passes;
        vl_pack_free(&pack);
        steps -= ends_step;
        if (ends_step && step_ms > 0)
            vl_sleep_ms(step_ms);
    }
    double seconds = vl_seconds() - started;
    if (timed)
        printf("{\"bytes_per_second\": %.0f, \"waiting_share\": %g}\n", bytes / seconds,
               (vl_feed_waited_seconds(d->feed) - waited) / seconds);
    return VL_OK;
}

static vl_status obey(driver *d, char *line, vl_error *err)
{
    int64_t n[6] = {0};
    char *rest = line + strcspn(line, " ");
    for (size_t i = 0; i < VL_COUNT(n); i++)
        n[i] = strtoll(rest, &rest, 10);
    if (vl_starts_with(line, "start")) {
        vl_address first = {.split = (vl_split)n[0],
                            .ordering = n[0] == VL_TRAIN_SPLIT ? VL_SHUFFLED : VL_IN_ORDER,
                            .seed = 7,
                            .epoch = n[1],
                            .first_sample = n[2],
                            .micro_batch = (int32_t)n[4],
                            .accumulation = 1,
                            .ranks = d->launch->size,
                            .limits = {(int32_t)n[5], INT32_MAX, INT32_MAX, INT32_MAX},
                            .rank = d->launch->rank};
        VL_ASSERT(d->depth < VL_COUNT(d->routes));
        d->routes[d->depth++] =
            vl_feed_start(d->feed, &(vl_route){first, d->summary->splits[n[0]].samples, n[3], d->config});
        return VL_OK;
    }
    VL_ASSERT(d->depth > 0);
    if (!vl_starts_with(line, "close"))
        return take_steps(d, n[0], n[1], vl_starts_with(line, "time"), err);
    vl_packs_close(d->routes[--d->depth]);
    return VL_OK;
}

static vl_status drive(const vl_settings *settings, vl_ranks *ranks, vl_error *err)
{
    driver d = {.launch = vl_ranks_launch(ranks)};
    vl_model_config config;
    if (settings->model.model_name_or_path) {
        VL_TRY(vl_model_config_read(settings->model.model_name_or_path, &config, err));
        d.config = &config;
    }
    VL_TRY(vl_ranks_open_feed(ranks, settings, &stop, &d.feed, err));
    vl_status status = vl_feed_summary(d.feed, &d.summary, err);
    for (char line[256];
         status == VL_OK && puts("ok") >= 0 && fflush(stdout) == 0 && fgets(line, sizeof line, stdin);)
        status = obey(&d, line, err);
    while (d.depth > 0)
        vl_packs_close(d.routes[--d.depth]);
    if (status == VL_OK)
        vl_ranks_barrier(ranks);
    vl_feed_close(d.feed);
    return status;
}

int main(int argc, char **argv)
{
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = set_stop, .sa_flags = SA_RESTART}, NULL);
    vl_tune_allocator();
    vl_settings settings;
    vl_settings_init(&settings);
    vl_launch launch;
    vl_ranks *ranks = NULL;
    vl_error err;
    vl_status status = vl_settings_parse(&settings, argc - 1, argv + 1, &err);
    if (status == VL_OK)
        status = vl_launch_read(&launch, &err);
    if (status == VL_OK)
        status = vl_ranks_join(&launch, NULL, 60, &ranks, &err);
    if (status == VL_OK)
        status = drive(&settings, ranks, &err);
    if (status != VL_OK)
        vl_log_error(&err);
    vl_ranks_leave(ranks);
    vl_settings_free(&settings);
    return vl_exit_code(status);
}

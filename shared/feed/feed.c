#include "shared/feed/feed.h"

#include "shared/base/log.h"
#include "shared/feed/puller.h"
#include "shared/model/identity.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { TICK_NS = 100 * 1000 * 1000 };
static const double stop_grace_seconds = 2, roll_call_seconds = 1, first_notice_seconds = 3;

struct vl_feed {
    const vl_settings *settings;
    vl_feed_ranks ranks;
    const atomic_bool *stop;
    vl_puller puller;
    bool checked;
    double waited_seconds;
};

struct vl_packs {
    vl_feed *feed;
    vl_window window;
};

/* Its seconds leave out the time that the process was suspended. */
typedef struct {
    double seconds, stopping_seconds;
    bool noticed;
} waiting;

/* Makes one rank's failure everyone's. */
static vl_status agree(const vl_feed *feed, vl_status status, vl_error *err)
{
    return feed->ranks.size > 1 ? feed->ranks.agree(feed->ranks.context, status, err) : status;
}

static bool holds_on_all_ranks(const vl_feed *feed, bool holds)
{
    if (feed->ranks.size <= 1)
        return holds;
    vl_buffer doubts = {0};
    feed->ranks.concatenate(feed->ranks.context, &doubts, "?", !holds);
    holds = doubts.size == 0;
    vl_buffer_free(&doubts);
    return holds;
}

vl_status vl_feed_open(const vl_settings *settings, const vl_feed_setup *setup, vl_feed **out, vl_error *err)
{
    vl_feed *feed = vl_allocate(1, sizeof *feed);
    *feed = (vl_feed){.settings = settings, .ranks = setup->ranks, .stop = setup->stop};
    vl_status status = agree(feed, vl_puller_open(&feed->puller, settings, setup, err), err);
    if (status == VL_OK)
        *out = feed;
    else
        vl_feed_close(feed);
    return status;
}

void vl_feed_close(vl_feed *feed)
{
    if (!feed)
        return;
    vl_puller_close(&feed->puller);
    free(feed);
}

/* The next three are called with the puller's lock. */

static const char *describe_trouble(const vl_puller *puller, vl_error *scratch)
{
    bool any = false;
    const vl_host *rejecting = NULL;
    for (const vl_host *host = puller->hosts; host < puller->hosts + puller->host_count; host++) {
        if (host->fault.status == VL_IO && vl_seconds() < host->rests_until + puller->options->prep_silence)
            return host->fault.message;
        any |= vl_puller_serves(puller, host);
        rejecting = host->rejection ? host : rejecting;
    }
    if (any)
        return NULL;
    if (rejecting) {
        vl_error_set(scratch, VL_IO, "no prep host answers; %s: %s", rejecting->name, rejecting->rejection);
        return scratch->message;
    }
    if (puller->has_child)
        return "vltune-prep does not answer";
    return puller->decided_by ? "no prep host answers"
                              : "no prep host answers: they may still be indexing, or --prep may be wrong";
}

static vl_status check_hope(const vl_puller *puller, vl_error *err)
{
    *err = puller->failure;
    if (err->status != VL_OK)
        return err->status;
    const vl_host *first = puller->hosts;
    for (const vl_host *host = first; host < first + puller->host_count; host++) {
        bool turned_away = host->rejects_keys && !puller->decided_by;
        if (!turned_away && (!vl_puller_refuses(puller, host) || host->debts.count > 0))
            return VL_OK;
    }
    if (first->rejects_keys)
        return vl_fail(err, VL_FAILED, "%s: %s", first->name, first->rejection);
    return vl_fail(err, VL_FAILED, "%s", first->fault.message);
}

static vl_status wait_a_moment(vl_feed *feed, waiting *wait, vl_error *err)
{
    vl_puller *puller = &feed->puller;
    VL_TRY(check_hope(puller, err));
    if (wait->stopping_seconds > stop_grace_seconds)
        return vl_fail(err, VL_STOPPED, "stopped while waiting for data");
    /* A child that is indexing takes as long as it takes, and shows its own progress. */
    if (!puller->has_child || puller->decided_by) {
        vl_error scratch;
        const char *trouble = describe_trouble(puller, &scratch);
        vl_phrase limit = vl_duration(puller->options->prep_timeout);
        if (wait->seconds > puller->options->prep_timeout)
            return vl_fail(err, VL_IO, "no data for %s (--prep_timeout): %s", limit.text,
                           trouble ? trouble : "a pack is overdue");
        if (trouble && !wait->noticed &&
            wait->seconds > VL_MIN(first_notice_seconds, puller->options->prep_silence)) {
            vl_log("%s; waiting for up to %s", trouble, limit.text);
            wait->noticed = true;
        }
    }
    double before = vl_seconds();
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + TICK_NS) / 1000000000;
    until.tv_nsec = (until.tv_nsec + TICK_NS) % 1000000000;
    pthread_cond_timedwait(&puller->changed, &puller->lock, &until);
    double passed = vl_seconds() - before;
    passed = VL_MIN(passed, 1);
    wait->seconds += passed;
    wait->stopping_seconds += feed->stop && atomic_load(feed->stop) ? passed : 0;
    return VL_OK;
}

/* Hosts that are up from the start must agree, since nothing says which of them is right. */
static vl_status call_roll(vl_feed *feed, waiting *wait, bool *done, vl_error *err)
{
    const vl_puller *puller = &feed->puller;
    size_t serving = 0;
    for (const vl_host *host = puller->hosts; puller->decided_by && host < puller->hosts + puller->host_count;
         host++) {
        if (vl_puller_refuses(puller, host))
            return vl_fail(err, VL_FAILED, "%s", host->fault.message);
        serving += vl_puller_serves(puller, host);
    }
    *done = puller->decided_by &&
            (serving == puller->host_count || vl_seconds() > puller->decided_at + roll_call_seconds);
    return *done ? VL_OK : wait_a_moment(feed, wait, err);
}

/* The ranks meet at every turn, since only the one that started a child hears of its failure. */
static vl_status wait_for_summary(vl_feed *feed, vl_error *err)
{
    waiting wait = {0};
    for (bool all_done = false; !all_done;) {
        bool done = false;
        pthread_mutex_lock(&feed->puller.lock);
        vl_status status = call_roll(feed, &wait, &done, err);
        pthread_mutex_unlock(&feed->puller.lock);
        VL_TRY(agree(feed, status, err));
        all_done = holds_on_all_ranks(feed, done);
    }
    return VL_OK;
}

static vl_status compare_with_rank_0(const vl_feed *feed, vl_error *err)
{
    int rank = feed->ranks.rank;
    vl_buffer mine = {0}, text = {0};
    if (rank == 0)
        vl_summary_write(&feed->puller.summary, &mine);
    feed->ranks.concatenate(feed->ranks.context, &text, mine.data, mine.size);
    vl_summary first = {0};
    char here[32];
    snprintf(here, sizeof here, "on rank %d", rank);
    vl_status status = rank == 0 ? VL_OK : vl_summary_read(text.data, text.size, &first, err);
    if (status == VL_OK && rank != 0)
        status = vl_same_data(&first, "on rank 0", &feed->puller.summary, here, err);
    vl_summary_free(&first);
    vl_buffer_free(&text);
    vl_buffer_free(&mine);
    return agree(feed, status, err);
}

static void say_whose_data(vl_feed *feed)
{
    vl_puller *puller = &feed->puller;
    char *files = vl_strings_join(&puller->summary.files, ", ");
    pthread_mutex_lock(&puller->lock);
    for (vl_host *host = puller->hosts; host < puller->hosts + puller->host_count; host++) {
        host->was_lost = !vl_puller_serves(puller, host);
        if (host->rejection)
            vl_warn("%s: %s", host->name, host->rejection);
        else if (host->was_lost)
            vl_log("%s does not answer yet; it joins when it does", host->name);
        else
            vl_log("%s serves %s on %d threads", host->name, files, host->threads);
    }
    pthread_mutex_unlock(&puller->lock);
    free(files);
}

vl_status vl_feed_summary(vl_feed *feed, const vl_summary **out, vl_error *err)
{
    *out = &feed->puller.summary;
    if (feed->checked)
        return VL_OK;
    VL_TRY(wait_for_summary(feed, err));
    if (feed->ranks.size > 1)
        VL_TRY(compare_with_rank_0(feed, err));
    if (!feed->puller.has_child) {
        VL_TRY(agree(feed, vl_summary_check_flags(*out, feed->settings, err), err));
        VL_TRY(agree(feed, vl_model_check_summary(&feed->settings->model, *out, err), err));
        if (feed->ranks.rank == 0)
            say_whose_data(feed);
    }
    /* The run's own policy goes before that of a host or a cache. */
    vl_summary_override_policy(&feed->puller.summary, feed->settings, VL_BY_USER);
    feed->checked = true;
    return VL_OK;
}

vl_packs *vl_feed_start(vl_feed *feed, const vl_route *route)
{
    VL_ASSERT(feed->checked);
    vl_puller *puller = &feed->puller;
    vl_packs *packs = vl_allocate(1, sizeof *packs);
    packs->feed = feed;
    vl_window_open(&packs->window, route, &puller->tickets);
    pthread_mutex_lock(&puller->lock);
    VL_PUSH(&puller->windows, &packs->window);
    vl_puller_wake(puller);
    pthread_mutex_unlock(&puller->lock);
    return packs;
}

vl_status vl_packs_next(vl_packs *packs, vl_pack *pack, vl_address *address, vl_error *err)
{
    vl_puller *puller = &packs->feed->puller;
    double started = vl_seconds();
    waiting wait = {0};
    vl_status status = VL_OK;
    pthread_mutex_lock(&puller->lock);
    while (status == VL_OK && !vl_window_ready(&packs->window))
        status = wait_a_moment(packs->feed, &wait, err);
    if (status == VL_OK)
        status = vl_window_take(&packs->window, pack, address, err);
    vl_puller_wake(puller);
    pthread_mutex_unlock(&puller->lock);
    packs->feed->waited_seconds += vl_seconds() - started;
    return status;
}

void vl_packs_close(vl_packs *packs)
{
    if (!packs)
        return;
    vl_puller *puller = &packs->feed->puller;
    pthread_mutex_lock(&puller->lock);
    size_t kept = 0;
    for (size_t i = 0; i < puller->windows.count; i++)
        if (puller->windows.items[i] != &packs->window)
            puller->windows.items[kept++] = puller->windows.items[i];
    puller->windows.count = kept;
    pthread_mutex_unlock(&puller->lock);
    vl_window_close(&packs->window);
    free(packs);
}

double vl_feed_waited_seconds(const vl_feed *feed)
{
    return feed->waited_seconds;
}

#include "shared/feed/puller.h"

#include "shared/base/log.h"
#include "shared/base/thread.h"
#include "shared/data/media_digest.h"
#include "shared/feed/check.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { TICK_MS = 50, MAX_RESTARTS = 3, REPLIES_PER_TURN = 4 };
static const double retry_seconds = 1, ban_seconds = 30, overdue_factor = 3;

bool vl_puller_serves(const vl_puller *puller, const vl_host *host)
{
    return host->answers && puller->decided_by && host->data_id == puller->data_id &&
           vl_media_ids_agree(host->media_id, puller->media_id);
}

bool vl_puller_refuses(const vl_puller *puller, const vl_host *host)
{
    if (host->answers && !vl_puller_serves(puller, host) && host->refused_id == host->data_id)
        return true;
    return host->fault.status == VL_FAILED && vl_seconds() < host->rests_until;
}

static vl_slot *find_slot(vl_puller *puller, uint64_t ticket, vl_window **window)
{
    for (size_t i = 0; i < puller->windows.count; i++) {
        *window = puller->windows.items[i];
        vl_slot *slot = vl_window_find(*window, ticket);
        if (slot)
            return slot;
    }
    return NULL;
}

static void reconnect(vl_puller *puller, vl_host *host)
{
    for (size_t i = 0; i < host->debts.count; i++) {
        vl_window *window;
        vl_slot *slot = find_slot(puller, host->debts.items[i].ticket, &window);
        if (slot)
            slot->askings--;
    }
    vl_host_connect(host, puller->context, puller->has_keys ? &puller->keys : NULL, &puller->failure);
}

/* An I/O error is tried again soon. Anything else is not expected to pass, and ends the wait if no other host
 * is left. */
static void blame(vl_puller *puller, vl_host *host, vl_error fault)
{
    if (!puller->has_child)
        vl_error_locate(&fault, "%s", host->name);
    bool retried = fault.status == VL_IO, is_new = strcmp(fault.message, host->fault.message) != 0;
    bool lately = vl_seconds() < host->rests_until + retry_seconds;
    if (is_new && !lately && (retried || puller->host_count > 1))
        vl_warn("%s; asking again", fault.message);
    host->fault = fault;
    host->fault.status = retried ? VL_IO : VL_FAILED;
    host->rests_until = vl_seconds() + (retried ? retry_seconds : ban_seconds);
}

static void take_state(vl_puller *puller, vl_host *host, const vl_reply *reply)
{
    if (vl_host_lost_requests(host, reply)) {
        reconnect(puller, host);
        return;
    }
    host->answers = true;
    host->data_id = reply->state.data_id;
    host->media_id = reply->state.media_id;
    host->threads = reply->state.threads;
    bool serves = vl_puller_serves(puller, host);
    if (serves && host->was_lost)
        vl_log("%s answers now", host->name);
    host->was_lost &= !serves;
    if (!serves && host->refused_id != host->data_id && reply->id > host->summary_pings)
        vl_host_send(host, &(vl_request){VL_SUMMARY});
}

static void refuse_other_data(vl_puller *puller, vl_host *host, const vl_summary *summary)
{
    char *there = vl_format("on %s", host->name);
    char *here = host == puller->decided_by ? vl_copy_text("in this run")
                                            : vl_format("on %s", puller->decided_by->name);
    if (vl_same_data(summary, there, &puller->summary, here, &host->fault) != VL_OK) {
        vl_error_locate(&host->fault, "%s is refused", host->name);
        host->fault.status = VL_FAILED;
        host->refused_id = vl_data_id(summary);
        if (puller->windows.count > 0 && puller->host_count > 1)
            vl_warn("%s", host->fault.message);
    }
    free(here);
    free(there);
}

static vl_status take_summary(vl_puller *puller, vl_host *host, const vl_reply *reply, vl_error *err)
{
    vl_summary summary = {0};
    VL_TRY(vl_summary_read(reply->summary.data, reply->summary.size, &summary, err));
    if (puller->decided_by) {
        refuse_other_data(puller, host, &summary);
        vl_summary_free(&summary);
        return VL_OK;
    }
    puller->summary = summary;
    puller->data_id = vl_data_id(&summary);
    puller->media_id = vl_media_id(summary.media_digest);
    puller->decided_by = host;
    puller->decided_at = vl_seconds();
    return VL_OK;
}

static void report_mending(const vl_slot *slot, const vl_host *host, const vl_pack *pack)
{
    const vl_sample *sample = vl_slot_mended_by(slot, pack);
    vl_host *first = sample ? (vl_host *)slot->senders.items[0] : NULL;
    if (!first || first->has_lacked_a_record)
        return;
    first->has_lacked_a_record = true;
    vl_warn("%s: %s: %s; this record comes from %s, and any like it from other hosts too", first->name,
            sample->place, sample->fault, host->name);
}

static vl_status take_pack(vl_puller *puller, vl_host *host, vl_reply *reply, vl_error *err)
{
    vl_window *window = NULL;
    bool owed = vl_host_settle(host, reply);
    vl_slot *slot = owed ? find_slot(puller, reply->id, &window) : NULL;
    if (slot)
        slot->askings--;
    if (owed && (!slot || slot->filled))
        return VL_OK;
    if (slot && reply->kind == VL_PACK) {
        VL_TRY(vl_pack_check(&reply->pack, &slot->address, &puller->summary, window->route.config, err));
        report_mending(slot, host, &reply->pack);
        return vl_window_fill(window, slot, host, &reply->pack, err);
    }
    if (reply->kind == VL_PACK)
        return vl_fail(err, VL_FAILED, "it sent a pack that was not asked for");
    *err = reply->refusal;
    if (!slot || err->status != VL_USAGE)
        return err->status;
    /* The address is at fault, and would be on any host. */
    slot->refusal = vl_duplicate(err, sizeof *err);
    slot->filled = true;
    return VL_OK;
}

static vl_status take_reply(vl_puller *puller, vl_host *host, vl_reply *reply, vl_error *err)
{
    host->unanswered_since = 0;
    host->rejection = NULL;
    host->rejects_keys = false;
    if (reply->kind == VL_SUMMARY)
        return take_summary(puller, host, reply, err);
    if (reply->kind != VL_STATE)
        return take_pack(puller, host, reply, err);
    take_state(puller, host, reply);
    return VL_OK;
}

/* Without the lock, which is not held while pixels are copied. */
static void receive_replies(vl_puller *puller, vl_host *host)
{
    vl_message message = {0};
    for (int i = 0; i < REPLIES_PER_TURN && host->socket &&
                    vl_socket_receive(host->socket, VL_MAX_PACK_PATCHES, &message);
         i++) {
        vl_reply reply;
        vl_error err;
        vl_status status = vl_reply_read(message.items, message.count, &reply, &err);
        vl_message_free(&message);
        pthread_mutex_lock(&puller->lock);
        if (status != VL_OK || take_reply(puller, host, &reply, &err) != VL_OK)
            blame(puller, host, err);
        pthread_cond_signal(&puller->changed);
        pthread_mutex_unlock(&puller->lock);
        vl_reply_free(&reply);
    }
}

static void watch_host(vl_puller *puller, vl_host *host)
{
    double silence_seconds = puller->options->prep_silence;
    if (!puller->has_child)
        vl_host_note_rejections(host, puller->has_keys);
    if (vl_host_silent(host, silence_seconds)) {
        if (host->answers) {
            vl_warn("%s has not answered for %s; its packs are asked for again", host->name,
                    vl_duration(vl_seconds() - host->unanswered_since).text);
            host->was_lost = true;
            host->silences++;
        }
        reconnect(puller, host);
    }
    if (host->socket)
        vl_host_ping_if_due(host, silence_seconds);
}

/* The host that would be done first. If it has no room, the pack waits for it. */
static bool ask(vl_puller *puller, vl_slot *slot)
{
    vl_host *best = NULL;
    for (vl_host *host = puller->hosts; host < puller->hosts + puller->host_count; host++) {
        bool doubtful = host->unanswered_since > 0 &&
                        vl_seconds() - host->unanswered_since > puller->options->prep_silence / 4;
        if (!vl_puller_serves(puller, host) || vl_seconds() < host->rests_until ||
            vl_host_owes(host, slot->ticket) || vl_slot_has_sender(slot, host) ||
            (puller->host_count > 1 && doubtful) || (host->packs == 0 && !vl_host_has_room(host)))
            continue;
        if (!best || vl_host_delay(host) < vl_host_delay(best))
            best = host;
    }
    if (!best || (slot->askings == 0 && !vl_host_has_room(best)))
        return false;
    slot->overdue_at = vl_seconds() + puller->options->prep_silence + overdue_factor * vl_host_delay(best);
    vl_host_send(best,
                 &(vl_request){VL_PACK, slot->ticket, puller->data_id, slot->address, puller->media_id});
    slot->askings++;
    return true;
}

/* A fault is the record's own only when every host that serves has met it. */
static void ask_second_opinion(vl_puller *puller, vl_slot *slot)
{
    bool overdue = slot->askings > 0 && vl_seconds() > slot->overdue_at, untried = false;
    for (const vl_host *host = puller->hosts; host < puller->hosts + puller->host_count; host++)
        untried |= vl_puller_serves(puller, host) && !vl_puller_refuses(puller, host) &&
                   !vl_slot_has_sender(slot, host) && !(overdue && vl_host_owes(host, slot->ticket));
    if (!untried) {
        slot->filled = true;
        pthread_cond_signal(&puller->changed);
    } else if (slot->askings == 0 || overdue) {
        ask(puller, slot);
    }
}

static void deal(vl_puller *puller, vl_window *window)
{
    /* A host whose workers hang still answers pings, so an overdue pack is asked of another one too. */
    for (vl_slot *slot = window->items; window->count > 0 && slot < window->items + window->count; slot++)
        if (!slot->filled && slot->senders.count)
            ask_second_opinion(puller, slot);
        else if (!slot->filled && slot->askings > 0 && vl_seconds() > slot->overdue_at)
            ask(puller, slot);
    for (vl_slot *slot;
         (slot = vl_window_wanted(window, puller->options->prefetch_mib * VL_MIB)) && ask(puller, slot);)
        continue;
}

/* The kernel may kill it for its memory. One that fails by itself would only fail again. */
static void replace_child(vl_puller *puller)
{
    vl_error why;
    bool killed = vl_child_reap(&puller->child, &why);
    if (!killed || puller->restarts++ >= MAX_RESTARTS) {
        puller->failure = why;
        return;
    }
    vl_warn("%s; starting it again", why.message);
    if (vl_child_start(&puller->child, &puller->failure) == VL_OK)
        reconnect(puller, &puller->hosts[0]);
}

static void *pull(void *argument)
{
    vl_puller *puller = argument;
    size_t count = puller->host_count;
    zmq_pollitem_t *waits = vl_allocate(count + 2, sizeof *waits);
    pthread_mutex_lock(&puller->lock);
    while (!puller->closing && puller->failure.status == VL_OK) {
        for (size_t i = 0; i < count; i++) {
            watch_host(puller, &puller->hosts[i]);
            waits[i] = (zmq_pollitem_t){puller->hosts[i].socket, -1, ZMQ_POLLIN};
        }
        for (size_t i = puller->windows.count; i-- > 0;)
            deal(puller, puller->windows.items[i]);
        pthread_mutex_unlock(&puller->lock);

        waits[count] = (zmq_pollitem_t){NULL, puller->wake, ZMQ_POLLIN};
        waits[count + 1] = (zmq_pollitem_t){NULL, puller->child.socket, ZMQ_POLLIN};
        zmq_poll(waits, (int)count + (puller->child.pid ? 2 : 1), TICK_MS);
        eventfd_t wakes;
        eventfd_read(puller->wake, &wakes);
        for (size_t i = 0; i < count; i++)
            receive_replies(puller, &puller->hosts[i]);

        pthread_mutex_lock(&puller->lock);
        if (waits[count + 1].revents)
            replace_child(puller);
    }
    pthread_cond_signal(&puller->changed);
    pthread_mutex_unlock(&puller->lock);
    free(waits);
    return NULL;
}

static vl_status name_child(vl_puller *puller, const vl_settings *settings, const vl_feed_setup *setup,
                            vl_error *err)
{
    vl_child_plan(settings, setup, &puller->child);
    puller->hosts[0].name = vl_copy_text("vltune-prep");
    puller->hosts[0].endpoint = vl_copy_text(puller->child.address);
    return puller->child.ours ? vl_child_start(&puller->child, err) : VL_OK;
}

static vl_status name_hosts(vl_puller *puller, vl_error *err)
{
    const vl_service_options *options = puller->options;
    if (options->lmdb)
        return vl_fail(err, VL_USAGE,
                       "--prep and --lmdb both say where the data comes from; give --lmdb to the prep hosts");
    for (size_t i = 0; i < puller->host_count; i++) {
        puller->hosts[i].name = vl_copy_text(options->prep.items[i]);
        VL_TRY(vl_endpoint_read(options->prep.items[i], options, &puller->hosts[i].endpoint, err));
    }
    puller->has_keys = options->keys != NULL;
    return options->keys ? vl_keys_read_for_trainer(options->keys, &puller->keys, err) : VL_OK;
}

vl_status vl_puller_open(vl_puller *puller, const vl_settings *settings, const vl_feed_setup *setup,
                         vl_error *err)
{
    const vl_service_options *options = &settings->service;
    *puller = (vl_puller){.options = options,
                          .has_child = options->prep.count == 0,
                          .host_count = VL_MAX(options->prep.count, 1),
                          .wake = -1};
    puller->hosts = vl_allocate(puller->host_count, sizeof *puller->hosts);
    pthread_mutex_init(&puller->lock, NULL);
    pthread_cond_init(&puller->changed, NULL);
    VL_TRY(puller->has_child ? name_child(puller, settings, setup, err) : name_hosts(puller, err));

    puller->context = vl_context_open((int)puller->host_count);
    for (size_t i = 0; i < puller->host_count; i++)
        VL_TRY(vl_host_connect(&puller->hosts[i], puller->context, puller->has_keys ? &puller->keys : NULL,
                               err));
    puller->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    VL_ASSERT(puller->wake >= 0);
    puller->thread = vl_thread_start(pull, puller);
    return VL_OK;
}

void vl_puller_wake(vl_puller *puller)
{
    eventfd_write(puller->wake, 1);
}

void vl_puller_close(vl_puller *puller)
{
    if (puller->wake >= 0) {
        pthread_mutex_lock(&puller->lock);
        puller->closing = true;
        vl_puller_wake(puller);
        pthread_mutex_unlock(&puller->lock);
        pthread_join(puller->thread, NULL);
        close(puller->wake);
    }
    for (size_t i = 0; i < puller->host_count; i++)
        vl_host_close(&puller->hosts[i]);
    vl_context_close(puller->context);
    vl_child_close(&puller->child);
    vl_summary_free(&puller->summary);
    pthread_mutex_destroy(&puller->lock);
    pthread_cond_destroy(&puller->changed);
    free(puller->windows.items);
    free(puller->hosts);
}

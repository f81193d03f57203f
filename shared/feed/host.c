#include "shared/feed/host.h"

#include "shared/base/log.h"
#include "shared/wire/sample.h"

#include <errno.h>
#include <stdlib.h>

enum { MAX_DOUBLINGS = 3 };
static const double first_pack_seconds = 1e-3, newest_weight = 0.25, idle_decay = 0.8;

vl_status vl_host_connect(vl_host *host, void *context, const vl_keys *keys, vl_error *err)
{
    vl_monitor_close(&host->handshakes);
    if (host->socket)
        zmq_close(host->socket);
    host->socket = NULL;
    host->debts.count = 0;
    host->answers = false;
    host->summary_pings = 0;
    host->next_ping = host->unanswered_since = 0;
    if (host->packs == 0)
        host->pack_seconds = first_pack_seconds;

    VL_TRY(vl_socket_open(context, ZMQ_DEALER, host->endpoint, VL_MAX_MEDIUM_BYTES, &host->socket, err));
    vl_socket_set(host->socket, ZMQ_RECONNECT_IVL, 10);
    vl_socket_set(host->socket, ZMQ_RECONNECT_IVL_MAX, 500);
    vl_socket_set(host->socket, ZMQ_RCVHWM, 2 * VL_MAX_UNANSWERED);
    int failures = ZMQ_EVENT_HANDSHAKE_FAILED_AUTH | ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL |
                   ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL;
    VL_TRY(vl_monitor_open(&host->handshakes, context, host->socket, failures, err));
    if (keys) {
        vl_socket_set_text(host->socket, ZMQ_CURVE_SERVERKEY, keys->server.text);
        vl_socket_set_text(host->socket, ZMQ_CURVE_PUBLICKEY, keys->public.text);
        vl_socket_set_text(host->socket, ZMQ_CURVE_SECRETKEY, keys->secret.text);
    }
    if (zmq_connect(host->socket, host->endpoint) != 0)
        return vl_fail(err, VL_USAGE, "%s: cannot connect: %s", host->name, zmq_strerror(errno));
    return VL_OK;
}

void vl_host_close(vl_host *host)
{
    vl_monitor_close(&host->handshakes);
    if (host->socket)
        zmq_close(host->socket);
    free(host->debts.items);
    free(host->endpoint);
    free(host->name);
}

/* A request that finds no room counts as lost, and is noticed as any other. */
void vl_host_send(vl_host *host, const vl_request *request)
{
    vl_buffer bytes = {0};
    vl_request_write(request, &bytes);
    vl_socket_send(host->socket, (vl_frame){bytes.data, bytes.size}, false);
    vl_buffer_free(&bytes);
    if (request->kind == VL_PACK)
        VL_PUSH(&host->debts, (vl_debt){request->id, host->pings, vl_seconds()});
    if (request->kind == VL_SUMMARY)
        host->summary_pings = host->pings;
}

/* A host that cannot open the first message only hangs up, as one that dies would. So may one that differs in
 * having keys, before its greeting has told that. */
void vl_host_note_rejections(vl_host *host, bool has_keys)
{
    for (vl_socket_event event; vl_monitor_next(&host->handshakes, &event);) {
        bool unlisted = event.kind == ZMQ_EVENT_HANDSHAKE_FAILED_AUTH;
        bool one_sided = event.kind == ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL &&
                         event.value == ZMQ_PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH;
        if (unlisted)
            host->rejection = "its allowed_clients lacks this trainer's client.public";
        else if (one_sided)
            host->rejection = has_keys ? "it was started without --keys" : "it has keys, so pass --keys";
        else if (!host->rejects_keys)
            host->rejection = has_keys ? "it hangs up, as it does if it was started without --keys, or if "
                                         "server.public in --keys is not its key"
                                       : "it hangs up, as it does if it has keys or is no prep host";
        host->rejects_keys |= unlisted || one_sided;
    }
}

void vl_host_ping_if_due(vl_host *host, double silence_seconds)
{
    double now = vl_seconds();
    if (now < host->next_ping)
        return;
    vl_host_send(host, &(vl_request){VL_STATE, ++host->pings});
    host->next_ping = now + VL_MIN(silence_seconds / 4, 1);
    if (host->unanswered_since == 0)
        host->unanswered_since = now;
    /* So that a host that was slow once is tried again. */
    if (host->debts.count == 0 && host->answers)
        host->pack_seconds = VL_MAX(host->pack_seconds * idle_decay, first_pack_seconds);
}

bool vl_host_silent(const vl_host *host, double silence_seconds)
{
    double patience = silence_seconds * (host->answers ? 1 << VL_MIN(host->silences, MAX_DOUBLINGS) : 1);
    return host->unanswered_since > 0 && vl_seconds() - host->unanswered_since > patience;
}

/* Replies keep their order, so what was asked before this ping has arrived, or is among those it counts. */
bool vl_host_lost_requests(const vl_host *host, const vl_reply *state)
{
    int32_t owed = 0;
    for (size_t i = 0; i < host->debts.count; i++)
        owed += host->debts.items[i].pings < state->id;
    return owed > state->state.unanswered;
}

static vl_debt *find_debt(const vl_host *host, uint64_t ticket)
{
    for (size_t i = 0; i < host->debts.count; i++)
        if (host->debts.items[i].ticket == ticket)
            return &host->debts.items[i];
    return NULL;
}

bool vl_host_owes(const vl_host *host, uint64_t ticket)
{
    return find_debt(host, ticket) != NULL;
}

bool vl_host_settle(vl_host *host, const vl_reply *reply)
{
    vl_debt *debt = find_debt(host, reply->id);
    if (!debt)
        return false;
    if (reply->pack.count > 0) {
        double now = vl_seconds(), seconds = now - VL_MAX(debt->asked_at, host->last_pack_at);
        host->pack_seconds += (seconds - host->pack_seconds) * (host->packs++ ? newest_weight : 1);
        host->last_pack_at = now;
        host->silences = 0;
    }
    *debt = host->debts.items[--host->debts.count];
    return true;
}

/* Enough to keep its threads busy when every pack is one sample. */
bool vl_host_has_room(const vl_host *host)
{
    int32_t threads = VL_MIN(VL_MAX(host->threads, 1), VL_MAX_UNANSWERED / 2);
    return host->debts.count < (size_t)(host->packs ? threads + 2 : 2);
}

double vl_host_delay(const vl_host *host)
{
    /* The time since it last delivered counts too, or a host that hangs would keep its good name. */
    double now = vl_seconds(), busy_since = now;
    for (size_t i = 0; i < host->debts.count; i++)
        busy_since = VL_MIN(busy_since, host->debts.items[i].asked_at);
    double stalled_seconds = now - VL_MAX(busy_since, host->last_pack_at);
    return (double)(host->debts.count + 1) * VL_MAX(host->pack_seconds, stalled_seconds);
}

/* The connection to one prep host: what it owes, how fast it is, and whether it still answers. The host is
 * asked for its state about once a second, and its reply shows requests that were lost on the way. */
#pragma once

#include "shared/wire/keys.h"
#include "shared/wire/socket.h"

typedef struct {
    uint64_t ticket;
    uint64_t pings; /* that were sent before it */
    double asked_at;
} vl_debt;

typedef struct {
    char *name, *endpoint;
    void *socket;
    vl_monitor handshakes;
    const char *rejection; /* why it has turned this trainer away since it last answered, or NULL */
    bool rejects_keys;     /* for certain */
    VL_LIST(vl_debt) debts;

    bool answers, was_lost, has_lacked_a_record;
    uint64_t data_id, media_id; /* while it answers */
    int32_t threads;
    uint64_t pings, summary_pings; /* the second: those sent before the request for its summary */
    double next_ping, unanswered_since;
    int silences; /* since its last pack; each doubles the patience, in case large packs crowd out the pings
                   */

    double pack_seconds, last_pack_at;
    int64_t packs;

    uint64_t refused_id; /* the data that `fault` describes, if that is the trouble */
    vl_error fault;
    double rests_until;
} vl_host;

/* Drops the old connection, if any, with its debts. `keys` may be NULL. */
vl_status vl_host_connect(vl_host *host, void *context, const vl_keys *keys, vl_error *err);
void vl_host_close(vl_host *host);

void vl_host_send(vl_host *host, const vl_request *request); /* a request for a pack becomes a debt */
void vl_host_note_rejections(vl_host *host, bool has_keys);
void vl_host_ping_if_due(vl_host *host, double silence_seconds);
bool vl_host_silent(const vl_host *host, double silence_seconds);
bool vl_host_lost_requests(const vl_host *host, const vl_reply *state);

bool vl_host_owes(const vl_host *host, uint64_t ticket);
bool vl_host_settle(vl_host *host, const vl_reply *reply); /* false if it was not owed */
bool vl_host_has_room(const vl_host *host);
double vl_host_delay(const vl_host *host); /* the seconds that one more pack would take */

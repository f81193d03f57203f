#include "prep/serve/listener.h"

#include "shared/base/log.h"
#include "shared/base/pool.h"

#include <errno.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_UNFINISHED_BYTES = 2 * VL_MAX_REQUEST_BYTES };

vl_status vl_intake_open(vl_intake *intake, void *context, void *socket, vl_error *err)
{
    return vl_monitor_open(&intake->monitor, context, socket, ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_DISCONNECTED,
                           err);
}

void vl_intake_close(vl_intake *intake)
{
    vl_monitor_close(&intake->monitor);
    free(intake->items);
}

static vl_inlet *find(const vl_intake *intake, int fd)
{
    for (size_t i = 0; i < intake->count; i++)
        if (intake->items[i].fd == fd)
            return &intake->items[i];
    return NULL;
}

/* ZeroMQ reports a connection's end before it closes the descriptor. */
static void follow_connections(vl_intake *intake)
{
    for (vl_socket_event event; vl_monitor_next(&intake->monitor, &event);) {
        vl_inlet *former = find(intake, event.value);
        if (former)
            *former = intake->items[--intake->count];
        if (event.kind == ZMQ_EVENT_ACCEPTED)
            VL_PUSH(intake, (vl_inlet){event.value});
    }
}

/* A Unix socket has no counter, but every read lowers its peek offset, which ZeroMQ does not use. */
static int64_t read_since_last_asked(vl_inlet *inlet)
{
    struct tcp_info facts = {0};
    socklen_t size = sizeof facts;
    int waiting, offset = -1;
    if (getsockopt(inlet->fd, IPPROTO_TCP, TCP_INFO, &facts, &size) == 0 &&
        ioctl(inlet->fd, FIONREAD, &waiting) == 0) {
        int64_t before = inlet->read_bytes;
        inlet->read_bytes = (int64_t)facts.tcpi_bytes_received - waiting;
        return inlet->read_bytes - before;
    }
    size = sizeof offset;
    getsockopt(inlet->fd, SOL_SOCKET, SO_PEEK_OFF, &offset, &size);
    setsockopt(inlet->fd, SOL_SOCKET, SO_PEEK_OFF, &(int){VL_GIB}, size);
    return offset < 0 ? 0 : VL_GIB - offset;
}

void vl_intake_measure(vl_intake *intake)
{
    follow_connections(intake);
    if (vl_seconds() < intake->measured_at + VL_INTAKE_PERIOD_MS / 2e3)
        return;
    intake->measured_at = vl_seconds();
    for (size_t i = 0; i < intake->count; i++) {
        vl_inlet *inlet = &intake->items[i];
        int64_t bytes = read_since_last_asked(inlet);
        inlet->unfinished_bytes = inlet->heard ? 0 : inlet->unfinished_bytes + bytes;
        inlet->heard = false;
    }
}

void vl_intake_note(vl_intake *intake, const vl_message *message)
{
    vl_inlet *inlet = find(intake, zmq_msg_get(message->parts.items[message->count - 1], ZMQ_SRCFD));
    if (inlet)
        inlet->heard = true;
}

/* With a reset at the close, since a sender that waits for room would not notice an orderly end. */
static bool cut_off(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    return shutdown(fd, SHUT_RDWR) == 0;
}

bool vl_intake_enforce(vl_intake *intake)
{
    follow_connections(intake);
    bool cut = false;
    for (size_t i = 0; i < intake->count; i++) {
        vl_inlet *inlet = &intake->items[i];
        if (!inlet->heard && inlet->unfinished_bytes > MAX_UNFINISHED_BYTES) {
            cut |= cut_off(inlet->fd);
            inlet->unfinished_bytes = 0;
        }
    }
    return cut;
}

/* The frames of a request in ZeroMQ's authentication protocol, ZAP. */
enum { ZAP_VERSION, ZAP_ID, ZAP_DOMAIN, ZAP_ADDRESS, ZAP_IDENTITY, ZAP_MECHANISM, ZAP_KEY, ZAP_FRAMES };
enum { CPUS_PER_SENDER = 4 };
static const char zap_endpoint[] = "inproc://zeromq.zap.01";
static const double warning_period_seconds = 10;

/* CURVE alone admits whoever knows the host's public key, so the gate must stand before the socket is bound.
 */
static vl_status open_gate(const char *folder, vl_listener *listener, vl_error *err)
{
    VL_TRY(vl_keys_read_for_host(folder, &listener->keys, err));
    VL_TRY(
        vl_socket_open(listener->context, ZMQ_REP, zap_endpoint, VL_MAX_REQUEST_BYTES, &listener->gate, err));
    VL_ASSERT(zmq_bind(listener->gate, zap_endpoint) == 0);
    vl_socket_set(listener->socket, ZMQ_CURVE_SERVER, 1);
    vl_socket_set_text(listener->socket, ZMQ_CURVE_SECRETKEY, listener->keys.secret.text);
    vl_socket_set_text(listener->socket, ZMQ_ZAP_DOMAIN, "vltune");
    return VL_OK;
}

static vl_status bind_to(const char *endpoint, const vl_service_options *options, vl_listener *listener,
                         vl_error *err)
{
    listener->context = vl_context_open(vl_cpu_count() / CPUS_PER_SENDER);
    VL_TRY(vl_socket_open(listener->context, ZMQ_ROUTER, endpoint, VL_MAX_REQUEST_BYTES, &listener->socket,
                          err));
    /* A send to a lost peer must fail, so that its other requests can be dropped. */
    vl_socket_set(listener->socket, ZMQ_ROUTER_MANDATORY, 1);
    vl_socket_set(listener->socket, ZMQ_SNDHWM, 4 * VL_MAX_UNANSWERED);
    vl_socket_set(listener->socket, ZMQ_RCVHWM, VL_MAX_UNANSWERED);
    if (options->parent_fd < 0)
        VL_TRY(vl_intake_open(&listener->intake, listener->context, listener->socket, err));
    if (options->keys)
        VL_TRY(open_gate(options->keys, listener, err));
    /* An abstract socket has no file whose permissions would keep other users out. */
    uid_t user = geteuid();
    if (vl_starts_with(endpoint, "ipc://@") &&
        zmq_setsockopt(listener->socket, ZMQ_IPC_FILTER_UID, &user, sizeof user) != 0)
        return vl_fail(err, VL_FAILED, "%s: this libzmq cannot keep other users from the socket", endpoint);
    if (zmq_bind(listener->socket, endpoint) != 0)
        return vl_fail(err, VL_FAILED,
                       "%s: cannot listen: %s; --bind takes a free port on one of this host's IP addresses",
                       endpoint, zmq_strerror(errno));
    size_t size = sizeof listener->address;
    zmq_getsockopt(listener->socket, ZMQ_LAST_ENDPOINT, listener->address, &size);
    return VL_OK;
}

vl_status vl_listener_open(const vl_service_options *options, vl_listener *listener, vl_error *err)
{
    *listener = (vl_listener){0};
    char *endpoint;
    VL_TRY(vl_endpoint_read(options->bind, options, &endpoint, err));
    vl_status status = bind_to(endpoint, options, listener, err);
    free(endpoint);
    return status;
}

static bool is_allowed(vl_listener *listener, const vl_message *request)
{
    if (request->count != ZAP_FRAMES || request->items[ZAP_KEY].size != VL_KEY_BYTES)
        return false;
    vl_key key;
    zmq_z85_encode(key.text, request->items[ZAP_KEY].data, VL_KEY_BYTES);
    if (vl_strings_find(&listener->keys.allowed, key.text) >= 0)
        return true;
    if (vl_seconds() >= listener->next_warning) {
        vl_frame address = request->items[ZAP_ADDRESS];
        vl_warn("refused a client at %.*s: allowed_clients lacks its key %s", (int)address.size,
                (const char *)address.data, key.text);
        listener->next_warning = vl_seconds() + warning_period_seconds;
    }
    return false;
}

void vl_listener_admit(vl_listener *listener)
{
    for (vl_message request = {0};
         listener->gate && vl_socket_receive(listener->gate, ZAP_FRAMES + 1, &request);) {
        VL_ASSERT(request.count > ZAP_ID);
        const char *code = is_allowed(listener, &request) ? "200" : "400";
        vl_frame reply[] = {request.items[ZAP_VERSION], request.items[ZAP_ID], {code, 3}, {""}, {""}, {""}};
        for (size_t i = 0; i < VL_COUNT(reply); i++)
            vl_socket_send(listener->gate, reply[i], i + 1 < VL_COUNT(reply));
        vl_message_free(&request);
    }
}

void vl_listener_close(vl_listener *listener)
{
    vl_intake_close(&listener->intake);
    if (listener->socket)
        zmq_close(listener->socket);
    if (listener->gate)
        zmq_close(listener->gate);
    vl_context_close(listener->context);
    vl_strings_free(&listener->keys.allowed);
    *listener = (vl_listener){0};
}

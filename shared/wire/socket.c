#include "shared/wire/socket.h"

#include "shared/base/thread.h"

#include <arpa/inet.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

enum { MOST_THREADS = 8 };

static bool is_loopback(const char *host)
{
    struct in_addr numeric;
    if (inet_pton(AF_INET, host, &numeric) == 1)
        return ntohl(numeric.s_addr) >> 24 == 127;
    return strcmp(host, "[::1]") == 0;
}

static bool is_port(const char *text)
{
    char *end;
    long port = strtol(text, &end, 10);
    return strcmp(text, "*") == 0 || (*text >= '0' && *text <= '9' && !*end && port <= UINT16_MAX);
}

vl_status vl_endpoint_read(const char *address, const vl_service_options *options, char **endpoint,
                           vl_error *err)
{
    if (vl_starts_with(address, "ipc://")) {
        *endpoint = vl_copy_text(address);
        return VL_OK;
    }
    const char *rest = vl_starts_with(address, "tcp://") ? address + strlen("tcp://") : address;
    const char *colon = strrchr(rest, ':');
    if (!colon || colon == rest || strpbrk(rest, "/;") || !is_port(colon + 1))
        return vl_fail(err, VL_USAGE, "'%s' is not an address; write tcp://HOST:PORT or ipc://PATH", address);
    char *host = vl_starts_with(rest, "localhost:") ? vl_copy_text("127.0.0.1")
                                                    : vl_duplicate(rest, (size_t)(colon - rest));
    bool allowed = is_loopback(host) || options->keys || options->insecure;
    if (allowed)
        *endpoint = vl_format("tcp://%s%s", host, colon);
    free(host);
    if (allowed)
        return VL_OK;
    return vl_fail(
        err, VL_USAGE,
        "%s is beyond loopback; pass --keys with a folder from `vltune-prep keygen`, or --insecure on a "
        "network that you trust",
        address);
}

void vl_socket_set(void *socket, int option, int value)
{
    VL_ASSERT(zmq_setsockopt(socket, option, &value, sizeof value) == 0);
}

void vl_socket_set_text(void *socket, int option, const char *text)
{
    VL_ASSERT(zmq_setsockopt(socket, option, text, strlen(text)) == 0);
}

vl_status vl_socket_open(void *context, int type, const char *endpoint, int64_t max_frame_bytes, void **out,
                         vl_error *err)
{
    void *socket = context ? zmq_socket(context, type) : NULL;
    if (!socket)
        return vl_fail(err, VL_IO, "%s: cannot open a socket: %s", endpoint, zmq_strerror(errno));
    vl_socket_set(socket, ZMQ_LINGER, 0);
    vl_socket_set(socket, ZMQ_IPV6, vl_starts_with(endpoint, "tcp://["));
    vl_socket_set(socket, ZMQ_TCP_KEEPALIVE, 1);
    vl_socket_set(socket, ZMQ_TCP_KEEPALIVE_IDLE, 60);
    vl_socket_set(socket, ZMQ_TCP_KEEPALIVE_INTVL, 10);
    VL_ASSERT(zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &max_frame_bytes, sizeof max_frame_bytes) == 0);
    *out = socket;
    return VL_OK;
}

void *vl_context_open(int threads)
{
    threads = VL_MIN(VL_MAX(threads, 1), MOST_THREADS);
    vl_threads_ensure(threads + 1); /* one more closes the sockets */
    void *context = zmq_ctx_new();
    if (context)
        zmq_ctx_set(context, ZMQ_IO_THREADS, threads);
    return context;
}

void vl_context_close(void *context)
{
    while (context && zmq_ctx_term(context) != 0 && errno == EINTR)
        continue;
}

bool vl_socket_send(void *socket, vl_frame frame, bool more)
{
    while (zmq_send(socket, frame.data, frame.size, ZMQ_DONTWAIT | (more ? ZMQ_SNDMORE : 0)) < 0)
        if (errno != EINTR)
            return false;
    return true;
}

static void free_part(zmq_msg_t *part)
{
    zmq_msg_close(part);
    free(part);
}

bool vl_socket_receive(void *socket, size_t max_frames, vl_message *message)
{
    for (bool more = true; more;) {
        zmq_msg_t *part = vl_allocate(1, sizeof *part);
        zmq_msg_init(part);
        /* A message arrives whole, so only its first frame can be absent. */
        while (zmq_msg_recv(part, socket, ZMQ_DONTWAIT) < 0)
            if (errno != EINTR) {
                free_part(part);
                vl_message_free(message);
                return false;
            }
        more = zmq_msg_more(part);
        if (message->count == max_frames) {
            free_part(part);
            continue;
        }
        VL_PUSH(&message->parts, part);
        VL_PUSH(message, (vl_frame){zmq_msg_data(part), zmq_msg_size(part)});
    }
    return true;
}

void vl_message_free(vl_message *message)
{
    for (size_t i = 0; i < message->parts.count; i++)
        free_part(message->parts.items[i]);
    free(message->parts.items);
    free(message->items);
    *message = (vl_message){0};
}

/* Monitors */

vl_status vl_monitor_open(vl_monitor *monitor, void *context, void *socket, int kinds, vl_error *err)
{
    uint64_t name; /* a closed monitor keeps its name for a while */
    VL_ASSERT(getentropy(&name, sizeof name) == 0);
    char endpoint[48];
    snprintf(endpoint, sizeof endpoint, "inproc://monitor-%" PRIx64, name);
    *monitor = (vl_monitor){socket};
    VL_TRY(vl_socket_open(context, ZMQ_PAIR, endpoint, VL_KIB, &monitor->events, err));
    vl_socket_set(monitor->events, ZMQ_RCVHWM, 0); /* a full queue would block ZeroMQ's threads */
    if (zmq_socket_monitor(socket, endpoint, kinds) != 0 || zmq_connect(monitor->events, endpoint) != 0)
        return vl_fail(err, VL_IO, "cannot watch a socket: %s", zmq_strerror(errno));
    return VL_OK;
}

bool vl_monitor_next(const vl_monitor *monitor, vl_socket_event *event)
{
    vl_message message = {0};
    if (!monitor->events || !vl_socket_receive(monitor->events, 1, &message))
        return false;
    struct __attribute__((packed)) {
        uint16_t kind;
        int32_t value;
    } sent;
    VL_ASSERT(message.count == 1 && message.items[0].size == sizeof sent);
    memcpy(&sent, message.items[0].data, sizeof sent);
    *event = (vl_socket_event){sent.kind, sent.value};
    vl_message_free(&message);
    return true;
}

void vl_monitor_close(vl_monitor *monitor)
{
    if (monitor->events) {
        zmq_socket_monitor(monitor->watched, NULL, 0);
        zmq_close(monitor->events);
    }
    *monitor = (vl_monitor){0};
}

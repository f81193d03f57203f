#include "prep/serve/intake.h"

#include "shared/base/log.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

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

bool vl_intake_enforce(vl_intake *intake)
{
    follow_connections(intake);
    bool cut = false;
    for (size_t i = 0; i < intake->count; i++) {
        vl_inlet *inlet = &intake->items[i];
        if (!inlet->heard && inlet->unfinished_bytes > MAX_UNFINISHED_BYTES) {
            cut |= shutdown(inlet->fd, SHUT_RDWR) == 0;
            inlet->unfinished_bytes = 0;
        }
    }
    return cut;
}

#include "shared/wire/monitor.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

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

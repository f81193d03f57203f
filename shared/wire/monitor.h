/* What happens to a socket's connections, which ZeroMQ otherwise keeps to itself. */
#pragma once

#include "shared/wire/socket.h"

typedef struct {
    void *watched, *events; /* NULL until it is open */
} vl_monitor;

typedef struct {
    int kind;  /* a ZMQ_EVENT_ */
    int value; /* a file descriptor or a code, by the kind */
} vl_socket_event;

/* Before the socket binds or connects. `kinds` is a mask. */
vl_status vl_monitor_open(vl_monitor *monitor, void *context, void *socket, int kinds, vl_error *err);
bool vl_monitor_next(const vl_monitor *monitor, vl_socket_event *event); /* false if none is waiting */
void vl_monitor_close(vl_monitor *monitor);                              /* before the socket */

/* Cuts off a client whose message does not end. ZeroMQ limits a frame's size and the number of whole
 * messages, but gathers the frames of one without limit and shows none until the last. So the host asks the
 * kernel how much ZeroMQ has read from each connection since that connection's last whole message. */
#pragma once

#include "shared/wire/monitor.h"

enum { VL_INTAKE_PERIOD_MS = 20 };

typedef struct {
    int fd;
    bool heard; /* has delivered a message since it was last measured */
    int64_t read_bytes, unfinished_bytes;
} vl_inlet;

/* Start from {0}. */
typedef struct {
    vl_monitor monitor;
    vl_inlet *items;
    size_t count, capacity;
    double measured_at;
} vl_intake;

vl_status vl_intake_open(vl_intake *intake, void *context, void *socket, vl_error *err); /* before binding */
void vl_intake_close(vl_intake *intake);

/* In this order, at least once a period while there are connections, and with a turn for each connection to
 * deliver a message between the first and the last. */
void vl_intake_measure(vl_intake *intake);
void vl_intake_note(vl_intake *intake, const vl_message *message);
bool vl_intake_enforce(vl_intake *intake); /* true if it has cut a connection */

/* A host's bound socket, the intake that watches its connections, and with --keys the gate that admits only
 * the listed clients. */
#pragma once

#include "shared/wire/keys.h"
#include "shared/wire/socket.h"

/* The intake cuts off a client whose message does not end. ZeroMQ limits a frame's size and the number of
 * whole messages, but gathers the frames of one without limit and shows none until the last. So the host asks
 * the kernel how much ZeroMQ has read from each connection since that connection's last whole message. */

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

typedef struct {
    void *context, *socket;
    void *gate; /* NULL without keys; poll it beside the socket */
    vl_keys keys;
    vl_intake intake;  /* not open in a child, which only its own user can reach */
    char address[256]; /* with the port that was taken */
    double next_warning;
} vl_listener;

/* Close it after a failure too. */
vl_status vl_listener_open(const vl_service_options *options, vl_listener *listener, vl_error *err);
void vl_listener_admit(vl_listener *listener); /* answers those who wait at the gate */
void vl_listener_close(vl_listener *listener);

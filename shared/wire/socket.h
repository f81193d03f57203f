/* What both ends do with ZeroMQ sockets: addresses, common settings, and whole messages without waiting.
 * A socket belongs to one thread. */
#pragma once

#include "shared/options/groups/service.h"
#include "shared/wire/message.h"

#include <zmq.h>

/* Takes tcp://HOST:PORT, HOST:PORT or ipc://PATH, and gives ZeroMQ's form for the caller to free. Refuses an
 * address beyond this machine unless the options have keys or say --insecure. */
vl_status vl_endpoint_read(const char *address, const vl_service_options *options, char **endpoint,
                           vl_error *err);

/* One that closes at once, notices a vanished peer, and drops a peer that sends a longer frame. */
vl_status vl_socket_open(void *context, int type, const char *endpoint, int64_t max_frame_bytes, void **out,
                         vl_error *err);
void vl_socket_set(void *socket, int option, int value);
void vl_socket_set_text(void *socket, int option, const char *text);

/* Its threads send, receive, encrypt and look up names; it gets from 1 to 8 of them. */
void *vl_context_open(int threads);
void vl_context_close(void *context); /* after its sockets; NULL is fine */

/* Copies the frame into the socket's queue. False, with errno, if there is no room or no such peer. */
bool vl_socket_send(void *socket, vl_frame frame, bool more);

/* A message's frames, which it owns. Start from {0}. */
typedef struct {
    vl_frame *items;
    size_t count, capacity;
    VL_LIST(zmq_msg_t *) parts;
} vl_message;

/* False if none is waiting. Frames beyond the first `max_frames` are dropped. */
bool vl_socket_receive(void *socket, size_t max_frames, vl_message *message);
void vl_message_free(vl_message *message); /* and zeroes it */

/* What happens to a socket's connections, which ZeroMQ otherwise keeps to itself. */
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

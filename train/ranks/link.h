/* The TCP connections between rank 0 and each other rank. Numbers travel in the hosts' own byte order. */
#pragma once

#include "train/ranks/launch.h"

#include <stdbool.h>
#include <stddef.h>

enum { VL_DATA_CHANNEL, VL_WATCH_CHANNEL, VL_CHANNELS };

/* Rank 0 has a link to every other rank, and the others have one to rank 0. An absent socket is -1. */
typedef struct {
    int sockets[VL_CHANNELS];
} vl_link;

/* All of `size`, or false. */
bool vl_link_send(int socket, const void *bytes, size_t size);
bool vl_link_receive(int socket, void *bytes, size_t size);

/* Sends without delay, and makes a connect, send or receive give up after `seconds`; 0 means never. */
void vl_link_tune(int socket, int seconds);
void vl_link_await_end(int socket); /* until the peer closes it, or its node stops answering */
void vl_link_close(vl_link *link);

/* How the ranks find each other. Rank 0 listens on a port of the system's choosing, so that it never collides
 * with the launcher's, and writes that port and a secret to a file that only this user can read. A connection
 * without the secret is dropped. Fills `links`, which has an entry for each rank and starts without sockets.
 * Returns once all have come. */
vl_status vl_rendezvous(const vl_launch *launch, const char *folder, double timeout_seconds, vl_link *links,
                        vl_error *err);

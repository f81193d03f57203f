/* How the ranks find each other. Rank 0 listens on a port of the system's choosing, so that it never collides
 * with the launcher's, and writes that port and a secret to a file that only this user can read. A connection
 * without the secret is dropped. */
#pragma once

#include "train/ranks/launch.h"
#include "train/ranks/link.h"

/* Fills `links`, which has an entry for each rank and starts without sockets. Returns once all have come. */
vl_status vl_rendezvous(const vl_launch *launch, const char *folder, double timeout_seconds, vl_link *links,
                        vl_error *err);

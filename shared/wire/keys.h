/* CURVE keys, as text files in one folder. A prep host reads server.secret and allowed_clients; a trainer
 * reads client.secret and server.public. */
#pragma once

#include "shared/base/memory.h"

enum { VL_KEY_BYTES = 32, VL_KEY_LETTERS = 40 };

/* In Z85, as ZeroMQ takes it. */
typedef struct {
    char text[VL_KEY_LETTERS + 1];
} vl_key;

typedef struct {
    vl_key secret, public;
    vl_key server;      /* a trainer's */
    vl_strings allowed; /* a host's; release with vl_strings_free */
} vl_keys;

vl_status vl_keys_make(const char *folder, vl_error *err); /* never replaces a key */
vl_status vl_keys_read_for_host(const char *folder, vl_keys *keys, vl_error *err);
vl_status vl_keys_read_for_trainer(const char *folder, vl_keys *keys, vl_error *err);

/* A host's bound socket, and with --keys the gate that admits only the listed clients. */
#pragma once

#include "prep/serve/intake.h"
#include "shared/wire/keys.h"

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

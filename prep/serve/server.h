/* The loop of a prep host: it reads requests, answers the small ones itself, and sends what the workers
 * finish. */
#pragma once

#include "prep/serve/listener.h"
#include "prep/serve/source.h"

/* Serves until `stop` can be read, and closes the listener. */
vl_status vl_server_run(const vl_settings *settings, const vl_sample_source *source, vl_listener *listener,
                        int stop, vl_error *err);

/* SIGINT, SIGTERM, SIGUSR1 and SIGHUP ask a run to save and stop. A second SIGINT ends it at once. */
#pragma once

#include <stdatomic.h>

/* From here on they end the process with status 75, as there is nothing to save yet. */
void vl_signals_catch(void);
/* From here on they set the flag. */
void vl_signals_defer(void);
void vl_signals_share(void); /* sets the flag, because another rank got a signal */

const atomic_bool *vl_stop_flag(void);

#include "train/session/signals.h"

#include "shared/base/memory.h"

#include <signal.h>
#include <unistd.h>

enum { STOPPED_STATUS = 75, KILLED_STATUS = 128 };

/* A handler has no context but these. */
static atomic_bool deferred, stop, interrupted;

static void handle(int number)
{
    static const char message[] = "\nSaving at the end of this step; a second Ctrl-C exits at once\n";
    if (!deferred)
        _exit(STOPPED_STATUS);
    if (number == SIGINT && atomic_exchange(&interrupted, true))
        _exit(KILLED_STATUS + SIGINT);
    stop = true;
    if (number == SIGINT && write(STDERR_FILENO, message, sizeof message - 1) < 0)
        return;
}

void vl_signals_catch(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGUSR1};
    struct sigaction action = {.sa_handler = handle, .sa_flags = SA_RESTART};
    for (size_t i = 0; i < VL_COUNT(numbers); i++)
        sigaction(numbers[i], &action, NULL);
    /* nohup starts a program with this one ignored, and so it must stay. */
    struct sigaction inherited;
    if (sigaction(SIGHUP, NULL, &inherited) == 0 && inherited.sa_handler != SIG_IGN)
        sigaction(SIGHUP, &action, NULL);
}

void vl_signals_defer(void)
{
    deferred = true;
}

void vl_signals_share(void)
{
    stop = true;
}

const atomic_bool *vl_stop_flag(void)
{
    return &stop;
}

#include "shared/base/thread.h"

#include "shared/base/log.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

pthread_t vl_thread_start(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    int fault = pthread_create(&thread, NULL, run, argument);
    if (fault == 0)
        return thread;
    vl_log("error: cannot start a thread: %s; raise the limit on address space (ulimit -v) or on processes "
           "(ulimit -u, or the job's pids.max)",
           strerror(fault));
    _exit(vl_exit_code(VL_FAILED));
}

static void *pass(void *gate)
{
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

void vl_threads_ensure(int count)
{
    pthread_t *threads = vl_allocate((size_t)count, sizeof *threads);
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&gate);
    for (int i = 0; i < count; i++)
        threads[i] = vl_thread_start(pass, &gate);
    pthread_mutex_unlock(&gate);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    free(threads);
}

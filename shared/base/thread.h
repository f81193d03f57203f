/* Threads that the program cannot do without. Like an allocation, starting one succeeds or ends the process
 * with a message. */
#pragma once

#include <pthread.h>

pthread_t vl_thread_start(void *(*run)(void *), void *argument);

/* Before a library starts `count` threads, if it would abort for the lack of one. */
void vl_threads_ensure(int count);

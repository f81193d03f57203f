/* The processes of a run: how they meet, watch each other, and exchange small values in host memory.
 *
 * Every rank makes the same calls in the same order, from one thread. An exchange cannot fail: when a rank
 * dies, falls silent, or keeps the others waiting past the time limit, each of the others prints which rank
 * it was and exits with status 1, wherever it is. With one rank, every call returns at once. */
#pragma once

#include "shared/base/memory.h"
#include "train/ranks/launch.h"

typedef struct vl_ranks vl_ranks;

/* Waits for all ranks. They meet through a private file in `folder`, which is made if need be and which all
 * must see; NULL means the user's cache folder. `timeout_seconds` (--ddp_timeout) bounds every later wait
 * too. */
vl_status vl_ranks_join(const vl_launch *launch, const char *folder, double timeout_seconds, vl_ranks **out,
                        vl_error *err);
/* All ranks together, after their last exchange. Rank 0 returns at once, and may take any time, whatever
 * becomes of the others. They return when it has left: a launcher ends all ranks soon after one has exited.
 */
void vl_ranks_let_rank_0_finish(vl_ranks *ranks);
/* After a failure too. A rank that leaves while others still wait for it ends them. NULL is fine. */
void vl_ranks_leave(vl_ranks *ranks);

const vl_launch *vl_ranks_launch(const vl_ranks *ranks); /* its rank, size and node */

/* While this rank is patient, it waits ten times as long for a rank that lives. That is for work on files,
 * where one rank may download or write a whole model while the others wait. */
void vl_ranks_be_patient(vl_ranks *ranks, bool patient);

void vl_ranks_barrier(vl_ranks *ranks);
void vl_ranks_broadcast(vl_ranks *ranks, void *bytes, size_t size);              /* from rank 0 */
void vl_ranks_gather(vl_ranks *ranks, void *all, const void *mine, size_t size); /* to all, in rank order */
/* Appends every rank's bytes to `all`, in rank order. Their sizes may differ. */
void vl_ranks_concatenate(vl_ranks *ranks, vl_buffer *all, const void *mine, size_t size);

/* In place, in rank order, so that all ranks get the same bits. A NaN on any rank gives NaN. */
typedef enum { VL_SUM, VL_SMALLEST, VL_LARGEST } vl_reduction;
void vl_ranks_reduce(vl_ranks *ranks, vl_reduction reduction, double *values, size_t count);

/* Makes any rank's failure everyone's: all get the status and error of the lowest rank that failed, so rank 0
 * alone need print it. A real failure goes before VL_STOPPED. */
vl_status vl_ranks_agree(vl_ranks *ranks, vl_status status, vl_error *err);

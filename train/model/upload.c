/* Fills a pass's stage, and queues its upload. At the start of a step the device waits for this, so the
 * arrays are arranged while the pixels are copied, and if the media are large on average, each leaves as soon
 * as it is there. */
#include "train/model/queue.h"

#include <string.h>

typedef struct {
    const vl_model *model;
    const vl_batch_source *source;
    const vl_queued_pass *into;
    bool by_parts;
} filling;

/* Threads take 50 µs to queue each copy. Uploading a smaller part takes less than that. */
enum { LEAST_PART_BYTES = 2 * VL_MIB };

static void upload(const filling *job, const char *first, const char *end)
{
    const vl_staging *stage = &job->into->stage;
    const vl_kernels *k = job->model->k;
    k->copy(k, VL_UPLOAD_STREAM, stage->device + (first - stage->host), first, end - first);
}

/* The first part is all but the pixels, and each of the others is a medium. */
static void fill_part(void *context, int64_t part, int worker)
{
    (void)worker;
    const filling *job = context;
    const vl_staging *stage = &job->into->stage;
    const vl_batch *batch = &job->model->network->batch;
    char *pixels = batch->pixels.host;
    if (part > 0) {
        const vl_batch_medium *item = &batch->media.items[part - 1];
        int64_t bytes = vl_medium_bytes(&item->medium);
        memcpy(pixels + item->first_byte, item->medium.pixels, (size_t)bytes);
        if (job->by_parts)
            upload(job, pixels + item->first_byte, pixels + item->first_byte + bytes);
        return;
    }
    vl_network_arrange(job->model->network, job->source);
    if (job->by_parts) {
        upload(job, stage->host + job->into->result_bytes, pixels);
        upload(job, pixels + batch->size.pixel_bytes, stage->host + stage->used);
    }
}

void vl_model_upload(const vl_model *model, const vl_batch_source *source, const vl_queued_pass *into)
{
    const vl_kernels *k = model->k;
    vl_batch *batch = &model->network->batch;
    vl_batch_list_media(batch, source);
    int64_t media = (int64_t)batch->media.count;
    filling job = {model, source, into, batch->size.pixel_bytes > media * LEAST_PART_BYTES};
    vl_pool_run(model->copiers, 1 + media, fill_part, &job);
    if (!job.by_parts)
        upload(&job, into->stage.host + into->result_bytes, into->stage.host + into->stage.used);
    k->event_record(k, into->uploaded, VL_UPLOAD_STREAM);
    k->stream_wait(k, VL_COMPUTE_STREAM, into->uploaded);
}

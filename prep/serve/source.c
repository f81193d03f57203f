#include "prep/serve/source.h"

vl_status vl_sample_source_open(const vl_settings *settings, vl_sample_source *source, vl_error *err)
{
    *source = (vl_sample_source){0};
    if (settings->service.lmdb) {
        VL_TRY(vl_cache_open(settings, &source->cache, err));
        source->index = vl_cache_index(source->cache);
        return VL_OK;
    }
    VL_TRY(vl_dataset_open(settings, &source->dataset, err));
    source->index = vl_dataset_index(source->dataset);
    return VL_OK;
}

vl_status vl_sample_source_get(const vl_sample_source *source, int64_t record, vl_draw draw,
                               vl_sample *sample, vl_error *err)
{
    if (source->cache)
        return vl_cache_get(source->cache, record, sample, err);
    return vl_dataset_prepare(source->dataset, record, draw, sample, err);
}

void vl_sample_source_close(vl_sample_source *source)
{
    vl_cache_close(source->cache);
    vl_dataset_close(source->dataset);
    *source = (vl_sample_source){0};
}

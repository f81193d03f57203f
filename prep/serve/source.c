#include "prep/serve/source.h"

vl_status vl_sample_source_open(const vl_settings *settings, vl_sample_source *source, vl_error *err)
{
    *source = (vl_sample_source){0};
    VL_TRY(vl_dataset_open(settings, &source->dataset, err));
    source->index = vl_dataset_index(source->dataset);
    return VL_OK;
}

vl_status vl_sample_source_get(const vl_sample_source *source, int64_t record, vl_draw draw,
                               vl_sample *sample, vl_error *err)
{
    return vl_dataset_prepare(source->dataset, record, draw, sample, err);
}

void vl_sample_source_close(vl_sample_source *source)
{
    if (source->dataset)
        vl_dataset_close(source->dataset);
    *source = (vl_sample_source){0};
}

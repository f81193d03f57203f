#include "shared/data/pack.h"

#include <stdlib.h>

void vl_pack_free(vl_pack *pack)
{
    for (int32_t i = 0; i < pack->count; i++)
        vl_sample_free(&pack->entries[i].sample);
    free(pack->entries);
    *pack = (vl_pack){0};
}

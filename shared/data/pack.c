#include "shared/data/pack.h"

#include <stdlib.h>

void vl_pack_free(vl_pack *pack)
{
    for (int32_t i = 0; i < pack->count; i++)
        vl_sample_free(&pack->entries[i].sample);
    free(pack->entries);
    *pack = (vl_pack){0};
}

void vl_pack_list_free(vl_pack_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        vl_pack_free(&list->items[i]);
    free(list->items);
    *list = (vl_pack_list){0};
}

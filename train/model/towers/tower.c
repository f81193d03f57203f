#include "train/model/towers/tower.h"

#include "shared/model/family.h"

#include <string.h>

static const struct {
    const char *name;
    vl_tower_declarer *declare;
} towers[] = {
    {"qwen2-vl", vl_qwen2_tower_declare}, {"qwen2.5-vl", vl_qwen2_5_tower_declare},
    {"qwen3-vl", vl_qwen3_tower_declare}, {"mplug-owl", vl_owl_tower_declare},
    {"siglip", vl_siglip_tower_declare},
};

vl_tower *vl_tower_declare(vl_inventory *inventory, const vl_model_config *config)
{
    size_t row = 0;
    while (row < VL_COUNT(towers) && strcmp(towers[row].name, config->family->tower) != 0)
        row++;
    VL_ASSERT(row < VL_COUNT(towers));
    return towers[row].declare(inventory, config);
}

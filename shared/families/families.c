/* The table of families. docs/adding-a-family.md tells how to add one. */
#include "shared/model/family.h"

extern const vl_family vl_qwen2_vl_family, vl_qwen2_5_vl_family, vl_qwen3_vl_family, vl_mplug_owl_family,
    vl_idefics3_family, vl_smolvlm2_family, vl_qwen3_vl_moe_family, vl_qwen3_5_family, vl_qwen3_5_moe_family;

const vl_family *const vl_families[] = {
    &vl_qwen2_vl_family,  &vl_qwen2_5_vl_family,
    &vl_qwen3_vl_family,  &vl_qwen3_vl_moe_family,
    &vl_qwen3_5_family,   &vl_qwen3_5_moe_family,
    &vl_mplug_owl_family, &vl_idefics3_family,
    &vl_smolvlm2_family,  NULL,
};

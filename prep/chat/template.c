#include "prep/chat/template.h"

#include "prep/records/choice.h"

static const void *const templates[] = {
    &vl_qwen2_template,
    &vl_qwen3_template,
    &vl_qwen3_bare_video_template,
    &vl_mplug_owl_template,
};

static const char *const family_templates[VL_FAMILIES] = {
    [VL_QWEN2_VL] = "qwen2-vl",
    [VL_QWEN2_5_VL] = "qwen2-vl",
    [VL_QWEN3_VL] = "qwen3-vl",
    [VL_MPLUG_OWL] = "mplug-owl",
};

vl_status vl_template_find(const char *name, vl_family_id family, const vl_template **out, vl_error *err)
{
    size_t chosen;
    VL_TRY(vl_choose("template", name ? name : family_templates[family], templates, VL_COUNT(templates),
                     &chosen, err));
    *out = templates[chosen];
    return VL_OK;
}

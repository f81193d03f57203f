#include "prep/chat/media/forms.h"

#include "prep/records/choice.h"

static const void *const forms[] = {
    &vl_qwen_media, &vl_qwen_stamped_media, &vl_qwen_bare_stamped_media, &vl_mplug_owl_media, &vl_tile_media,
};

vl_status vl_media_form_find(const char *name, const vl_media_form **out, vl_error *err)
{
    *out = vl_choose("media form", name, forms, VL_COUNT(forms), err);
    return *out ? VL_OK : VL_USAGE;
}

#include "prep/chat/built_in/template.h"

#include "prep/records/choice.h"

static const void *const templates[] = {
    &vl_qwen2_template,  &vl_qwen3_template,          &vl_qwen3_bare_video_template, &vl_mplug_owl_template,
    &vl_aguvis_template, &vl_aguvis_answers_template, &vl_streaming_vlm_template,
};

vl_status vl_template_find(const char *name, const vl_template **out, vl_error *err)
{
    *out = vl_choose("template", name, templates, VL_COUNT(templates), err);
    return *out ? VL_OK : VL_USAGE;
}

bool vl_has_tools(const vl_writing *writing)
{
    const vl_conversation *conversation = writing->conversation;
    bool has_tools = conversation->tools;
    for (size_t i = 0; i < conversation->turns.count; i++)
        has_tools |= conversation->turns.items[i].role == VL_TOOL || conversation->turns.items[i].calls;
    return has_tools;
}

vl_status vl_template_check_no_tools(const vl_writing *writing, vl_error *err)
{
    if (vl_has_tools(writing))
        return vl_fail(err, VL_BAD_DATA, "the %s template has no form for tools", writing->template->name);
    return VL_OK;
}

vl_status vl_template_check_plain(const vl_writing *writing, vl_error *err)
{
    if (!vl_writes_answers(writing))
        return vl_fail(err, VL_USAGE, "the %s template has no form for --task %s", writing->template->name,
                       vl_tasks[writing->options->task].name);
    return vl_template_check_no_tools(writing, err);
}

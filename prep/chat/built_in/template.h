/* A built-in template turns a conversation into tokens and labels. To add one, write its file here and list
 * it in template.c. */
#pragma once

#include "prep/chat/media/forms.h"

struct vl_template {
    const char *name;
    /* Sets `prompt_tokens` too. Without vl_writes_answers(), or with --answers_optional and no last answer,
     * the sequence ends in an open prompt. Called from any thread. */
    vl_status (*write)(const vl_writing *writing, vl_sequence *sequence, vl_error *err);
    const char *const *framing; /* the tokenizer must have these; ends in NULL */
    const vl_media_form *media_form;

    /* The rest may be left out. */
    const void *details; /* for `write` */
    bool has_fixed_system;
    const uint64_t *jinja_hashes; /* XXH3 of the published Jinja templates that it stands for; ends in 0 */
};

extern const vl_template vl_qwen2_template, vl_qwen3_template, vl_qwen3_bare_video_template,
    vl_mplug_owl_template, vl_aguvis_template, vl_aguvis_answers_template, vl_streaming_vlm_template;

bool vl_has_tools(const vl_writing *writing);
/* These two refuse what a template has no form for: tools, and also tasks that learn no answers. */
vl_status vl_template_check_no_tools(const vl_writing *writing, vl_error *err);
vl_status vl_template_check_plain(const vl_writing *writing, vl_error *err);

vl_status vl_template_find(const char *name, const vl_template **out, vl_error *err);

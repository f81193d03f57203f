#include "prep/chat/writer.h"

#include <stdlib.h>

static vl_status require_tokens(vl_chat_writer *writer, const char *const *tokens, const char *folder,
                                vl_error *err)
{
    for (; *tokens; tokens++)
        if (!vl_framing_add(&writer->framing, writer->tokenizer, *tokens))
            return vl_fail(err, VL_BAD_DATA, "%s: the tokenizer lacks %s, which the %s template needs",
                           folder, *tokens, writer->template->name);
    return VL_OK;
}

static vl_status find_framing(vl_chat_writer *writer, const char *folder, vl_error *err)
{
    VL_TRY(require_tokens(writer, writer->template->framing, folder, err));
    writer->first_media_token = writer->framing.ids.count;
    VL_TRY(require_tokens(writer, writer->media_form->framing, folder, err));
    for (const char *const *token = writer->media_form->optional_framing; token && *token; token++)
        vl_framing_add(&writer->framing, writer->tokenizer, *token);
    return VL_OK;
}

static vl_status compare_templates(const vl_chat_writer *writer, const char *folder, vl_summary *summary,
                                   vl_error *err)
{
    const vl_template *template = writer->template;
    if (!template->matches || writer->options->template)
        return VL_OK;
    char *jinja;
    VL_TRY(vl_chat_template_read(folder, &jinja, err));
    if (!template->matches(template, jinja))
        vl_strings_take(&summary->warnings,
                        vl_format("the checkpoint's chat template is %s; training uses this one: %s",
                                  jinja ? "unknown" : "missing", template->example));
    free(jinja);
    return VL_OK;
}

vl_status vl_chat_writer_open(vl_chat_writer *writer, const char *folder, vl_summary *summary, vl_error *err)
{
    VL_TRY(vl_template_find(writer->options->template, writer->config->family, &writer->template, err));
    writer->media_form = writer->template->media_form;
    VL_TRY(find_framing(writer, folder, err));
    vl_fingerprint_set(&summary->fingerprint, "template", "%s", writer->template->name);
    return compare_templates(writer, folder, summary, err);
}

void vl_chat_writer_close(vl_chat_writer *writer)
{
    vl_framing_free(&writer->framing);
}

vl_status vl_chat_write(const vl_chat_writer *writer, const vl_conversation *conversation,
                        const vl_fitted_medium *media, vl_sequence *sequence, vl_error *err)
{
    vl_writing writing = {.template = writer->template,
                          .media_form = writer->media_form,
                          .options = writer->options,
                          .config = writer->config,
                          .framing = writer->framing.ids.items,
                          .media_framing = writer->framing.ids.items + writer->first_media_token,
                          .conversation = conversation,
                          .media = media};
    sequence->tokenizer = writer->tokenizer;
    sequence->framing = &writer->framing;
    VL_TRY(writer->template->write(&writing, sequence, err));
    return vl_sequence_finish(sequence, err);
}

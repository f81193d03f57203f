#include "prep/samples/processor.h"

#include "prep/samples/boxes.h"
#include "shared/model/adapted.h"
#include "shared/model/folder.h"
#include "shared/model/identity.h"
#include "shared/model/sections.h"

#include <stdlib.h>
#include <string.h>

static vl_status add_tokens(vl_processor *processor, vl_summary *summary, vl_error *err)
{
    const vl_strings *wanted = &processor->options->additional_special_tokens;
    for (size_t i = 0; i < wanted->count; i++) {
        const char *token = wanted->items[i];
        if (!*token || vl_utf8_prefix(token, strlen(token)) != strlen(token))
            return vl_fail(err, VL_USAGE, "--additional_special_tokens: token %zu is empty or not UTF-8",
                           i + 1);
        int32_t next = vl_tokenizer_size(processor->tokenizer);
        if (vl_tokenizer_add(processor->tokenizer, token) == next)
            vl_strings_add(&summary->added_tokens, token);
    }
    summary->vocabulary = processor->embedded_tokens = vl_tokenizer_size(processor->tokenizer);
    /* The trainer grows the tables for added tokens, and only then. */
    if (!summary->added_tokens.count && processor->config.decoder.vocabulary < summary->vocabulary) {
        processor->embedded_tokens = processor->config.decoder.vocabulary;
        vl_fingerprint_set(&summary->fingerprint, "vocab_size", "%d", processor->embedded_tokens);
    }
    return VL_OK;
}

static vl_status read_head_labels(vl_processor *processor, const char *folder, const char *adapter,
                                  vl_error *err)
{
    if (!vl_tasks[processor->options->task].has_targets || !processor->config.score_head.outputs)
        return VL_OK;
    vl_strings *labels = &processor->head_labels;
    VL_TRY(vl_score_head_labels(folder, adapter, labels, err));
    if (labels->count && strcmp(labels->items[0], "LABEL_0") == 0) /* transformers' stand-ins for no names */
        vl_strings_free(labels);
    return VL_OK;
}

static vl_status open_in(const char *folder, const vl_settings *settings, vl_processor *processor,
                         vl_summary *summary, vl_error *err)
{
    const vl_data_options *options = processor->options;
    const char *adapter = settings->model.adapter;
    const char *text_folder = vl_text_folder(folder, adapter);
    VL_TRY(vl_adapted_config_read(folder, adapter, &processor->config, err));
    VL_TRY(vl_sizing_settle(settings, &processor->config, &processor->sizing, err));
    VL_TRY(vl_tokenizer_open(text_folder, &processor->tokenizer, err));
    VL_TRY(add_tokens(processor, summary, err));
    vl_model_describe(&processor->config, processor->tokenizer, &summary->fingerprint);
    processor->chat = (vl_chat_writer){options, &processor->config, processor->tokenizer};
    VL_TRY(vl_chat_writer_open(&processor->chat, folder, adapter, summary, err));
    VL_TRY(read_head_labels(processor, folder, adapter, err));
    vl_sizing_describe(&processor->sizing, summary);
    return VL_OK;
}

vl_status vl_processor_open(const vl_settings *settings, vl_processor *processor, vl_summary *summary,
                            vl_error *err)
{
    *processor = (vl_processor){.options = &settings->data};
    if (!settings->model.model_name_or_path)
        return vl_fail(err, VL_USAGE, "no model; pass --model_name_or_path");
    VL_TRY(vl_boxes_check_options(processor->options, err));
    char *folder;
    VL_TRY(vl_model_folder(&settings->model, VL_WITHOUT_WEIGHTS, &folder, err));
    vl_status status = open_in(folder, settings, processor, summary, err);
    free(folder);
    return status;
}

void vl_processor_close(vl_processor *processor)
{
    vl_chat_writer_close(&processor->chat);
    vl_tokenizer_close(processor->tokenizer);
    vl_strings_free(&processor->head_labels);
}

/* olmOCR's format: a request with a page's picture and a prompt, and as its answer the batch's result. */
#include "prep/records/fields.h"
#include "prep/records/formats/batches.h"
#include "prep/records/formats/media.h"
#include "shared/data/task.h"
#include "shared/files/json.h"
#include "shared/text/tokenizers/spaces.h"

#include <string.h>

#define SHORT_PROMPT                                                                                     \
    "Below is the image of one page of a document, as well as some raw textual content that was "        \
    "previously extracted for it. Just return the plain text representation of this document as if you " \
    "were reading it naturally.\nDo not hallucinate.\nRAW_TEXT_START\n%.*s\nRAW_TEXT_END"

typedef struct {
    json_t *text, *image;
} page;

/* The last text and the last picture count. */
static void read_content(json_t *content, page *found)
{
    for (size_t i = 0; i < json_array_size(content); i++) {
        json_t *part = json_array_get(content, i), *address = vl_member(vl_member(part, "image_url"), "url");
        if (vl_json_has_text(part, "type", "text"))
            found->text = vl_member(part, "text");
        else if (json_is_string(address) && vl_starts_with(json_string_value(address), "data:image"))
            found->image = address;
    }
}

/* Around the raw text, which stands between two lines that mark it. */
static char *short_prompt(const char *prompt)
{
    const char *start = prompt, *end = NULL;
    while (start && !end && (start = strstr(start, "RAW_TEXT_START"))) {
        start += strlen("RAW_TEXT_START");
        if (start[strspn(start, " \t\r")] == '\n')
            end = strstr(start, "\nRAW_TEXT_END");
    }
    if (!end)
        start = end = "";
    vl_trim_spaces(&start, &end);
    return vl_format(SHORT_PROMPT, (int)(end - start), start);
}

static vl_status read_request(const vl_data_options *options, vl_conversation *conversation, vl_error *err)
{
    json_t *messages = vl_member(vl_member(conversation->record, "body"), "messages");
    page found = {0};
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (vl_json_has_text(json_array_get(messages, i), "role", "user"))
            read_content(vl_member(json_array_get(messages, i), "content"), &found);
    if (!found.image)
        return vl_fail(err, VL_BAD_DATA, "the request has no image_url that starts with data:image");

    vl_conversation_add_turn(conversation, VL_USER);
    VL_TRY(vl_media_read(found.image, vl_conversation_add_medium(conversation, false), err));
    if (options->olmocr.short_page_prompt)
        vl_conversation_take_text(conversation, short_prompt(json_string_value(found.text)));
    else
        vl_conversation_add_text(conversation, json_string_value(found.text), json_string_length(found.text));
    return VL_OK;
}

static vl_status read_record(const vl_reading *reading, vl_conversation *conversation, vl_error *err)
{
    const char *id = json_string_value(vl_member(conversation->record, "custom_id")), *lack;
    if (!id)
        return vl_fail(err, VL_BAD_DATA, "the request has no \"custom_id\"");
    conversation->id = vl_member(conversation->record, "custom_id");
    json_t *answer;
    VL_TRY(vl_batches_answer(reading, id, &answer, &lack, err));
    if (!answer && !vl_answers_are_optional(reading->options)) {
        conversation->left_out = lack;
        return VL_OK;
    }
    if (answer)
        json_object_set_new(conversation->record, "answer", answer); /* which then owns it */
    VL_TRY(read_request(reading->options, conversation, err));
    if (answer) {
        vl_conversation_add_turn(conversation, VL_ASSISTANT);
        vl_conversation_add_text(conversation, json_string_value(answer), json_string_length(answer));
    }
    return VL_OK;
}

const vl_reader vl_olmocr_reader = {
    .name = "olmocr",
    .read = read_record,
    .container = &vl_json_lines_container,
    .list_files = vl_batches_list_files,
    .open = vl_batches_open,
    .close = vl_batches_close,
    .is_record = vl_batches_is_record,
};

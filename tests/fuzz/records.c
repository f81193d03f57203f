/* A data file's bytes: the scanner, which must not care where its pieces end, then the parser and the reader.
 */
#include "prep/records/containers/json_scanner.h"
#include "prep/records/fields.h"
#include "prep/records/reader.h"
#include "shared/data/task.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

typedef struct {
    vl_record_span *items;
    size_t count, capacity;
} span_list;

static void add_span(void *context, vl_record_span span)
{
    VL_PUSH((span_list *)context, span);
}

static vl_status scan(const char *text, size_t size, size_t piece, span_list *spans)
{
    size_t first = 0;
    while (first < size && text[first] && strchr(" \t\r\n", text[first]))
        first++;
    vl_json_scanner scanner = {add_span, spans, first < size && text[first] == '['};
    vl_error err;
    for (size_t at = 0; at < size; at += piece)
        VL_TRY(vl_json_scanner_feed(&scanner, text + at, VL_MIN(piece, size - at), &err));
    return vl_json_scanner_finish(&scanner, &err);
}

static void read_record(const char *text, vl_record_span span, const vl_reader *reader, int task)
{
    vl_data_options options = {.task = task, .template = (char[]){"streaming-vlm"}};
    vl_conversation conversation = {0};
    vl_error err;
    if (vl_record_parse(text + span.offset, span.size, span.line, &conversation.record, &err) == VL_OK)
        reader->read(&(vl_reading){&options}, &conversation, &err);
    vl_conversation_free(&conversation);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const vl_reader *const readers[] = {&vl_chat_reader, &vl_aguvis_reader, &vl_mplug_owl_reader,
                                               &vl_streaming_vlm_reader, &vl_qwen_vl_finetune_reader};
    const char *text = (const char *)data;
    span_list whole = {0}, pieces = {0};
    vl_status status = scan(text, size, size, &whole);
    VL_ASSERT(scan(text, size, 1 + size % 7, &pieces) == status && pieces.count == whole.count);
    for (size_t i = 0; i < whole.count; i++) {
        VL_ASSERT(memcmp(&whole.items[i], &pieces.items[i], sizeof(vl_record_span)) == 0);
        VL_ASSERT(whole.items[i].size > 0 && (size_t)whole.items[i].offset + whole.items[i].size <= size);
        for (int task = 0; task < VL_TASKS; task++)
            for (size_t k = 0; k < VL_COUNT(readers); k++)
                read_record(text, whole.items[i], readers[k], task);
    }

    /* In any array that jansson accepts, the scanner finds the same number of records. */
    json_t *array = json_loadb(text, size, 0, NULL);
    VL_ASSERT(!json_is_array(array) || memchr(text, 0, size) ||
              (status == VL_OK && whole.count == json_array_size(array)));
    json_decref(array);
    free(whole.items);
    free(pieces.items);
    return 0;
}

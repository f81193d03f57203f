#include "prep/records/parse.h"

#include "shared/files/json.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

vl_status vl_record_parse(const char *text, size_t size, int64_t first_line, json_t **out, vl_error *err)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf"; /* joining files leaves one on a later line */
    if (size >= strlen(byte_order_mark) && memcmp(text, byte_order_mark, strlen(byte_order_mark)) == 0) {
        text += strlen(byte_order_mark);
        size -= strlen(byte_order_mark);
    }
    if (vl_json_depth(text, size) > VL_RECORD_MAX_DEPTH)
        return vl_fail(err, VL_BAD_DATA, "the JSON is nested deeper than the limit of %d",
                       VL_RECORD_MAX_DEPTH);

    json_error_t fault;
    *out = vl_json_parse(text, size, &fault);
    if (*out)
        return VL_OK;
    if (fault.line > 1)
        return vl_fail(err, VL_BAD_DATA, "malformed JSON on line %" PRId64 ": %s",
                       first_line + fault.line - 1, fault.text);
    return vl_fail(err, VL_BAD_DATA, "malformed JSON at the record's character %d: %s", fault.column,
                   fault.text);
}

/* The code unit that an escape such as \ud83d at the start of `text` stands for, or 0. */
static unsigned long escaped_unit(const char *text, size_t size)
{
    if (size < 6 || text[0] != '\\' || text[1] != 'u')
        return 0;
    return strtoul((char[]){text[2], text[3], text[4], text[5], 0}, NULL, 16);
}

bool vl_mend_surrogates(char *text, size_t size)
{
    enum { ESCAPE_SIZE = 6, HALF_BITS = 10, FIRST_HALF = 0xd800 >> HALF_BITS, SECOND_HALF };
    bool mended = false;
    for (size_t at = 0; at < size; at += text[at] == '\\' ? 2 : 1) {
        unsigned long half = escaped_unit(text + at, size - at) >> HALF_BITS;
        if (half == FIRST_HALF &&
            escaped_unit(text + at + ESCAPE_SIZE, size - at - ESCAPE_SIZE) >> HALF_BITS == SECOND_HALF) {
            at += ESCAPE_SIZE;
        } else if (half == FIRST_HALF || half == SECOND_HALF) {
            memcpy(text + at + 2, (char[]){'f', 'f', 'f', 'd'}, 4);
            mended = true;
        }
    }
    return mended;
}

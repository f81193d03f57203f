#include "prep/records/containers/json_scanner.h"

#include <inttypes.h>
#include <string.h>

enum {
    AT_START, /* and between lines */
    IN_LINE,
    BEFORE_FIRST,
    AFTER_COMMA,
    IN_VALUE,
    IN_STRING,
    IN_ESCAPE,
    IN_WORD, /* a number, null or the like where a record should be */
    AFTER_RECORD,
    AFTER_ARRAY,
};

static bool is_space(char byte)
{
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

static void begin_record(vl_json_scanner *scanner, int state)
{
    scanner->state = state;
    scanner->record_offset = scanner->offset;
    scanner->record_line = scanner->newlines + 1;
}

static void end_record(vl_json_scanner *scanner, int64_t end, int state)
{
    scanner->state = state;
    scanner->sink(scanner->context,
                  (vl_record_span){scanner->record_offset,
                                   (uint32_t)VL_MIN(end - scanner->record_offset, UINT32_MAX),
                                   (uint32_t)VL_MIN(scanner->record_line, UINT32_MAX)});
}

static void take_in_value(vl_json_scanner *scanner, char byte)
{
    if (byte == '"')
        scanner->state = IN_STRING;
    else if (byte == '{' || byte == '[')
        scanner->depth++;
    else if ((byte == '}' || byte == ']') && --scanner->depth == 0)
        end_record(scanner, scanner->offset + 1, AFTER_RECORD);
}

static const char *take_in_string(vl_json_scanner *scanner, char byte)
{
    if (byte == '\n')
        return "a string is not closed on its line";
    if (scanner->state == IN_ESCAPE)
        scanner->state = IN_STRING;
    else if (byte == '\\')
        scanner->state = IN_ESCAPE;
    else if (byte == '"' && scanner->depth > 0)
        scanner->state = IN_VALUE;
    else if (byte == '"')
        end_record(scanner, scanner->offset + 1, AFTER_RECORD);
    return NULL;
}

static const char *take_before_record(vl_json_scanner *scanner, char byte)
{
    if (byte == ']' && scanner->state == BEFORE_FIRST) {
        scanner->state = AFTER_ARRAY;
    } else if (byte == ']' || byte == '}' || byte == ',') {
        return "a record is missing beside a comma or bracket";
    } else if (byte == '{' || byte == '[' || byte == '"') {
        begin_record(scanner, IN_VALUE);
        take_in_value(scanner, byte);
    } else {
        begin_record(scanner, IN_WORD);
    }
    return NULL;
}

static const char *take_after_record(vl_json_scanner *scanner, char byte)
{
    if (byte != ',' && byte != ']')
        return "a comma or ']' must follow a record";
    scanner->state = byte == ',' ? AFTER_COMMA : AFTER_ARRAY;
    return NULL;
}

static void take_first(vl_json_scanner *scanner)
{
    if (scanner->is_array)
        scanner->state = BEFORE_FIRST;
    else
        begin_record(scanner, IN_LINE);
}

/* Returns what is wrong with the byte, or NULL. */
static const char *take(vl_json_scanner *scanner, char byte)
{
    switch (scanner->state) {
    case IN_STRING:
    case IN_ESCAPE:
        return take_in_string(scanner, byte);
    case IN_VALUE:
        take_in_value(scanner, byte);
        return NULL;
    case IN_LINE:
        if (byte == '\n')
            end_record(scanner, scanner->offset, AT_START);
        return NULL;
    case IN_WORD:
        if (byte != ',' && byte != ']')
            return NULL;
        end_record(scanner, scanner->offset, AFTER_RECORD);
        return take_after_record(scanner, byte);
    default:
        break;
    }
    if (is_space(byte))
        return NULL;
    if (scanner->state == AT_START) {
        take_first(scanner);
        return NULL;
    }
    if (scanner->state == AFTER_ARRAY)
        return "text follows the end of the array; in JSON lines, each record is an object";
    return scanner->state == AFTER_RECORD ? take_after_record(scanner, byte)
                                          : take_before_record(scanner, byte);
}

/* How many of the next bytes cannot change the state. */
static size_t plain_bytes(const vl_json_scanner *scanner, const char *bytes, size_t size)
{
    if (scanner->state == IN_LINE) {
        const char *newline = memchr(bytes, '\n', size);
        return newline ? (size_t)(newline - bytes) : size;
    }
    size_t count = 0;
    if (scanner->state == IN_STRING)
        while (count < size && bytes[count] != '"' && bytes[count] != '\\' && bytes[count] != '\n')
            count++;
    return count;
}

vl_status vl_json_scanner_feed(vl_json_scanner *scanner, const char *bytes, size_t size, vl_error *err)
{
    for (size_t at = 0; at < size; at++, scanner->offset++) {
        size_t plain = plain_bytes(scanner, bytes + at, size - at - 1);
        at += plain;
        scanner->offset += (int64_t)plain;
        const char *fault = take(scanner, bytes[at]);
        if (fault)
            return vl_fail(err, VL_BAD_DATA, "malformed JSON at byte %" PRId64 ": %s", scanner->offset,
                           fault);
        scanner->newlines += bytes[at] == '\n';
    }
    return VL_OK;
}

vl_status vl_json_scanner_finish(vl_json_scanner *scanner, vl_error *err)
{
    if (scanner->state == IN_LINE)
        end_record(scanner, scanner->offset, AT_START);
    if (scanner->state == AT_START || scanner->state == AFTER_ARRAY)
        return VL_OK;
    if (scanner->depth > 0)
        return vl_fail(err, VL_BAD_DATA,
                       "malformed JSON: the file is cut off, or the record from line %" PRId64
                       " is not closed",
                       scanner->record_line);
    return vl_fail(err, VL_BAD_DATA, "malformed JSON: the file is cut off before the array's ']'");
}

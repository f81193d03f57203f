#include "prep/image/source.h"

#include "shared/files/files.h"
#include "shared/net/http.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

/* What follows `prefix`, whatever its case; or NULL. */
static const char *after(const char *text, const char *prefix)
{
    return strncasecmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

void vl_sources_free(vl_sources *sources)
{
    for (size_t i = 0; i < sources->count; i++)
        free((void *)sources->items[i].location);
    free(sources->items);
    *sources = (vl_sources){0};
}

vl_source_kind vl_source_kind_of(vl_source source)
{
    const char *location = source.location;
    if (source.bytes)
        return VL_SOURCE_BLOB;
    if (after(location, "data:"))
        return VL_SOURCE_DATA;
    return after(location, "http://") || after(location, "https://") ? VL_SOURCE_HTTP : VL_SOURCE_FILE;
}

static void append_unescaped(vl_buffer *out, const char *text)
{
    vl_buffer_extend(out, 0);
    for (; *text; text++) {
        char byte = *text;
        if (byte == '%' && isxdigit((unsigned char)text[1]) && isxdigit((unsigned char)text[2])) {
            byte = (char)strtol((char[]){text[1], text[2], 0}, NULL, 16);
            text += 2;
        }
        vl_buffer_append(out, &byte, 1);
    }
}

/* Many data sets write "file://" before a path without escaping it, so a name that exists as written stands.
 */
static char *locate_file_uri(const char *folder, const char *rest)
{
    if (after(rest, "//localhost/"))
        rest += strlen("//localhost");
    else if (after(rest, "//"))
        rest += strlen("//");
    char *path = vl_path_join(folder, rest);
    if (!strchr(rest, '%') || strstr(rest, "%00") || vl_is_file(path))
        return path;
    free(path);
    vl_buffer plain = {0};
    append_unescaped(&plain, rest);
    path = vl_path_join(folder, plain.data);
    vl_buffer_free(&plain);
    return path;
}

static char *resolve(const char *folder, const char *reference)
{
    if (vl_source_kind_of((vl_source){reference}) != VL_SOURCE_FILE)
        return vl_copy_text(reference);
    const char *rest = after(reference, "file:");
    return rest ? locate_file_uri(folder, rest) : vl_path_join(folder, reference);
}

vl_source vl_source_locate(const char *folder, const char *reference)
{
    char *location = resolve(folder, reference), *fragment = strrchr(location, '#'), *end = NULL;
    const char *number = fragment ? after(fragment, "#page=") : NULL;
    long page = number ? strtol(number, &end, 10) : 0;
    if (page < 1 || page > INT32_MAX || *end || vl_is_file(location))
        return (vl_source){location};
    *fragment = '\0';
    return (vl_source){location, .page = (int32_t)page};
}

static void name_address(const char *address, vl_source_label *label)
{
    const char *host = strstr(address, "//") + 2;
    int scheme_size = (int)(host - address);
    const char *password_end = memrchr(host, '@', strcspn(host, "/?#"));
    if (password_end)
        host = password_end + 1;
    size_t size = strcspn(host, "?#");
    snprintf(label->text, sizeof label->text, "%.*s%.*s%s", scheme_size, address, (int)VL_MIN(size, 1000),
             host, host[size] ? "?..." : "");
}

vl_source_label vl_source_name(const char *location)
{
    vl_source_label label;
    vl_source_kind kind = vl_source_kind_of((vl_source){location});
    if (kind == VL_SOURCE_HTTP)
        name_address(location, &label);
    else if (kind == VL_SOURCE_DATA)
        snprintf(label.text, sizeof label.text, "%.*s,...", (int)VL_MIN(strcspn(location, ","), 40),
                 location);
    else
        snprintf(label.text, sizeof label.text, "%s", location);
    return label;
}

/* Takes the standard and the URL-safe alphabet, with or without padding and line breaks. */
static vl_status decode_base64(const char *text, vl_buffer *out, vl_error *err)
{
    enum { INVALID = -1, IGNORED = -2 };
    static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    int8_t values[256];
    memset(values, INVALID, sizeof values);
    for (int value = 0; value < 64; value++)
        values[(uint8_t)alphabet[value]] = (int8_t)value;
    values['-'] = values['+'];
    values['_'] = values['/'];
    values['='] = values[' '] = values['\t'] = values['\r'] = values['\n'] = IGNORED;

    char *bytes = vl_buffer_extend(out, strlen(text) / 4 * 3 + 3);
    size_t size = 0;
    uint32_t bits = 0, bit_count = 0;
    for (const uint8_t *at = (const uint8_t *)text; *at; at++) {
        if (values[*at] == INVALID)
            return vl_fail(err, VL_BAD_DATA, "character %td of the content is not base64",
                           (const char *)at - text + 1);
        if (values[*at] == IGNORED)
            continue;
        bits = bits << 6 | (uint32_t)values[*at];
        bit_count += 6;
        if (bit_count >= 8) {
            bit_count -= 8;
            bytes[size++] = (char)(bits >> bit_count);
        }
    }
    vl_buffer_truncate(out, size);
    return VL_OK;
}

static vl_status read_data_uri(const char *uri, vl_buffer *out, vl_error *err)
{
    const char *comma = strchr(uri, ',');
    if (!comma)
        return vl_fail(err, VL_BAD_DATA, "a data: URI needs a comma before its content");
    if (strlen(comma) / 4 * 3 > VL_SOURCE_MAX_BYTES)
        return vl_fail(err, VL_BAD_DATA, "the content is over the limit of %d bytes", VL_SOURCE_MAX_BYTES);
    vl_buffer_truncate(out, 0);
    ptrdiff_t mark_size = (ptrdiff_t)strlen(";base64");
    if (comma - uri > mark_size && after(comma - mark_size, ";base64"))
        return decode_base64(comma + 1, out, err);
    append_unescaped(out, comma + 1);
    return VL_OK;
}

vl_status vl_source_read(vl_source source, bool allow_http, vl_buffer *out, vl_error *err)
{
    const char *location = source.location;
    vl_source_kind kind = vl_source_kind_of(source);
    if (kind == VL_SOURCE_BLOB) {
        vl_buffer_truncate(out, 0);
        vl_buffer_append(out, source.bytes, source.size);
        return VL_OK;
    }
    if (kind == VL_SOURCE_FILE)
        return vl_file_read(location, VL_SOURCE_MAX_BYTES, out, err);
    vl_status status;
    if (kind == VL_SOURCE_DATA)
        status = read_data_uri(location, out, err);
    else if (allow_http)
        status = vl_http_get(location, VL_SOURCE_MAX_BYTES, out, err);
    else
        status = vl_fail(err, VL_BAD_DATA, "downloading is off; pass --allow_http to turn it on");
    if (status != VL_OK)
        vl_error_locate(err, "%s", vl_source_name(location).text);
    return status;
}

vl_status vl_source_open(const char *path, int *fd, int64_t *size, vl_error *err)
{
    *fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not block the open */
    if (*fd < 0)
        return vl_fail_errno(err, "open", path);
    struct stat facts;
    vl_status status = VL_OK;
    if (fstat(*fd, &facts) != 0)
        status = vl_fail_errno(err, "read", path);
    else if (!S_ISREG(facts.st_mode))
        status = vl_fail(err, VL_BAD_DATA, "%s: not a regular file", path);
    else
        *size = facts.st_size;
    if (status != VL_OK) {
        close(*fd);
        *fd = -1;
    }
    return status;
}

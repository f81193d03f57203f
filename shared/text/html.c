#include "shared/text/html.h"

#include "shared/base/log.h"

#include <openssl/evp.h>
#include <string.h>

void vl_html_append_text(vl_buffer *page, const char *text, size_t size)
{
    vl_buffer printable = {0};
    vl_append_printable(&printable, text, size);
    for (size_t i = 0; i < printable.size; i++) {
        if (strchr("&<>\"'", printable.data[i]))
            vl_buffer_printf(page, "&#%d;", printable.data[i]);
        else
            vl_buffer_append(page, &printable.data[i], 1);
    }
    vl_buffer_free(&printable);
}

void vl_append_data_uri(vl_buffer *out, const char *type, const void *bytes, size_t size)
{
    VL_ASSERT(size <= VL_GIB);
    vl_buffer_printf(out, "data:%s;base64,", type);
    EVP_EncodeBlock((unsigned char *)vl_buffer_extend(out, 4 * ((size + 2) / 3)), bytes, (int)size);
}

void vl_html_append_element(vl_buffer *page, const char *tag, const char *text)
{
    vl_buffer_printf(page, "<%s>", tag);
    vl_html_append_text(page, text, strlen(text));
    vl_buffer_printf(page, "</%s>\n", tag);
}

void vl_html_begin(vl_buffer *page, const char *title, const char *style)
{
    vl_buffer_append_text(page,
                          "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
                          "<meta name=\"viewport\" content=\"width=device-width\">\n"
                          "<meta http-equiv=\"Content-Security-Policy\" "
                          "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n");
    vl_html_append_element(page, "title", title);
    vl_buffer_printf(page,
                     "<style>\nbody { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;"
                     " max-width: 72rem; margin: 2rem auto; padding: 0 1rem }\n%s</style>\n<body>\n",
                     style);
    vl_html_append_element(page, "h1", title);
}

void vl_html_end(vl_buffer *page)
{
    vl_buffer_append_text(page, "</body>\n</html>\n");
}

/* Pages that stand alone: they run no script and load nothing. */
#pragma once

#include "shared/base/memory.h"

/* Everything up to the body's content. `style` is added to the rules that all pages share. */
void vl_html_begin(vl_buffer *page, const char *title, const char *style);
void vl_html_end(vl_buffer *page);

/* Appends `text` so that it shows as it is, in an element or a quoted attribute. */
void vl_html_append_text(vl_buffer *page, const char *text, size_t size);
/* Appends the bytes as a data: URI of that media type. */
void vl_append_data_uri(vl_buffer *out, const char *type, const void *bytes, size_t size);
/* Appends <tag>text</tag>. */
void vl_html_append_element(vl_buffer *page, const char *tag, const char *text);

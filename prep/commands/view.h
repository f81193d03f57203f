/* One sample for a person to read: as text, or as a page with its pictures. */
#pragma once

#include "prep/samples/draft.h"

typedef struct {
    const vl_processor *processor;
    const vl_summary *summary;
    const vl_draft *draft;
    const vl_sample *sample;
} vl_view;

/* Trained tokens stand between ⟦ and ⟧, and with `colour` are green too. */
void vl_view_text(const vl_view *view, bool colour, vl_buffer *out);
vl_status vl_view_page(const vl_view *view, vl_buffer *page, vl_error *err);

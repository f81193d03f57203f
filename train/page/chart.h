/* A line chart, as SVG inside a page. */
#pragma once

#include "shared/base/memory.h"

typedef struct {
    double step, value;
} vl_point;

typedef VL_LIST(vl_point) vl_series;

extern const char VL_CHART_STYLE[];

/* The series must have a point, and be in the order of its steps. */
void vl_chart_append(vl_buffer *page, const char *title, const vl_series *series, double last_step);

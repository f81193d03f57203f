/* TensorBoard's event files: scalars, as protobuf messages in TFRecord frames. */
#pragma once

#include "shared/base/memory.h"

/* The first events of a file. They make TensorBoard drop what earlier files say from `first_step` on. */
void vl_events_append_start(vl_buffer *out, int64_t first_step);
void vl_events_append_scalar(vl_buffer *out, const char *tag, int64_t step, double value);

char *vl_events_file_name(void); /* one that sorts after those of earlier runs */

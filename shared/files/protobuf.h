/* Writes fields of other projects' protobuf messages, whose schemas are not built here. */
#pragma once

#include "shared/base/memory.h"

typedef enum {
    VL_FIELD_VARINT = 0,
    VL_FIELD_FIXED_64 = 1,
    VL_FIELD_SIZED = 2,
    VL_FIELD_FIXED_32 = 5
} vl_field_type;

void vl_protobuf_append_whole(vl_buffer *out, int field, uint64_t value);
void vl_protobuf_append(vl_buffer *out, int field, vl_field_type type, const void *bytes, size_t size);

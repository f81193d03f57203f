#include "shared/files/protobuf.h"

static void append_varint(vl_buffer *out, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        *vl_buffer_extend(out, 1) = (char)(value | 0x80);
    *vl_buffer_extend(out, 1) = (char)value;
}

void vl_protobuf_append_whole(vl_buffer *out, int field, uint64_t value)
{
    append_varint(out, (uint64_t)field << 3 | VL_FIELD_VARINT);
    append_varint(out, value);
}

void vl_protobuf_append(vl_buffer *out, int field, vl_field_type type, const void *bytes, size_t size)
{
    append_varint(out, (uint64_t)field << 3 | type);
    if (type == VL_FIELD_SIZED)
        append_varint(out, size);
    vl_buffer_append(out, bytes, size);
}

/* Samples to and from their protobuf form, which holds all but the pixels. */
#pragma once

#include "proto/sample.pb-c.h"
#include "shared/data/sample.h"

enum { VL_MAX_SAMPLE_TOKENS = 1 << 22, VL_MAX_MEDIUM_SIDE = 1 << 20, VL_MAX_MEDIUM_BYTES = INT32_MAX };

/* The result points into `sample`, and is one block to release with free(). */
Vl__Sample *vl_sample_to_proto(const vl_sample *sample);

/* Checks all that needs no model: lengths that agree, known roles, finite positions, media within the limits.
 * The media's `pixels` are left NULL. After a failure there is nothing to free. */
vl_status vl_sample_from_proto(const Vl__Sample *proto, vl_sample *sample, vl_error *err);

void vl_proto_append(const ProtobufCMessage *message, vl_buffer *out);

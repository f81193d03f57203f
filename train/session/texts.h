/* Tokens as JSON strings, for a session that has its tokenizer. The caller releases them. */
#pragma once

#include "train/session/session.h"

json_t *vl_decode_text(const vl_session *session, const int32_t *ids, size_t count);
/* An array of those that the annotation lists, or else of the sample's own answer, if it has one. */
json_t *vl_references_of(const vl_session *session, const vl_sample *sample, const json_t *annotation);

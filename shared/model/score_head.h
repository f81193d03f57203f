/* How config.json describes a score head, in the keys that transformers reads. */
#pragma once

#include "shared/base/memory.h"
#include "shared/model/fields.h"

void vl_score_head_read(vl_fields root, vl_score_head_config *head);
/* `labels` names its outputs, and may be NULL. */
void vl_score_head_write(const vl_score_head_config *head, const vl_strings *labels, json_t *file);
/* Those names, if a model's files have them. `adapter` may be NULL. */
vl_status vl_score_head_labels(const char *folder, const char *adapter, vl_strings *labels, vl_error *err);

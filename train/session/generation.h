/* What a session needs to generate text, for `predict` or for --metrics. */
#pragma once

#include "shared/data/fingerprint.h"
#include "shared/text/tokenizer.h"
#include "train/generate/generate.h"

/* Refuses unknown --metrics, and flags for sampling without --do_sample. Drops a metric that is named twice.
 */
vl_status vl_generation_settle(vl_settings *settings, vl_error *err);
/* Adds the options that decide which answers are generated. */
void vl_describe_generation(const vl_settings *settings, vl_fingerprint *out);

/* Reads the tokenizer, with the data's `added_tokens`, and the default penalty from a model's text files. */
vl_status vl_generation_read(const vl_settings *settings, const char *folder, const vl_strings *added_tokens,
                             vl_tokenizer **tokenizer, vl_sampling *sampling, vl_error *err);

/* The fields of a fingerprint that come from the model's files. */
#pragma once

#include "shared/data/summary.h"
#include "shared/model/config.h"
#include "shared/text/tokenizer.h"

/* What decides what a sample is. */
void vl_model_describe(const vl_model_config *config, const vl_tokenizer *tokenizer,
                       vl_fingerprint *fingerprint);

/* The rest that changes a run's results, under the names that the files have for it. A field that is added to
 * the configuration is added here. */
void vl_model_describe_computation(const vl_model_config *config, vl_fingerprint *fingerprint);

/* Fails, with both values, if a host's or a cache's data was prepared for another model than the options
 * name. Sizes of one family pass, since they take the same samples. So do options that name no model. */
vl_status vl_model_check_summary(const vl_model_options *options, const vl_summary *summary, vl_error *err);

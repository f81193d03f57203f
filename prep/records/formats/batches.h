/* OpenAI batches: files of requests, joined to files of results by their "custom_id". A source is one
 * --data_path with its --results_path. These functions serve as a reader's hooks. */
#pragma once

#include "prep/records/reader.h"

vl_status vl_batches_list_files(const vl_data_options *options, vl_data_files *files, vl_error *err);
/* Warns of results that have no request, and fails if a source's two sides share no id. */
vl_status vl_batches_open(const vl_data_options *options, vl_data_files *files, void **state, vl_error *err);
void vl_batches_close(void *state);
/* False for a request past its source's size. */
bool vl_batches_is_record(const vl_reading *reading, vl_record_span span);

/* Gives the answer to the request with this id, as a JSON string that the caller releases; or else NULL,
 * and a constant that says why there is none. Among results with one id, the last counts. */
vl_status vl_batches_answer(const vl_reading *reading, const char *id, json_t **answer, const char **lack,
                            vl_error *err);

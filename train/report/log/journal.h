/* The files that follow a run as it goes: metrics.jsonl, TensorBoard's events, skipped.jsonl and
 * the answers for the report. Failing to add to them gets one warning and does not end the run, since
 * checkpoints hold the same entries. Only rank 0 has a journal; with NULL, nothing is done. */
#pragma once

#include "shared/data/summary.h"
#include "train/checkpoint/record.h"

typedef struct vl_journal vl_journal;

/* metrics.jsonl starts again from the record's history, so it loses what a killed run logged after that. */
vl_status vl_journal_open(const vl_training_options *options, const vl_run_record *record, vl_journal **out,
                          vl_error *err);
void vl_journal_close(vl_journal *journal);

void vl_journal_add(vl_journal *journal, json_t *entry);
/* Replaces the file of the last evaluation's worst answers, unless `review` is NULL. */
void vl_journal_keep_review(vl_journal *journal, int64_t step, json_t *review);
/* Likewise that of some answers of a training step. */
void vl_journal_keep_examples(vl_journal *journal, int64_t step, json_t *examples);
/* Writes those that the index left out and those that failed later, or removes the file if there are none. */
void vl_journal_list_skipped(vl_journal *journal, const vl_summary *summary, const vl_run_record *record);

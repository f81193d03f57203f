/* `report DIR`: one page about a run, finished or under way, from its metrics.jsonl, eval_answers.json,
 * train_answers.json and skipped.jsonl. */
#pragma once

#include "shared/options/settings.h"

vl_status vl_report_command(vl_settings *settings, vl_error *err);

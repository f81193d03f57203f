/* Numbers the classes of a task with targets as the records' labels come by. */
#pragma once

#include "prep/index/index.h"
#include "prep/samples/map.h"

/* Start from {0}. */
typedef struct {
    vl_strings names;
    vl_map numbers;
    int64_t wanted;   /* --num_labels, or 0 */
    int64_t numbered; /* the largest label that was a number, plus one */
    bool is_regression;
    bool is_closed; /* no class may be added */
} vl_classes;

/* `inherited` are the checkpoint's names, which hold unless the options say otherwise. */
vl_status vl_classes_start(vl_classes *classes, const vl_data_options *options, const vl_strings *inherited,
                           vl_error *err);
/* A label that names no class is VL_BAD_DATA. A new name's number lasts only until the close. */
vl_status vl_classes_number(vl_classes *classes, const json_t *label, int32_t *number, vl_error *err);
/* Ends the adding of classes, sorts their names, and renumbers the `count` records so far. */
vl_status vl_classes_close(vl_classes *classes, vl_record_size *sizes, int64_t count, vl_error *err);
/* Puts the names into the summary and its fingerprint. */
void vl_classes_describe(const vl_classes *classes, vl_summary *summary);
void vl_classes_free(vl_classes *classes);

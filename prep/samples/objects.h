/* ms-swift's "objects": the names and the places that a record's <ref-object> and <bbox> marks stand for. */
#pragma once

#include "prep/records/conversation.h"

/* A point, or a box by its top left and bottom right corners. */
typedef struct {
    int32_t medium;    /* its place in the conversation's media */
    int32_t count;     /* of its numbers: 2 or 4 */
    double numbers[4]; /* x and y by turns */
} vl_marked_region;

typedef VL_LIST(vl_marked_region) vl_marked_regions;

typedef enum { VL_IN_STORED_PIXELS, VL_IN_UPRIGHT_PIXELS, VL_IN_SHARES } vl_region_units;

/* Free the regions' items. */
typedef struct {
    json_t *names; /* an array of strings within the record, or NULL */
    vl_marked_regions regions;
    vl_region_units units;
} vl_objects;

vl_status vl_objects_read(const vl_conversation *conversation, vl_objects *objects, vl_error *err);

/* Puts the n-th of `names` for the n-th <ref-object>, and likewise `places` for <bbox>. Fails, with both
 * counts, unless each mark gets a text, and each place a mark. */
vl_status vl_objects_fill(const vl_strings *names, const vl_strings *places, vl_conversation *conversation,
                          vl_error *err);

/* Whether any text has such a mark. A <bbox> that is closed like an element is none. */
bool vl_has_object_marks(const vl_conversation *conversation);

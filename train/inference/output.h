/* Where `predict` writes: JSON lines in the data's order, to standard output or to --output_file.
 *
 * A file that already has lines is continued. A hidden file beside it holds the settings that they were
 * written with. The last record in it is read again, to see that the file belongs to this data. */
#pragma once

#include "train/session/session.h"

typedef struct vl_output vl_output;

/* Locks the file, and changes nothing in it yet. `copies` is the number of lines for each record. */
vl_status vl_output_open(const vl_session *session, int32_t copies, vl_output **out, vl_error *err);
void vl_output_close(vl_output *output); /* NULL is fine */

int64_t vl_output_done(const vl_output *output); /* how many of the split's samples the file had */

/* Takes over the array of a sample's lines, which may be empty. Call it for each sample, in any order, from
 * the last one that is done on. */
vl_status vl_output_add(vl_output *output, const vl_pack_entry *entry, json_t *lines, vl_error *err);

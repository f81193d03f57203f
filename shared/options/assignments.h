/* What the user wrote, as flags or in a file, before any name is looked up. */
#pragma once

#include "shared/base/memory.h"

typedef struct {
    char *name;       /* with '_' for '-'; nested keys of a file are joined by '.' */
    vl_strings words; /* none for a bare flag */
    char *place;      /* for messages: "--max-steps" or "run.yaml: max_steps" */
} vl_assignment;

typedef VL_LIST(vl_assignment) vl_assignments;

vl_assignment *vl_assignments_add(vl_assignments *list, char *name, char *place); /* takes over both */
vl_status vl_assignments_from_flags(vl_assignments *list, int count, char *const *arguments, vl_error *err);
vl_status vl_assignments_from_file(vl_assignments *list, const char *path, vl_error *err);
const vl_assignment *vl_assignments_last(const vl_assignments *list, const char *name); /* or NULL */
void vl_assignments_free(vl_assignments *list);

/* One word that a list option reads back as exactly these items. The caller owns it. */
char *vl_list_literal(const vl_strings *items);

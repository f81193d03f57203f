/* A model or a data set on the Hugging Face hub, kept in the cache that huggingface_hub keeps. A revision
 * that the cache knows stays at its commit, and is completed from there; what is complete needs no network.
 * The errors leave it to the caller to name the repository. */
#pragma once

#include "shared/base/memory.h"

typedef struct vl_repository vl_repository;

typedef struct {
    enum { VL_HUB_MODEL, VL_HUB_DATASET } type;
    const char *name;                 /* that vl_is_hub_name takes */
    const char *revision, *cache_dir; /* NULL for "main" and for the usual cache */
} vl_repository_name;

bool vl_is_hub_name(const char *name); /* "owner/name" */

/* Settles the commit. */
vl_status vl_repository_open(const vl_repository_name *name, vl_repository **out, vl_error *err);
void vl_repository_close(vl_repository *self); /* NULL is fine */

const char *vl_repository_folder(const vl_repository *self); /* where the commit's files come to lie */
bool vl_repository_has(const vl_repository *self, const char *file); /* in that folder, now */

/* Adds the paths of all the commit's files, sorted. */
vl_status vl_repository_list(vl_repository *self, vl_strings *files, vl_error *err);

typedef enum {
    VL_FETCH_ALL,      /* fails if the commit lacks one */
    VL_FETCH_EXISTING, /* those that the commit has; the first comes last, so it vouches for the others */
    VL_FETCH_POSSIBLE, /* likewise, but only warns if the hub does not say which it has */
} vl_fetching;

/* Downloads those of the files that the cache lacks. */
vl_status vl_repository_fetch(const vl_repository *self, const vl_strings *files, vl_fetching which,
                              vl_error *err);

/* Fails with the reason why `what` is not in the folder after a fetch. */
vl_status vl_repository_fail_without(const vl_repository *self, const char *what, vl_error *err);

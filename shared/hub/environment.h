/* What huggingface_hub's environment variables say, read as it reads them. */
#pragma once

#include <stdbool.h>

typedef struct {
    char *endpoint, *cache;
    char *token;         /* NULL if there is none */
    const char *offline; /* the variable that forbids requests, or NULL */
    bool without_links;
    long answer_seconds, stall_seconds; /* for a description, and for a download */
} vl_hub_environment;

/* `cache_dir`, which may be NULL, goes before the variables. */
vl_hub_environment vl_hub_environment_read(const char *cache_dir, bool for_dataset);
void vl_hub_environment_free(vl_hub_environment *hub);

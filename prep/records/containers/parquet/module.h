/* The border to libvltune-parquet.so, which holds all code that calls Arrow. It is loaded on first use, so a
 * run without Parquet neither needs Arrow nor pays for loading it. Its messages do not name the file. */
#pragma once

#include "shared/base/error.h"

#include <jansson.h>
#include <stdint.h>

enum { VL_PARQUET_MODULE_VERSION = 1 }; /* raise it with any change to the types below */

/* What a footer says of a row group. A damaged one may say anything. */
typedef struct {
    int64_t first_row, rows, values;
    int64_t stored_bytes, unpacked_bytes;
} vl_row_group_facts;

typedef struct {
    int32_t group_count;
    const vl_row_group_facts *groups;
    int64_t bytes; /* that it takes in memory, roughly */
} vl_parquet_footer;

typedef struct vl_row_group vl_row_group;

/* All are safe from any thread. Those that take a file descriptor close it. */
typedef struct {
    int version;
    vl_status (*read_footer)(int fd, vl_parquet_footer **footer, vl_error *err);
    void (*free_footer)(void *footer);
    /* Fails before it has taken more than `max_bytes`. */
    vl_status (*read_group)(int fd, const vl_parquet_footer *footer, int32_t number, int64_t max_bytes,
                            vl_row_group **group, vl_error *err);
    void (*free_group)(void *group);
    /* About its size in memory. It depends on the content alone, so all hosts get the same. */
    int64_t (*group_bytes)(const vl_row_group *group);
    /* Binary values become blobs, and the null members of a struct are left out. */
    vl_status (*read_row)(const vl_row_group *group, int64_t row, json_t **fields, vl_error *err);
} vl_parquet_module;

/* The module's only symbol. */
const vl_parquet_module *vl_parquet_module_start(void);

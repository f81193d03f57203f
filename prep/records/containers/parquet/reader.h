/* The part of the module that is C++: it has Arrow decode a row group, and hands that over through Arrow's C
 * data interface. The functions are those of module.h. */
#pragma once

#include "prep/records/containers/parquet/module.h"

#include <arrow/c/abi.h>

struct vl_row_group {
    struct ArrowSchema schema;
    const struct ArrowArray *batches; /* of its rows */
    size_t batch_count;
};

vl_status vl_arrow_read_footer(int fd, vl_parquet_footer **footer, vl_error *err);
void vl_arrow_free_footer(void *footer);
vl_status vl_arrow_read_group(int fd, const vl_parquet_footer *footer, int32_t number, int64_t max_bytes,
                              vl_row_group **group, vl_error *err);
void vl_arrow_free_group(void *group);

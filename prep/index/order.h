/* The order of an epoch's samples. Any stretch of it is worked out without the rest. Resumed runs rely on
 * these exact orders. */
#pragma once

#include "prep/index/index.h"

/* The `count` records from the address's first sample on, which the epoch must have. */
void vl_order_records(const vl_index *index, const vl_address *address, int64_t count, uint32_t *records);

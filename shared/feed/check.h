/* What a pack must satisfy before the trainer indexes anything with it, beyond what the wire's reader checks.
 */
#pragma once

#include "shared/data/summary.h"
#include "shared/model/config.h"

/* Without a `config`, media are not checked. */
vl_status vl_pack_check(const vl_pack *pack, const vl_address *address, const vl_summary *summary,
                        const vl_model_config *config, vl_error *err);

#include "shared/base/version.h"

#ifndef VL_VERSION
#define VL_VERSION "unknown"
#define VL_COMMIT "unknown"
#endif

const char *vl_version(void)
{
    return VL_VERSION " (commit " VL_COMMIT ")";
}

/* A small copy of a picture, for a page. */
#pragma once

#include "shared/data/sample.h"

/* One of the medium's frames as a data: URI of a JPEG, which the caller frees. */
char *vl_thumbnail(const vl_medium *medium, int32_t frame);

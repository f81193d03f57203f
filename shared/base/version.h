/* Which release this is. */
#pragma once

const char *vl_version(void); /* "0.1.0 (commit 1a2b3c4)" */

/* Unicode's normalisation form C. */
#pragma once

#include <stddef.h>

/* Takes valid UTF-8, and returns a copy to free, whose size it stores. */
char *vl_nfc(const char *text, size_t *size);

/* What a file's name says of its content, where nothing else tells a picture from a clip or from data. */
#pragma once

#include <stdbool.h>

/* By the extension, in any case. A bare extension such as "jpg" counts. */
bool vl_names_a_picture(const char *name);
bool vl_names_a_clip(const char *name);

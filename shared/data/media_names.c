#include "shared/data/media_names.h"

#include <string.h>
#include <strings.h>

static bool has_extension(const char *name, const char *const *extensions)
{
    const char *dot = strrchr(name, '.'), *own = dot ? dot + 1 : name, *page = strstr(own, "#page=");
    size_t size = page ? (size_t)(page - own) : strlen(own);
    while (*extensions && (strlen(*extensions) != size || strncasecmp(own, *extensions, size) != 0))
        extensions++;
    return *extensions;
}

bool vl_names_a_picture(const char *name)
{
    return has_extension(name, (const char *const[]){"jpg", "jpeg", "jfif", "png", "webp", "bmp", "tif",
                                                     "tiff", "gif", "avif", "heic", "heif", "pdf", NULL});
}

bool vl_names_a_clip(const char *name)
{
    return has_extension(name, (const char *const[]){"mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg",
                                                     "flv", "ogv", NULL});
}

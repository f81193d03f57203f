#include "shared/data/patterns.h"

#include "shared/files/files.h"

#include <glob.h>
#include <string.h>
#include <sys/stat.h>

static vl_status add_file(const char *path, vl_strings *paths, vl_error *err)
{
    struct stat facts;
    if (stat(path, &facts) != 0)
        return vl_fail_errno(err, "open", path);
    if (S_ISDIR(facts.st_mode))
        return vl_fail(err, VL_BAD_DATA, "%s is a folder; name its files, as in '%s/*.jsonl'", path, path);
    if (!S_ISREG(facts.st_mode))
        return vl_fail(err, VL_BAD_DATA, "%s: not a regular file; data is read more than once", path);
    vl_strings_add(paths, path);
    return VL_OK;
}

vl_status vl_pattern_expand(const char *pattern, vl_strings *paths, vl_error *err)
{
    if (!strpbrk(pattern, "*?[{") || vl_is_file(pattern))
        return add_file(pattern, paths, err);

    /* Sorted here and not by glob(), whose order depends on the locale. */
    glob_t found = {0};
    vl_strings matches = {0};
    if (glob(pattern, GLOB_BRACE | GLOB_TILDE | GLOB_NOSORT, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++)
            if (!vl_is_folder(found.gl_pathv[i]))
                vl_strings_add(&matches, found.gl_pathv[i]);
    globfree(&found);
    vl_strings_sort(&matches);

    vl_status status = matches.count ? VL_OK : vl_fail(err, VL_BAD_DATA, "%s: no file matches", pattern);
    for (size_t i = 0; i < matches.count && status == VL_OK; i++)
        status = add_file(matches.items[i], paths, err);
    vl_strings_free(&matches);
    return status;
}

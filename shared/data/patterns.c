#include "shared/data/patterns.h"

#include "shared/files/files.h"
#include "shared/hub/repository.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static vl_status add_file(const char *path, vl_strings *paths, vl_error *err)
{
    struct stat facts;
    if (stat(path, &facts) != 0) {
        vl_status status = vl_fail_errno(err, "open", path);
        bool may_be_on_hub = vl_is_hub_name(path) && !vl_names_data(path);
        return may_be_on_hub ? vl_error_advise(err, "a data set on the hub is hf://datasets/%s", path)
                             : status;
    }
    if (!S_ISREG(facts.st_mode))
        return vl_fail(err, VL_BAD_DATA, "%s: not a regular file; data is read more than once", path);
    vl_strings_add(paths, path);
    return VL_OK;
}

vl_status vl_listing_add_paths(const vl_listing *listing, const char *folder, const char *place,
                               vl_strings *paths, vl_error *err)
{
    if (!listing->names.count)
        return vl_fail(err, VL_BAD_DATA, "%s is a folder without Parquet, tar, JSON, CSV or media files",
                       place);
    if (listing->are_media)
        vl_strings_add(paths, folder);
    for (size_t i = 0; !listing->are_media && i < listing->names.count; i++)
        vl_strings_take(paths, vl_path_join(folder, listing->names.items[i]));
    return VL_OK;
}

static vl_status add_folder(const char *folder, vl_split split, vl_strings *paths, size_t *left_out,
                            vl_error *err)
{
    vl_listing listing = {0};
    vl_status status = vl_listing_in_folder(folder, split, &listing, err);
    if (status == VL_OK)
        status = vl_listing_add_paths(&listing, folder, folder, paths, err);
    *left_out = listing.left_out;
    vl_strings_free(&listing.names);
    return status;
}

void vl_pattern_unroll(const char *pattern, vl_strings *patterns)
{
    for (const char *brace = pattern; (brace = strchr(brace, '{')); brace++) {
        char first[8], last[8];
        int size = 0;
        if (sscanf(brace, "{%7[0-9]..%7[0-9]}%n", first, last, &size) != 2 || !size)
            continue;
        long from = strtol(first, NULL, 10), to = strtol(last, NULL, 10);
        for (long number = from; number <= to; number++)
            vl_strings_take(patterns,
                            vl_format("%.*s%0*ld%s", (int)(brace - pattern), pattern,
                                      *first == '0' ? (int)strlen(first) : 0, number, brace + size));
        if (from <= to)
            return;
    }
    vl_strings_add(patterns, pattern);
}

static vl_status add_matches(const char *pattern, vl_strings *paths, vl_error *err)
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

vl_status vl_pattern_expand(const char *pattern, vl_split split, vl_strings *paths, size_t *left_out,
                            vl_error *err)
{
    if (vl_is_folder(pattern))
        return add_folder(pattern, split, paths, left_out, err);
    if (vl_is_file(pattern))
        return add_file(pattern, paths, err);
    vl_strings patterns = {0};
    vl_pattern_unroll(pattern, &patterns);
    vl_status status = VL_OK;
    for (size_t i = 0; i < patterns.count && status == VL_OK; i++)
        status = add_matches(patterns.items[i], paths, err);
    vl_strings_free(&patterns);
    return status;
}

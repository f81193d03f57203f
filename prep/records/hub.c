#include "prep/records/hub.h"

#include "shared/data/patterns.h"
#include "shared/files/files.h"
#include "shared/hub/repository.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define PREFIX VL_HUB_SCHEME "datasets/"

/* As in the shell, but that ** also crosses folders, or stands for none. */
static bool matches(const char *pattern, const char *name)
{
    const char *any = strstr(pattern, "**/");
    if (fnmatch(pattern, name, strstr(pattern, "**") ? 0 : FNM_PATHNAME) == 0 || strcmp(pattern, name) == 0)
        return true;
    if (!any)
        return false;
    char *shorter = vl_format("%.*s%s", (int)(any - pattern), pattern, any + strlen("**/"));
    bool found = matches(shorter, name);
    free(shorter);
    return found;
}

/* A wildcard passes over what is no data, such as the README. */
static void add_matches(const vl_strings *files, const char *pattern, vl_strings *chosen)
{
    vl_strings patterns = {0};
    vl_pattern_unroll(pattern, &patterns);
    for (size_t k = 0; k < patterns.count; k++)
        for (size_t i = 0; i < files->count; i++)
            if (matches(patterns.items[k], files->items[i]) &&
                (!strpbrk(pattern, "*?[") || vl_names_data(files->items[i])))
                vl_strings_add(chosen, files->items[i]);
    vl_strings_free(&patterns);
}

/* Chooses among the files below `folder`, which is empty or ends in a slash. */
static void choose_below(const vl_strings *files, const char *folder, vl_split split, vl_listing *listing)
{
    vl_strings below = {0};
    for (size_t i = 0; i < files->count; i++)
        if (vl_starts_with(files->items[i], folder))
            vl_strings_add(&below, files->items[i] + strlen(folder));
    vl_listing_choose(&below, split, listing);
    vl_strings_free(&below);
}

static bool embeds_media(const char *name)
{
    return !vl_names_metadata(name) && (vl_has_data_extension(name, ".parquet") ||
                                        vl_has_data_extension(name, ".tar") || vl_ends_with(name, ".tgz"));
}

/* The shards, and the media that they may name. */
static void list_needed(const vl_strings *files, const char *folder, const vl_listing *listing,
                        vl_strings *needed)
{
    vl_strings media_folders = {0};
    if (listing->are_media)
        vl_strings_add(&media_folders, folder);
    for (size_t i = 0; !listing->are_media && i < listing->names.count; i++) {
        char *name = vl_format("%s%s", folder, listing->names.items[i]);
        char *own = vl_duplicate(name, (size_t)(vl_path_name(name) - name));
        if (!embeds_media(name) && vl_strings_find(&media_folders, own) < 0)
            vl_strings_add(&media_folders, own);
        vl_strings_take(needed, name);
        free(own);
    }
    for (size_t i = 0; i < files->count; i++)
        for (size_t k = 0; k < media_folders.count; k++)
            if (vl_starts_with(files->items[i], media_folders.items[k]) && vl_names_media(files->items[i])) {
                vl_strings_add(needed, files->items[i]);
                break;
            }
    vl_strings_free(&media_folders);
}

static vl_status fetch(vl_repository *repository, const char *pattern, vl_split split, vl_strings *paths,
                       size_t *left_out, vl_error *err)
{
    vl_strings files = {0}, needed = {0};
    vl_listing listing = {0};
    vl_status status = vl_repository_list(repository, &files, err);
    add_matches(&files, pattern, &listing.names);
    bool is_folder = !listing.names.count && *pattern;
    char *folder =
        vl_format("%s%s", is_folder ? pattern : "", is_folder && !vl_ends_with(pattern, "/") ? "/" : "");
    if (!listing.names.count)
        choose_below(&files, folder, split, &listing);
    list_needed(&files, folder, &listing, &needed);
    *left_out = listing.left_out;

    char *local = vl_path_join(vl_repository_folder(repository), folder);
    if (status == VL_OK && !listing.names.count)
        status = vl_fail(err, VL_BAD_DATA, "no data file matches among the data set's %zu", files.count);
    if (status == VL_OK)
        status = vl_repository_fetch(repository, &needed, VL_FETCH_ALL, err);
    if (status == VL_OK)
        status = vl_listing_add_paths(&listing, local, local, paths, err);
    free(local);
    free(folder);
    vl_strings_free(&listing.names);
    vl_strings_free(&needed);
    vl_strings_free(&files);
    return status;
}

vl_status vl_hub_data_paths(const char *address, vl_split split, vl_strings *paths, size_t *left_out,
                            vl_error *err)
{
    const char *owner = vl_starts_with(address, PREFIX) ? address + strlen(PREFIX) : "";
    const char *slash = strchr(owner, '/'), *end = slash ? strchrnul(slash + 1, '/') : owner;
    char *name = vl_duplicate(owner, (size_t)(end - owner)), *revision = strchr(name, '@');
    if (revision)
        *revision++ = 0;
    /* As in huggingface_hub, a slash within a revision is written %2F. */
    for (char *escape; revision && (escape = strcasestr(revision, "%2F"));) {
        *escape = '/';
        memmove(escape + 1, escape + 3, strlen(escape + 3) + 1);
    }

    vl_repository *repository = NULL;
    vl_status status =
        vl_is_hub_name(name)
            ? vl_repository_open(&(vl_repository_name){VL_HUB_DATASET, name, revision}, &repository, err)
            : vl_fail(err, VL_USAGE, "expected " PREFIX "OWNER/NAME, and perhaps /PATTERN");
    if (status == VL_OK)
        status = fetch(repository, *end ? end + 1 : end, split, paths, left_out, err);
    vl_repository_close(repository);
    free(name);
    return status == VL_OK ? VL_OK : vl_error_locate(err, "%s", address);
}

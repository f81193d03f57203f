#include "prep/records/remote.h"

#include "shared/base/log.h"
#include "shared/data/listing.h"
#include "shared/files/files.h"
#include "shared/hub/repository.h"
#include "shared/net/rclone.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* Data sets on the Hugging Face hub. */

#define HUB_SCHEME "hf://"
#define PREFIX HUB_SCHEME "datasets/"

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

/* As vl_pattern_expand(), for hf://datasets/OWNER/NAME[@REVISION][/PATTERN]. Fetches the files into the hub's
 * cache, and with those that can only name their media, the media below them. */
static vl_status hub_data_paths(const char *address, vl_split split, vl_strings *paths, size_t *left_out,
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

/* Files in S3 */

/* rclone's rule that takes the same names. */
static char *filter_rule(const char *pattern)
{
    vl_buffer rule = {0};
    vl_buffer_append_text(&rule, "+ /");
    for (const char *at = pattern; *at; at++) {
        if (*at != '*')
            vl_buffer_printf(&rule, "%s%c", strchr("?[]{}\\", *at) ? "\\" : "", *at);
        else if (at[1] != '*')
            vl_buffer_append_text(&rule, "**");
    }
    return rule.data;
}

char *vl_data_copies_folder(const vl_data_options *options)
{
    return options->index_dir ? vl_path_join(options->index_dir, "data")
                              : vl_user_cache_folder("vltune/data");
}

static char *local_folder(const vl_data_options *options, const char *remote)
{
    char *root = vl_data_copies_folder(options);
    char *folder = vl_format("%s%s/%016" PRIx64, *root == '/' ? "" : "./", /* to rclone, "a:b" is a remote */
                             root, (uint64_t)XXH3_64bits(remote, strlen(remote)));
    free(root);
    return folder;
}

static vl_status download(const char *remote, const char *rule, const char *folder, vl_strings *names,
                          vl_error *err)
{
    VL_TRY(vl_remote_list(remote, rule + strlen("+ "), names, err));
    if (!names->count)
        return VL_OK;
    vl_log("Copying %zu file%s from %s to %s", names->count, vl_plural(names->count), remote, folder);
    return vl_remote_copy(remote, folder, (const char *[]){rule, "- *", NULL}, err);
}

/* All of a folder is copied, since its records may name any file in it. */
static vl_status copy_folder(const vl_data_options *options, const char *address, vl_split split,
                             vl_strings *paths, size_t *left_out, vl_error *err)
{
    char *remote = vl_duplicate(address, strlen(address) - vl_ends_with(address, "/"));
    char *folder = local_folder(options, remote);
    vl_strings names = {0};
    vl_listing listing = {0};
    vl_status status = download(remote, "+ /**", folder, &names, err);
    if (status == VL_OK && !names.count)
        status = vl_fail(err, VL_BAD_DATA, "%s: no file matches", address);
    vl_listing_choose(&names, split, &listing);
    *left_out = listing.left_out;
    if (status == VL_OK)
        status = vl_listing_add_paths(&listing, folder, address, paths, err);
    vl_strings_free(&listing.names);
    vl_strings_free(&names);
    free(folder);
    free(remote);
    return status;
}

static vl_status s3_paths(const vl_data_options *options, const char *pattern, vl_split split,
                          vl_strings *paths, size_t *left_out, vl_error *err)
{
    const char *bucket = pattern + strlen("s3://"), *slash = memrchr(bucket, '/', strcspn(bucket, "*"));
    if (!slash || slash == bucket)
        return vl_fail(err, VL_USAGE, "%s: expected s3://bucket/pattern", pattern);
    if (!slash[1])
        return copy_folder(options, pattern, split, paths, left_out, err);

    char *remote = vl_duplicate(pattern, (size_t)(slash - pattern)), *rule = filter_rule(slash + 1);
    char *folder = local_folder(options, remote);
    vl_strings names = {0};
    vl_status status = download(remote, rule, folder, &names, err);
    if (status == VL_OK && !names.count)
        status = strchr(pattern, '*') ? vl_fail(err, VL_BAD_DATA, "%s: no file matches", pattern)
                                      : copy_folder(options, pattern, split, paths, left_out, err);
    for (size_t i = 0; i < names.count; i++)
        vl_strings_take(paths, vl_format("%s/%s", folder, names.items[i]));
    vl_strings_free(&names);
    free(folder);
    free(rule);
    free(remote);
    return status;
}

vl_status vl_data_paths(const vl_data_options *options, const char *pattern, vl_split split,
                        vl_strings *paths, vl_error *err)
{
    size_t left_out = 0;
    if (vl_is_s3_address(pattern))
        VL_TRY(s3_paths(options, pattern, split, paths, &left_out, err));
    else if (vl_starts_with(pattern, HUB_SCHEME))
        VL_TRY(hub_data_paths(pattern, split, paths, &left_out, err));
    else
        VL_TRY(vl_pattern_expand(pattern, split, paths, &left_out, err));
    if (left_out)
        vl_log("note: %s: %s leaves out %zu file%s named for another split", pattern,
               split == VL_TRAIN_SPLIT ? "--data_path" : "--eval_path", left_out,
               vl_plural((int64_t)left_out));
    return VL_OK;
}

#include "prep/records/remote.h"

#include "prep/records/hub.h"
#include "shared/base/log.h"
#include "shared/data/patterns.h"
#include "shared/files/files.h"
#include "shared/net/rclone.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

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
    else if (vl_starts_with(pattern, VL_HUB_SCHEME))
        VL_TRY(vl_hub_data_paths(pattern, split, paths, &left_out, err));
    else
        VL_TRY(vl_pattern_expand(pattern, split, paths, &left_out, err));
    if (left_out)
        vl_log("note: %s: %s leaves out %zu file%s named for another split", pattern,
               split == VL_TRAIN_SPLIT ? "--data_path" : "--eval_path", left_out,
               vl_plural((int64_t)left_out));
    return VL_OK;
}

#include "shared/data/listing.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/hub/repository.h"

#include <errno.h>
#include <fnmatch.h>
#include <fts.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

/* Names */

bool vl_has_data_extension(const char *name, const char *extension)
{
    static const char *const compressions[] = {"", ".gz", ".zst", ".zstd", ".bz2", ".xz"};
    size_t size = strlen(name), own = strlen(extension);
    for (size_t i = 0; i < VL_COUNT(compressions); i++) {
        size_t tail = own + strlen(compressions[i]);
        if (size >= tail && strncasecmp(name + size - tail, extension, own) == 0 &&
            strcasecmp(name + size - tail + own, compressions[i]) == 0)
            return true;
    }
    return false;
}

bool vl_names_data(const char *name)
{
    static const char *const extensions[] = {".parquet", ".tar", ".tgz", ".jsonl", ".ndjson",
                                             ".json",    ".csv", ".tsv", ".arrow"};
    /* What `datasets` and `webdataset` write about the data. */
    static const char *const others[] = {
        "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json",
        "config.json",       "sizes.json",         "_info.json",        NULL};
    if (vl_is_one_of(vl_path_name(name), others))
        return false;
    for (size_t i = 0; i < VL_COUNT(extensions); i++)
        if (vl_has_data_extension(name, extensions[i]))
            return true;
    return false;
}

bool vl_names_metadata(const char *name)
{
    return vl_starts_with(vl_path_name(name), "metadata.") && vl_names_data(name);
}

bool vl_names_media(const char *name)
{
    return strchr(vl_path_name(name), '.') && (vl_names_a_picture(name) || vl_names_a_clip(name));
}

static bool is_hidden(const char *name)
{
    return *name == '.' || strstr(name, "/.") || vl_starts_with(name, "__") || strstr(name, "/__");
}

static int by_name(const void *first, const void *second)
{
    return strcmp(*(char *const *)first, *(char *const *)second);
}

/* img2dataset writes 00000.parquet and 00000_stats.json about 00000.tar. */
static bool describes_a_tar(const vl_strings *names, const char *name)
{
    const char *suffix = vl_ends_with(name, ".parquet") ? ".parquet" : "_stats.json";
    if (!vl_ends_with(name, suffix))
        return false;
    char *tar = vl_format("%.*s.tar", (int)(strlen(name) - strlen(suffix)), name);
    bool found = bsearch(&tar, names->items, names->count, sizeof tar, by_name);
    free(tar);
    return found;
}

/* Splits, by the words that `datasets` knows */

typedef enum { TRAINING, VALIDATION, TEST, UNSAID, OTHER, SIDES } side;

static side side_of_word(const char *word, size_t size)
{
    static const char *const words[UNSAID][4] = {{"train", "training"},
                                                 {"validation", "valid", "val", "dev"},
                                                 {"test", "testing", "eval", "evaluation"}};
    for (side named = TRAINING; named < UNSAID; named++)
        for (size_t i = 0; i < VL_COUNT(words[0]) && words[named][i]; i++)
            if (strlen(words[named][i]) == size && strncasecmp(word, words[named][i], size) == 0)
                return named;
    return UNSAID;
}

bool vl_is_split_name(const char *name, size_t size)
{
    return side_of_word(name, size) != UNSAID;
}

static side side_of_part(const char *part, size_t size)
{
    static const char separators[] = "/-._ 0123456789";
    side found = UNSAID;
    for (const char *word = part; (word += strspn(word, separators)) < part + size;
         word += strcspn(word, separators))
        found = VL_MIN(found, side_of_word(word, strcspn(word, separators)));
    return found;
}

/* The first folder that has just a split's name decides, or else the last part of the path with such a word.
 * A medium's own name does not count, nor does its class's folder, unless that is the only one. */
static side side_of(const char *name, bool is_medium)
{
    const char *file = vl_path_name(name);
    side found = UNSAID;
    for (const char *part = name, *end; (end = strchr(part, '/')); part = end + 1) {
        size_t size = (size_t)(end - part);
        if (is_medium && end + 1 == file)
            return part == name ? side_of_word(part, size) : found;
        if (vl_is_split_name(part, size))
            return side_of_word(part, size);
        found = side_of_part(part, size) == UNSAID ? found : side_of_part(part, size);
    }
    side own = is_medium ? UNSAID : side_of_part(file, strlen(file));
    if (own != UNSAID || found != UNSAID || is_medium)
        return own != UNSAID ? own : found;
    /* The hub's shards start with their split's name, which may be any, such as "testdev". */
    return fnmatch("*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9]*", file, 0) == 0 ? OTHER : UNSAID;
}

/* Training takes what no name gives to another split. Evaluation takes the validation files, or else the test
 * files. Either takes all if that leaves none. */
static void keep_split(const vl_strings *names, vl_split split, vl_listing *listing)
{
    size_t counts[SIDES] = {0};
    for (size_t i = 0; i < names->count; i++)
        counts[side_of(names->items[i], listing->are_media)]++;
    bool is_training = split == VL_TRAIN_SPLIT, keeps_all = true;
    bool kept[SIDES] = {[TRAINING] = is_training,
                        [VALIDATION] = !is_training,
                        [TEST] = !is_training && !counts[VALIDATION],
                        [UNSAID] = is_training,
                        [OTHER] = is_training && !counts[TRAINING]};
    for (side each = TRAINING; each < SIDES; each++)
        keeps_all &= !kept[each] || !counts[each];
    for (size_t i = 0; i < names->count; i++)
        if (keeps_all || kept[side_of(names->items[i], listing->are_media)])
            vl_strings_add(&listing->names, names->items[i]);
    listing->left_out = names->count - listing->names.count;
}

/* Choosing */

/* An imagefolder's table has the format of its own name. Beside shards, "metadata.json" describes them. */
static bool is_table(const char *name)
{
    return vl_names_metadata(name) && !vl_has_data_extension(name, ".json");
}

static bool is_shard(const char *name)
{
    return vl_names_data(name) && !vl_names_metadata(name);
}

static void keep(const vl_strings *names, bool (*wanted)(const char *), vl_strings *kept)
{
    for (size_t i = 0; i < names->count; i++)
        if (!is_hidden(names->items[i]) && wanted(names->items[i]) &&
            !describes_a_tar(names, names->items[i]))
            vl_strings_add(kept, names->items[i]);
}

void vl_listing_choose(const vl_strings *names, vl_split split, vl_listing *listing)
{
    vl_strings media = {0}, data = {0};
    keep(names, vl_names_media, &media);
    if (media.count)
        keep(names, is_table, &data);
    vl_strings shards = {0};
    keep(names, is_shard, data.count ? &shards : &data);
    listing->beside_tables = shards.count;
    vl_strings_free(&shards);
    if (!data.count)
        keep(names, vl_names_metadata, &data);
    listing->are_media = !data.count;
    keep_split(data.count ? &data : &media, split, listing);
    vl_strings_free(&data);
    vl_strings_free(&media);
}

/* Links are followed, as the hub's cache consists of them. */
static vl_status list_below(const char *folder, vl_strings *names, vl_error *err)
{
    char *root = vl_format("%s%s.", folder, vl_ends_with(folder, "/") ? "" : "/");
    FTS *walk = fts_open((char *[]){root, NULL}, FTS_LOGICAL, NULL);
    vl_status status = walk ? VL_OK : vl_fail_errno(err, "list", folder);
    for (FTSENT *entry; status == VL_OK && (entry = fts_read(walk));) {
        if (entry->fts_level > 0 && entry->fts_name[0] == '.') {
            fts_set(walk, entry, FTS_SKIP);
        } else if (entry->fts_info == FTS_F || entry->fts_info == FTS_SLNONE) {
            vl_strings_add(names, entry->fts_path + strlen(root) + 1);
        } else if (entry->fts_errno) {
            errno = entry->fts_errno;
            status = vl_fail_errno(err, "list", entry->fts_path);
        }
    }
    if (walk)
        fts_close(walk);
    free(root);
    vl_strings_sort(names);
    return status;
}

vl_status vl_listing_in_folder(const char *folder, vl_split split, vl_listing *listing, vl_error *err)
{
    vl_strings names = {0};
    vl_status status = list_below(folder, &names, err);
    if (status == VL_OK)
        vl_listing_choose(&names, split, listing);
    vl_strings_free(&names);
    return status;
}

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

/* Patterns */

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
    if (listing->beside_tables)
        vl_warn(
            "%s is read by its metadata tables, which leaves out %zu other data file%s in it; name those too "
            "to use them",
            place, listing->beside_tables, vl_plural((int64_t)listing->beside_tables));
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

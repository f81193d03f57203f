#include "prep/samples/missing_folder.h"

#include "shared/files/files.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

static bool is_gone_or_empty(const char *folder)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return errno == ENOENT;
    const struct dirent *entry = readdir(listing);
    while (entry && (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0))
        entry = readdir(listing);
    closedir(listing);
    return !entry;
}

bool vl_draft_misses_folder(const vl_draft *draft, vl_error *err)
{
    bool missing = vl_cause_missing_folder(err->message) != NULL;
    for (size_t i = 0; !missing && draft->origins && i < draft->conversation.media.count; i++) {
        const vl_sources *sources = &draft->origins[i].sources;
        if (!sources->count || vl_source_kind_of(sources->items[0]) != VL_SOURCE_FILE)
            continue;
        char *folder = vl_path_folder(sources->items[0].location);
        missing = is_gone_or_empty(folder);
        if (missing)
            vl_error_advise(err, VL_MISSING_FOLDER "%s", folder);
        free(folder);
    }
    return missing;
}

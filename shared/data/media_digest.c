#include "shared/data/media_digest.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

enum { MAX_STRETCHES = 256, DIGITS = 8, NAMED_RUNS = 3 };

static int64_t stretch_start(int64_t stretch, int64_t records)
{
    return stretch * records / VL_MIN(records, MAX_STRETCHES);
}

char *vl_media_digest(const uint32_t *hashes, int64_t records)
{
    vl_buffer text = {0};
    vl_buffer_extend(&text, 0);
    for (int64_t i = 0; i < VL_MIN(records, MAX_STRETCHES); i++) {
        int64_t first = stretch_start(i, records), end = stretch_start(i + 1, records);
        vl_buffer_printf(&text, "%08" PRIx32,
                         (uint32_t)XXH3_64bits(hashes + first, (size_t)(end - first) * sizeof *hashes));
    }
    return text.data;
}

uint64_t vl_media_id(const char *digest)
{
    return digest ? XXH3_64bits(digest, strlen(digest)) | 1 : 0;
}

bool vl_media_ids_agree(uint64_t first, uint64_t second)
{
    return !first || !second || first == second;
}

static bool differs_at(const char *first, const char *second, int64_t stretch)
{
    return memcmp(first + stretch * DIGITS, second + stretch * DIGITS, DIGITS) != 0;
}

vl_status vl_media_digest_compare(const char *first, const char *second, int64_t records, vl_error *err)
{
    int64_t stretches = VL_MIN(records, MAX_STRETCHES), runs = 0;
    if (!first || !second || strcmp(first, second) == 0)
        return VL_OK;
    if (strlen(first) != strlen(second) || (int64_t)strlen(first) != stretches * DIGITS)
        return vl_fail(err, VL_FAILED, "the pictures or clips differ");

    vl_buffer named = {0};
    bool several = false;
    for (int64_t start = 0, end; start < stretches; start = end + 1) {
        for (end = start; end < stretches && differs_at(first, second, end);)
            end++;
        if (end == start || ++runs > NAMED_RUNS)
            continue;
        int64_t low = stretch_start(start, records), high = stretch_start(end, records) - 1;
        vl_buffer_printf(&named, "%s%" PRId64, runs > 1 ? ", " : "", low);
        if (high > low)
            vl_buffer_printf(&named, " to %" PRId64, high);
        several |= runs > 1 || high > low;
    }
    vl_error_set(err, VL_FAILED, "the pictures or clips %s record%s %s%s differ",
                 records > stretches ? "among" : "of", several ? "s" : "", named.data,
                 runs > NAMED_RUNS ? " and more" : "");
    vl_buffer_free(&named);
    return VL_FAILED;
}

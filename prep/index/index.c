#include "prep/index/index.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "stored numbers are little-endian");
_Static_assert(sizeof(vl_record_size) == 24, "sizes are stored as they lie in memory");

/* The second is written only for an index with blocks. */
enum { INDEX_VERSION = 1, VERSION_WITH_BLOCKS = 2 };
static const char magic[8] = "vlindex";

/* Then come the summary's text, the sizes, and each split's members; in version 2 also the window's
 * bytes, and the blocks. */
typedef struct {
    char magic[8];
    uint64_t version;
    uint64_t checksum; /* of all that follows it */
    uint64_t summary_bytes;
    int64_t longest[VL_SPLITS];
} header;

enum { CHECKED_FROM = offsetof(header, summary_bytes) };

static size_t sizes_bytes(const vl_index *index)
{
    return (size_t)index->summary.records * sizeof(vl_record_size);
}

static size_t members_bytes(const vl_index *index, int split)
{
    return (size_t)index->summary.splits[split].samples * sizeof(uint32_t);
}

static size_t blocks_bytes(const vl_index *index)
{
    return index->blocks.count * sizeof(vl_member_block);
}

uint64_t vl_index_plan_hash(const vl_index *index)
{
    uint64_t hash = XXH3_64bits(index->sizes, sizes_bytes(index));
    for (int split = 0; split < VL_SPLITS; split++)
        hash = XXH3_64bits_withSeed(index->members[split], members_bytes(index, split), hash);
    if (index->blocks.count)
        hash = XXH3_64bits_withSeed(index->blocks.items, blocks_bytes(index),
                                    hash + (uint64_t)index->window_bytes);
    return hash;
}

void vl_index_write(const vl_index *index, vl_buffer *out)
{
    header head = {.version = index->blocks.count ? VERSION_WITH_BLOCKS : INDEX_VERSION};
    memcpy(head.magic, magic, sizeof magic);
    memcpy(head.longest, index->longest, sizeof head.longest);

    size_t start = out->size;
    vl_buffer_extend(out, sizeof head);
    vl_summary_write(&index->summary, out);
    head.summary_bytes = out->size - start - sizeof head;
    vl_buffer_append(out, index->sizes, sizes_bytes(index));
    for (int split = 0; split < VL_SPLITS; split++)
        vl_buffer_append(out, index->members[split], members_bytes(index, split));
    if (index->blocks.count) {
        vl_buffer_append(out, &index->window_bytes, sizeof index->window_bytes);
        vl_buffer_append(out, index->blocks.items, blocks_bytes(index));
    }

    memcpy(out->data + start, &head, sizeof head);
    head.checksum = XXH3_64bits(out->data + start + CHECKED_FROM, out->size - start - CHECKED_FROM);
    memcpy(out->data + start, &head, sizeof head);
}

static bool is_usable(const vl_index *index, uint32_t record)
{
    if (record >= index->summary.records)
        return false;
    const vl_record_size *size = &index->sizes[record];
    int64_t classes = (int64_t)VL_MAX(index->summary.classes.count, 1);
    return size->tokens > 0 && size->labels >= 0 && size->patches >= 0 && isfinite(size->cost) &&
           size->class_number >= 0 && size->class_number < classes;
}

static bool is_consistent(const vl_index *index)
{
    for (int split = 0; split < VL_SPLITS; split++) {
        int64_t samples = index->summary.splits[split].samples;
        if (index->longest[split] < 0 || index->longest[split] >= VL_MAX(samples, 1))
            return false;
        for (int64_t i = 0; i < samples; i++)
            if (!is_usable(index, index->members[split][i]))
                return false;
    }
    return true;
}

static bool read_blocks(const char *bytes, size_t size, vl_index *out)
{
    const int64_t most_bytes = (int64_t)1 << 45;
    if (size % sizeof(vl_member_block) != sizeof out->window_bytes)
        return false;
    memcpy(&out->window_bytes, bytes, sizeof out->window_bytes);
    out->blocks.count = out->blocks.capacity = size / sizeof(vl_member_block);
    out->blocks.items = vl_duplicate(bytes + sizeof out->window_bytes, blocks_bytes(out));
    int64_t left = out->summary.splits[VL_TRAIN_SPLIT].samples;
    for (const vl_member_block *block = out->blocks.items; block < out->blocks.items + out->blocks.count;
         block++) {
        if (block->count < 1 || block->count > left || block->bytes < 0 || block->bytes > most_bytes)
            return false;
        left -= block->count;
    }
    return !left && out->window_bytes > 0;
}

static bool read_tables(const char *bytes, size_t size, bool has_blocks, vl_index *out)
{
    size_t fixed = sizes_bytes(out) + members_bytes(out, VL_TRAIN_SPLIT) + members_bytes(out, VL_EVAL_SPLIT);
    if (has_blocks ? size < fixed || !read_blocks(bytes + fixed, size - fixed, out) : size != fixed)
        return false;
    out->sizes = vl_duplicate(bytes, sizes_bytes(out));
    bytes += sizes_bytes(out);
    for (int split = 0; split < VL_SPLITS; split++) {
        out->members[split] = vl_duplicate(bytes, members_bytes(out, split));
        bytes += members_bytes(out, split);
    }
    return is_consistent(out);
}

vl_status vl_index_read(const void *bytes, size_t size, vl_index *out, vl_error *err)
{
    *out = (vl_index){0};
    header head;
    if (size < sizeof head || memcmp(bytes, magic, sizeof magic) != 0)
        return vl_fail(err, VL_BAD_DATA, "not an index, or one that is cut off or damaged");
    memcpy(&head, bytes, sizeof head);
    if (head.version != INDEX_VERSION && head.version != VERSION_WITH_BLOCKS)
        return vl_fail(err, VL_BAD_DATA, "the index has version %" PRIu64 ", and this release reads up to %d",
                       head.version, VERSION_WITH_BLOCKS);
    if (head.checksum != XXH3_64bits((const char *)bytes + CHECKED_FROM, size - CHECKED_FROM) ||
        head.summary_bytes > size - sizeof head)
        return vl_fail(err, VL_BAD_DATA, "the index is cut off or damaged: its checksum is wrong");

    const char *summary = (const char *)bytes + sizeof head;
    VL_TRY(vl_summary_read(summary, head.summary_bytes, &out->summary, err));
    memcpy(out->longest, head.longest, sizeof head.longest);
    if (read_tables(summary + head.summary_bytes, size - sizeof head - head.summary_bytes,
                    head.version == VERSION_WITH_BLOCKS, out))
        return VL_OK;
    vl_index_free(out);
    return vl_fail(err, VL_BAD_DATA, "the index is damaged: its tables do not agree");
}

void vl_index_free(vl_index *index)
{
    vl_summary_free(&index->summary);
    free(index->sizes);
    free(index->blocks.items);
    for (int split = 0; split < VL_SPLITS; split++)
        free(index->members[split]);
    *index = (vl_index){0};
}

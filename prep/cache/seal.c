#include "prep/cache/seal.h"

#include "shared/files/files.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

enum { READ_BYTES = VL_MIB };
static const char magic[8] = "vlshard";

typedef struct {
    int64_t start, end;
} span;

typedef VL_LIST(span) spans;

/* The file's last bytes. Before them come the spans, and before those LMDB's pages. */
typedef struct {
    vl_shard_label label;
    uint64_t lmdb_bytes, span_count;
    uint64_t checksum; /* of the spans and their content */
    uint64_t version;
    char magic[8];
} trailer;

vl_status vl_lmdb_status(int result, const char *path, vl_error *err)
{
    /* LMDB's own codes are negative, and the others are errno's. */
    return result == 0 ? VL_OK
                       : vl_fail(err, result > 0 ? VL_IO : VL_FAILED, "%s: %s", path, mdb_strerror(result));
}

static size_t page_size(MDB_env *env)
{
    MDB_stat facts;
    mdb_env_stat(env, &facts);
    return facts.ms_psize;
}

/* A page starts with its own number, and the map starts at a page of the system's. */
int64_t vl_lmdb_offset(MDB_env *env, const void *bytes)
{
    size_t size = page_size(env), within = (uintptr_t)bytes % size, number;
    memcpy(&number, (const char *)bytes - within, sizeof number);
    return (int64_t)(number * size + within);
}

static int by_start(const void *first, const void *second)
{
    const span *a = first, *b = second;
    return (a->start > b->start) - (a->start < b->start);
}

/* The pages that hold nothing but one long value. */
static int list_value_pages(MDB_env *env, spans *values)
{
    int64_t size = (int64_t)page_size(env);
    MDB_txn *txn = NULL;
    MDB_cursor *cursor = NULL;
    MDB_dbi table;
    int result = mdb_txn_begin(env, NULL, MDB_RDONLY, &txn);
    result = result ? result : mdb_dbi_open(txn, NULL, 0, &table);
    result = result ? result : mdb_cursor_open(txn, table, &cursor);
    for (MDB_val key, value; result == 0 && (result = mdb_cursor_get(cursor, &key, &value, MDB_NEXT)) == 0;) {
        if ((int64_t)value.mv_size <= size / 2)
            continue;
        int64_t offset = vl_lmdb_offset(env, value.mv_data);
        VL_PUSH(values, (span){offset / size * size, vl_round_up(offset + (int64_t)value.mv_size, size)});
    }
    if (cursor)
        mdb_cursor_close(cursor);
    if (txn)
        mdb_txn_abort(txn);
    return result == MDB_NOTFOUND ? 0 : result;
}

static vl_status list_tree_pages(MDB_env *env, const char *path, int64_t lmdb_bytes, spans *tree,
                                 vl_error *err)
{
    spans values = {0};
    vl_status status = vl_lmdb_status(list_value_pages(env, &values), path, err);
    VL_PUSH(&values, (span){lmdb_bytes, lmdb_bytes});
    qsort(values.items, values.count, sizeof(span), by_start);
    for (size_t i = 0; i < values.count; i++) {
        span between = {i ? values.items[i - 1].end : 0, values.items[i].start};
        if (between.start < between.end)
            VL_PUSH(tree, between);
    }
    free(values.items);
    return status;
}

static vl_status hash_spans(int fd, const char *path, const spans *tree, uint64_t *hash, vl_error *err)
{
    char *bytes = vl_allocate_raw(READ_BYTES, 1);
    vl_status status = VL_OK;
    *hash = XXH3_64bits(tree->items, tree->count * sizeof(span));
    for (size_t i = 0; i < tree->count; i++)
        for (int64_t at = tree->items[i].start; at < tree->items[i].end && status == VL_OK;
             at += READ_BYTES) {
            size_t size = (size_t)VL_MIN(tree->items[i].end - at, READ_BYTES);
            status = vl_read_at(fd, path, bytes, size, at, err);
            *hash = XXH3_64bits_withSeed(bytes, size, *hash);
        }
    free(bytes);
    return status;
}

vl_status vl_seal_write(MDB_env *env, const char *path, const vl_shard_label *label, int64_t *bytes,
                        vl_error *err)
{
    int fd;
    MDB_envinfo facts;
    mdb_env_get_fd(env, &fd);
    mdb_env_info(env, &facts);
    trailer tail = {*label, (facts.me_last_pgno + 1) * page_size(env), .version = VL_CACHE_VERSION};
    memcpy(tail.magic, magic, sizeof magic);

    spans tree = {0};
    vl_status status = list_tree_pages(env, path, (int64_t)tail.lmdb_bytes, &tree, err);
    tail.span_count = tree.count;
    *bytes = (int64_t)(tail.lmdb_bytes + tree.count * sizeof(span) + sizeof tail);
    /* Written first, since LMDB may have left its last pages unwritten. */
    if (status == VL_OK)
        status = vl_write_at(fd, path, tree.items, tree.count * sizeof(span), (int64_t)tail.lmdb_bytes, err);
    if (status == VL_OK)
        status = hash_spans(fd, path, &tree, &tail.checksum, err);
    if (status == VL_OK)
        status = vl_write_at(fd, path, &tail, sizeof tail, *bytes - (int64_t)sizeof tail, err);
    free(tree.items);
    return status;
}

static vl_status read_trailer(int fd, const char *path, trailer *tail, vl_error *err)
{
    struct stat facts;
    if (fstat(fd, &facts) != 0)
        return vl_fail_errno(err, "read", path);
    *tail = (trailer){0};
    int64_t before = facts.st_size - (int64_t)sizeof *tail;
    if (before >= 0)
        VL_TRY(vl_read_at(fd, path, tail, sizeof *tail, before, err));
    if (memcmp(tail->magic, magic, sizeof magic) != 0)
        return vl_fail(err, VL_FAILED, "%s: cut off or damaged: its seal is missing", path);
    if (tail->version != VL_CACHE_VERSION)
        return vl_fail(err, VL_FAILED, "%s: has version %" PRIu64 ", and this release reads %d", path,
                       tail->version, VL_CACHE_VERSION);
    if (tail->span_count > (uint64_t)before / sizeof(span) ||
        tail->lmdb_bytes != (uint64_t)before - tail->span_count * sizeof(span))
        return vl_fail(err, VL_FAILED, "%s: damaged: its length is not the one in its seal", path);
    return VL_OK;
}

vl_status vl_seal_check(int fd, const char *path, const vl_shard_label *label, vl_error *err)
{
    trailer tail = {0};
    VL_TRY(read_trailer(fd, path, &tail, err));
    if (memcmp(&tail.label, label, sizeof *label) != 0)
        return vl_fail(err, VL_FAILED,
                       "%s: stale: it was built from other records or settings than the cache's index", path);
    spans tree = {vl_allocate(tail.span_count, sizeof(span)), tail.span_count};
    vl_status status =
        vl_read_at(fd, path, tree.items, tree.count * sizeof(span), (int64_t)tail.lmdb_bytes, err);
    bool sound = true;
    for (size_t i = 0; i < tree.count; i++)
        sound &= tree.items[i].start >= (i ? tree.items[i - 1].end : 0) &&
                 tree.items[i].end >= tree.items[i].start && tree.items[i].end <= (int64_t)tail.lmdb_bytes;
    uint64_t hash = 0;
    if (status == VL_OK && sound)
        status = hash_spans(fd, path, &tree, &hash, err);
    free(tree.items);
    if (status == VL_OK && (!sound || hash != tail.checksum))
        return vl_fail(err, VL_FAILED, "%s: damaged: its checksum is wrong", path);
    return status;
}

#include "prep/cache/shard.h"

#include "prep/cache/entry.h"
#include "shared/files/files.h"

#include <endian.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* LMDB finds a value, and pread fetches it: through the map, a fault of the disk would be a SIGBUS, and every
 * page read would count as this process's memory. */
struct vl_shard {
    char *path;
    MDB_env *env;
    MDB_dbi table;
    int fd;          /* LMDB's */
    const char *map; /* the file's first byte */
};

void vl_shard_key(int64_t record, uint8_t key[8])
{
    uint64_t sortable = htobe64((uint64_t)record);
    memcpy(key, &sortable, sizeof sortable);
}

static int find_map(vl_shard *shard)
{
    MDB_txn *txn = NULL;
    MDB_cursor *cursor = NULL;
    MDB_val key;
    int result = mdb_txn_begin(shard->env, NULL, MDB_RDONLY, &txn);
    result = result ? result : mdb_dbi_open(txn, NULL, 0, &shard->table);
    result = result ? result : mdb_cursor_open(txn, shard->table, &cursor);
    result = result ? result : mdb_cursor_get(cursor, &key, &(MDB_val){0}, MDB_FIRST);
    if (result == 0)
        shard->map = (const char *)key.mv_data - vl_lmdb_offset(shard->env, key.mv_data);
    if (cursor)
        mdb_cursor_close(cursor);
    if (txn)
        mdb_txn_abort(txn);
    return result;
}

vl_status vl_shard_open(const char *path, const vl_shard_label *label, vl_shard **out, vl_error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return vl_fail_errno(err, "open", path);
    vl_status status = vl_seal_check(fd, path, label, err);
    close(fd);
    VL_TRY(status);

    vl_shard *shard = vl_allocate(1, sizeof *shard);
    shard->path = vl_copy_text(path);
    int result = mdb_env_create(&shard->env);
    /* LMDB rounds this up to the file's pages, and would otherwise map all that the writer had reserved. */
    result = result ? result : mdb_env_set_mapsize(shard->env, 1);
    result = result ? result
                    : mdb_env_open(shard->env, path,
                                   MDB_RDONLY | MDB_NOSUBDIR | MDB_NOLOCK | MDB_NOTLS | MDB_NORDAHEAD, 0);
    result = result ? result : mdb_env_get_fd(shard->env, &shard->fd);
    result = result ? result : find_map(shard);
    if (result == 0)
        *out = shard;
    else
        vl_shard_close(shard);
    return vl_lmdb_status(result, path, err);
}

vl_status vl_shard_get(const vl_shard *shard, int64_t record, vl_sample *sample, vl_error *err)
{
    uint8_t key[8];
    vl_shard_key(record, key);
    MDB_txn *txn;
    MDB_val value = {0};
    VL_TRY(vl_lmdb_status(mdb_txn_begin(shard->env, NULL, MDB_RDONLY, &txn), shard->path, err));
    int result = mdb_get(txn, shard->table, &(MDB_val){sizeof key, key}, &value);
    mdb_txn_abort(txn);
    VL_TRY(vl_lmdb_status(result, shard->path, err));
    vl_entry_place place = {shard->fd, shard->path, (const char *)value.mv_data - shard->map,
                            (int64_t)value.mv_size};
    return vl_entry_read(place, record, sample, err);
}

void vl_shard_close(vl_shard *shard)
{
    if (!shard)
        return;
    if (shard->env)
        mdb_env_close(shard->env);
    free(shard->path);
    free(shard);
}

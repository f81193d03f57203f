#include "prep/cache/shard.h"

#include "prep/cache/entry.h"
#include "shared/files/files.h"

#include <endian.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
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

static void key_of(int64_t record, uint8_t key[8])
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
    key_of(record, key);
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

/* Writing */

enum { FIRST_MAP_BYTES = VL_MIB, COPY_BYTES = 4 * VL_MIB };

struct vl_shard_writer {
    char *path, *partial;
    int fd;        /* of `partial`, locked for as long as this builder lives */
    char *scratch; /* where LMDB works, if not in `partial` */
    MDB_env *env;
    size_t map_bytes;
    pthread_mutex_t lock; /* in place of LMDB's: one transaction at a time */
};

static const char *working_path(const vl_shard_writer *writer)
{
    return writer->scratch ? writer->scratch : writer->partial;
}

static vl_status create_files(vl_shard_writer *writer, vl_error *err)
{
    /* Until it is locked, another builder may take it for abandoned. */
    do {
        if (writer->fd >= 0)
            close(writer->fd);
        writer->fd = open(writer->partial, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (writer->fd < 0)
            return vl_fail_errno(err, "create", writer->path);
        flock(writer->fd, LOCK_EX);
    } while (!vl_is_file(writer->partial));
    /* Without MDB_WRITEMAP a full disk is an error, and not a SIGBUS. */
    int result = mdb_env_create(&writer->env);
    result = result ? result : mdb_env_set_mapsize(writer->env, writer->map_bytes);
    result = result ? result
                    : mdb_env_open(writer->env, working_path(writer),
                                   MDB_NOSUBDIR | MDB_NOLOCK | MDB_NOTLS | MDB_NOSYNC, 0600);
    if (writer->scratch)
        unlink(writer->scratch); /* so that a kill leaves nothing there */
    return vl_lmdb_status(result, working_path(writer), err);
}

vl_status vl_shard_writer_open(const char *path, const char *scratch, vl_shard_writer **out, vl_error *err)
{
    vl_shard_writer *writer = vl_allocate(1, sizeof *writer);
    writer->path = vl_copy_text(path);
    writer->partial = vl_path_partial(path);
    writer->scratch = scratch ? vl_path_join(scratch, vl_path_name(writer->partial)) : NULL;
    writer->fd = -1;
    writer->map_bytes = FIRST_MAP_BYTES;
    pthread_mutex_init(&writer->lock, NULL);
    vl_status status = create_files(writer, err);
    if (status == VL_OK)
        *out = writer;
    else
        vl_shard_writer_close(writer);
    return status;
}

static int put_all(MDB_env *env, const vl_entry *entries, size_t count)
{
    MDB_txn *txn;
    MDB_dbi table;
    int result = mdb_txn_begin(env, NULL, 0, &txn);
    if (result != 0)
        return result;
    result = mdb_dbi_open(txn, NULL, 0, &table);
    for (size_t i = 0; i < count && result == 0; i++) {
        uint8_t key[8];
        key_of(entries[i].record, key);
        MDB_val value = {entries[i].bytes.size, entries[i].bytes.data};
        result = mdb_put(txn, table, &(MDB_val){sizeof key, key}, &value, 0);
    }
    if (result == 0)
        return mdb_txn_commit(txn);
    mdb_txn_abort(txn);
    return result;
}

vl_status vl_shard_writer_put(vl_shard_writer *writer, const vl_entry *entries, size_t count, vl_error *err)
{
    pthread_mutex_lock(&writer->lock);
    int result = writer->map_bytes ? put_all(writer->env, entries, count) : MDB_PANIC;
    while (result == MDB_MAP_FULL) {
        writer->map_bytes *= 2;
        result = mdb_env_set_mapsize(writer->env, writer->map_bytes);
        if (result == 0)
            result = put_all(writer->env, entries, count);
        else
            writer->map_bytes = 0; /* the old map is gone too */
    }
    pthread_mutex_unlock(&writer->lock);
    return vl_lmdb_status(result, working_path(writer), err);
}

static vl_status copy_from_scratch(const vl_shard_writer *writer, int64_t bytes, vl_error *err)
{
    int from;
    mdb_env_get_fd(writer->env, &from);
    char *chunk = vl_allocate_raw(COPY_BYTES, 1);
    vl_status status = VL_OK;
    for (int64_t at = 0; at < bytes && status == VL_OK; at += COPY_BYTES) {
        size_t size = (size_t)VL_MIN(bytes - at, COPY_BYTES);
        status = vl_read_at(from, writer->scratch, chunk, size, at, err);
        if (status == VL_OK)
            status = vl_write_at(writer->fd, writer->path, chunk, size, at, err);
    }
    free(chunk);
    return status;
}

vl_status vl_shard_writer_publish(vl_shard_writer *writer, const vl_shard_label *label, vl_error *err)
{
    int64_t bytes;
    VL_TRY(vl_seal_write(writer->env, working_path(writer), label, &bytes, err));
    if (writer->scratch)
        VL_TRY(copy_from_scratch(writer, bytes, err));
    if (fsync(writer->fd) != 0)
        return vl_fail_errno(err, "write", writer->path);
    return vl_publish(writer->partial, writer->path, err);
}

void vl_shard_writer_close(vl_shard_writer *writer)
{
    if (!writer)
        return;
    if (writer->env)
        mdb_env_close(writer->env);
    unlink(writer->partial);
    if (writer->fd >= 0)
        close(writer->fd);
    pthread_mutex_destroy(&writer->lock);
    free(writer->scratch);
    free(writer->partial);
    free(writer->path);
    free(writer);
}

void vl_remove_abandoned_shard(const char *path)
{
    char *folder = vl_path_folder(path);
    vl_strings paths = {0};
    vl_folder_list_partial(folder, vl_path_name(path), &paths);
    for (size_t i = 0; i < paths.count; i++) {
        int fd = open(paths.items[i], O_RDWR | O_CLOEXEC);
        if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0)
            unlink(paths.items[i]);
        if (fd >= 0)
            close(fd);
    }
    vl_strings_free(&paths);
    free(folder);
}

#include "shared/data/file_hash.h"

#include "shared/files/files.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

enum { PIECE_BYTES = 256 * VL_KIB, REMEMBERED_FROM_BYTES = 4 * VL_MIB };

char *vl_index_folder(const char *index_dir)
{
    return index_dir ? vl_copy_text(index_dir) : vl_user_cache_folder("vltune/index");
}

static vl_status read_and_hash(const char *path, uint64_t *hash, vl_error *err)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return vl_fail_errno(err, "open", path);
    char *piece = vl_allocate_raw(PIECE_BYTES, 1);
    size_t size;
    do {
        size = fread(piece, 1, PIECE_BYTES, file);
        *hash = XXH3_64bits_withSeed(piece, size, *hash);
    } while (size == PIECE_BYTES);
    vl_status status = ferror(file) ? vl_fail_errno(err, "read", path) : VL_OK;
    free(piece);
    fclose(file);
    return status;
}

/* The device is left out, since hosts number a shared one differently. */
static char *memo_path(const char *folder, const struct stat *facts, uint64_t seed)
{
    int64_t key[] = {(int64_t)facts->st_ino, facts->st_size,        facts->st_mtim.tv_sec,
                     facts->st_mtim.tv_nsec, facts->st_ctim.tv_sec, facts->st_ctim.tv_nsec};
    return vl_format("%s/%016" PRIx64 ".hash", folder, (uint64_t)XXH3_64bits_withSeed(key, sizeof key, seed));
}

/* A memo only saves time, so no trouble with it is an error. */
vl_status vl_data_file_hash(const char *path, const char *index_dir, uint64_t *hash, vl_error *err)
{
    struct stat facts;
    if (stat(path, &facts) != 0 || facts.st_size < REMEMBERED_FROM_BYTES)
        return read_and_hash(path, hash, err);
    char *folder = vl_index_folder(index_dir), *memo = memo_path(folder, &facts, *hash);
    vl_buffer known = {0};
    vl_error ignored;
    vl_status status = VL_OK;
    if (vl_file_read(memo, sizeof *hash, &known, &ignored) == VL_OK && known.size == sizeof *hash)
        memcpy(hash, known.data, sizeof *hash);
    else if ((status = read_and_hash(path, hash, err)) == VL_OK && vl_folder_make(folder, &ignored) == VL_OK)
        vl_file_write(memo, hash, sizeof *hash, &ignored);
    vl_buffer_free(&known);
    free(memo);
    free(folder);
    return status;
}

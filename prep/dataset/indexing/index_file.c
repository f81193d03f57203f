#include "prep/dataset/indexing/index_file.h"

#include "shared/base/log.h"
#include "shared/data/fingerprint.h"
#include "shared/files/files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

typedef struct {
    uint32_t version, part;
    uint64_t size, checksum;
} part_head;

void vl_index_file_open(vl_index_file *store, const char *folder, uint64_t key)
{
    char *chosen = vl_index_folder(folder);
    *store = (vl_index_file){.path = vl_format("%s/%016" PRIx64 ".index", chosen, key), .lock = -1};
    free(chosen);
}

static void close_file(vl_index_file *store)
{
    if (store->file)
        fclose(store->file);
    if (store->partial)
        unlink(store->partial);
    free(store->partial);
    store->file = NULL;
    store->partial = NULL;
}

void vl_index_file_close(vl_index_file *store)
{
    close_file(store);
    if (store->lock >= 0)
        close(store->lock);
    free(store->path);
}

bool vl_index_file_begin_reading(vl_index_file *store)
{
    close_file(store);
    store->file = fopen(store->path, "rbe");
    return store->file;
}

bool vl_index_file_read(vl_index_file *store, vl_index_file_part *part, vl_buffer *bytes)
{
    part_head head;
    struct stat facts;
    if (fread(&head, sizeof head, 1, store->file) != 1 || head.version != VL_INDEX_FILE_VERSION ||
        fstat(fileno(store->file), &facts) != 0 || head.size > (uint64_t)facts.st_size)
        return false;
    *part = (vl_index_file_part)head.part;
    vl_buffer_truncate(bytes, 0);
    return fread(vl_buffer_extend(bytes, head.size), 1, head.size, store->file) == head.size &&
           XXH3_64bits_withSeed(bytes->data, bytes->size, head.part) == head.checksum;
}

/* What a killed builder left. */
static void remove_partial_files(const vl_index_file *store, const char *folder)
{
    vl_strings paths = {0};
    vl_folder_list_partial(folder, vl_path_name(store->path), &paths);
    for (size_t i = 0; i < paths.count; i++)
        unlink(paths.items[i]);
    vl_strings_free(&paths);
}

void vl_index_file_lock(vl_index_file *store)
{
    char *folder = vl_path_folder(store->path), *path = vl_format("%s.lock", store->path);
    vl_folder_make(folder,
                   &store->folder_failure); /* without the folder or locks, each builder works alone */
    store->lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    bool locked = store->lock >= 0 && flock(store->lock, LOCK_EX | LOCK_NB) == 0;
    if (!locked && errno == EWOULDBLOCK) {
        vl_log("Waiting for another process to index this data (it holds %s)", path);
        do
            locked = flock(store->lock, LOCK_EX) == 0;
        while (!locked && errno == EINTR);
    }
    if (locked)
        remove_partial_files(store, folder);
    free(path);
    free(folder);
}

static void give_up(vl_index_file *store, const char *cause)
{
    vl_warn("the index is not kept for the next start: %s; pass another --index_dir", cause);
    close_file(store);
}

static void give_up_for_errno(vl_index_file *store)
{
    vl_error err;
    vl_fail_errno(&err, "write", store->path);
    give_up(store, err.message);
}

void vl_index_file_begin_writing(vl_index_file *store)
{
    close_file(store);
    store->partial = vl_path_partial(store->path);
    store->file = fopen(store->partial, "wbxe");
    if (!store->file && store->folder_failure.status != VL_OK)
        give_up(store, store->folder_failure.message);
    else if (!store->file)
        give_up_for_errno(store);
}

void vl_index_file_write(vl_index_file *store, vl_index_file_part part, const void *bytes, size_t size)
{
    if (!store->file || !size)
        return;
    part_head head = {VL_INDEX_FILE_VERSION, part, size, XXH3_64bits_withSeed(bytes, size, part)};
    if (fwrite(&head, sizeof head, 1, store->file) != 1 || fwrite(bytes, size, 1, store->file) != 1)
        give_up_for_errno(store);
}

void vl_index_file_publish(vl_index_file *store)
{
    vl_error err;
    if (!store->file)
        return;
    if (fflush(store->file) != 0 || fsync(fileno(store->file)) != 0)
        give_up_for_errno(store);
    else if (vl_publish(store->partial, store->path, &err) != VL_OK)
        give_up(store, err.message);
    close_file(store);
}

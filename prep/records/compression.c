#include "prep/records/compression.h"

#include "shared/base/log.h"
#include "shared/data/fingerprint.h"
#include "shared/files/files.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>
#include <zlib.h>
#include <zstd.h>

enum { PIECE_BYTES = 256 * VL_KIB };

static bool is_gzip(const char *head, size_t size)
{
    return size >= 2 && memcmp(head, "\x1f\x8b", 2) == 0;
}

/* pzstd starts with a frame that is to be skipped. */
bool vl_is_compressed(const char *head, size_t size)
{
    return is_gzip(head, size) || (size >= 4 && (memcmp(head, "\x28\xb5\x2f\xfd", 4) == 0 ||
                                                 memcmp(head, "\x50\x2a\x4d\x18", 4) == 0));
}

/* Streams. Both kinds may be several, one after the other. */

typedef vl_status piece_sink(void *context, const char *bytes, size_t size, vl_error *err);

typedef struct {
    piece_sink *sink;
    void *context;
    ZSTD_DCtx *zstd; /* or NULL for gzip */
    z_stream gzip;
    bool is_whole; /* what it was fed ends where a stream does */
    char *piece;
} unpacker;

static void start(unpacker *work, const char *head, size_t size)
{
    enum { GZIP_WINDOW_BITS = 16 + MAX_WBITS, LONGEST_WINDOW_BITS = 31 };
    work->piece = vl_allocate_raw(PIECE_BYTES, 1);
    if (is_gzip(head, size)) {
        VL_ASSERT(inflateInit2(&work->gzip, GZIP_WINDOW_BITS) == Z_OK);
        return;
    }
    work->zstd = ZSTD_createDCtx();
    VL_ASSERT(work->zstd);
    ZSTD_DCtx_setParameter(work->zstd, ZSTD_d_windowLogMax, LONGEST_WINDOW_BITS);
}

/* Returns what is wrong, or NULL. */
static const char *step(unpacker *work, ZSTD_inBuffer *in, ZSTD_outBuffer *out)
{
    if (work->zstd) {
        size_t result = ZSTD_decompressStream(work->zstd, out, in);
        work->is_whole = result == 0;
        return ZSTD_isError(result) ? ZSTD_getErrorName(result) : NULL;
    }
    z_stream *stream = &work->gzip;
    if (work->is_whole)
        inflateReset(stream);
    stream->next_in = (Bytef *)in->src + in->pos;
    stream->avail_in = (uInt)(in->size - in->pos);
    stream->next_out = out->dst;
    stream->avail_out = (uInt)out->size;
    int result = inflate(stream, Z_NO_FLUSH);
    in->pos = in->size - stream->avail_in;
    out->pos = out->size - stream->avail_out;
    work->is_whole = result == Z_STREAM_END;
    if (result == Z_OK || result == Z_STREAM_END || result == Z_BUF_ERROR)
        return NULL;
    return stream->msg ? stream->msg : "zlib gives no cause";
}

static vl_status feed(unpacker *work, const char *bytes, size_t size, vl_error *err)
{
    ZSTD_inBuffer in = {bytes, size, 0};
    for (bool has_more = false; in.pos < in.size || has_more;) {
        ZSTD_outBuffer out = {work->piece, PIECE_BYTES, 0};
        const char *fault = step(work, &in, &out);
        VL_TRY(work->sink(work->context, work->piece, out.pos, err));
        if (fault)
            return vl_fail(err, VL_BAD_DATA, "the %s data is damaged: %s", work->zstd ? "zstd" : "gzip",
                           fault);
        has_more = out.pos == out.size && !work->is_whole;
    }
    return VL_OK;
}

static vl_status finish(unpacker *work, vl_status status, vl_error *err)
{
    if (status == VL_OK && !work->is_whole)
        status = vl_fail(err, VL_BAD_DATA, "the %s data is cut off", work->zstd ? "zstd" : "gzip");
    ZSTD_freeDCtx(work->zstd);
    inflateEnd(&work->gzip);
    free(work->piece);
    return status;
}

/* Into memory */

typedef struct {
    vl_buffer *out;
    size_t max_bytes;
} memory_copy;

static vl_status append(void *context, const char *bytes, size_t size, vl_error *err)
{
    memory_copy *copy = context;
    if (copy->out->size + size > copy->max_bytes)
        return vl_fail(err, VL_BAD_DATA, "it unpacks to over the limit of %s, like a decompression bomb",
                       vl_size((double)copy->max_bytes).text);
    vl_buffer_append(copy->out, bytes, size);
    return VL_OK;
}

vl_status vl_unpack(const char *bytes, size_t size, size_t max_bytes, vl_buffer *out, vl_error *err)
{
    unpacker work = {append, &(memory_copy){out, max_bytes}};
    start(&work, bytes, size);
    return finish(&work, feed(&work, bytes, size, err), err);
}

/* Into a file */

typedef struct {
    const char *path;
    int fd;
    int64_t read, written, lines;
    bool is_binary;
} file_copy;

static vl_status write_piece(void *context, const char *bytes, size_t size, vl_error *err)
{
    file_copy *copy = context;
    if (copy->written > vl_most_unpacked_bytes(copy->read))
        return vl_fail(
            err, VL_BAD_DATA,
            "its first %s unpack to over %s, like a decompression bomb; if it is none, unpack it first",
            vl_size((double)copy->read).text, vl_size((double)copy->written).text);
    copy->is_binary |= !copy->written && size > 262 && memcmp(bytes + 257, "ustar", 5) == 0;
    for (const char *at = bytes; !copy->is_binary && (at = memchr(at, '\n', size - (size_t)(at - bytes)));
         at++)
        copy->lines++;
    VL_TRY(vl_write_at(copy->fd, copy->path, bytes, size, copy->written, err));
    copy->written += (int64_t)size;
    return VL_OK;
}

static vl_status unpack_into(FILE *source, const char *path, file_copy *copy, vl_error *err)
{
    char bytes[16 * VL_KIB];
    size_t size = fread(bytes, 1, sizeof bytes, source);
    unpacker work = {write_piece, copy};
    start(&work, bytes, size);
    vl_progress *progress = vl_progress_start("Unpacking", NULL, 0);
    vl_status status = VL_OK;
    for (; size && status == VL_OK; size = fread(bytes, 1, sizeof bytes, source)) {
        copy->read += (int64_t)size;
        status = feed(&work, bytes, size, err);
        vl_progress_add(progress, (int64_t)size);
    }
    vl_progress_finish(progress);
    status = finish(&work, ferror(source) ? vl_fail_errno(err, "read", path) : status, err);
    if (status != VL_BAD_DATA)
        return status;
    return copy->is_binary ? vl_error_locate(err, "%s, near byte %" PRId64, path, copy->read)
                           : vl_error_locate(err, "%s:%" PRId64, path, copy->lines + 1);
}

static vl_status make_copy(const char *path, const char *copy_path, vl_error *err)
{
    FILE *source = fopen(path, "rbe");
    if (!source)
        return vl_fail_errno(err, "open", path);
    char *partial = vl_path_partial(copy_path);
    file_copy copy = {partial, open(partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)};
    vl_status status =
        copy.fd < 0 ? vl_fail_errno(err, "write", partial) : unpack_into(source, path, &copy, err);
    if (status == VL_OK && fsync(copy.fd) != 0)
        status = vl_fail_errno(err, "write", partial);
    if (status == VL_OK)
        status = vl_publish(partial, copy_path, err);
    if (copy.fd >= 0)
        close(copy.fd);
    unlink(partial);
    free(partial);
    fclose(source);
    return status;
}

/* One process unpacks while the others wait. It first removes older copies, and what a killed one left. */
static vl_status replace_copy(const char *path, const char *folder, const char *copy_path, vl_error *err)
{
    VL_TRY(vl_folder_make(folder, err));
    char *lock_path = vl_path_join(folder, "lock");
    int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    bool is_alone = lock >= 0 && flock(lock, LOCK_EX) == 0;
    vl_status status = VL_OK;
    vl_strings names = {0};
    if (!vl_is_file(copy_path)) {
        status = is_alone ? vl_folder_list(folder, &names, err) : VL_OK;
        for (size_t i = 0; i < names.count; i++) {
            char *stale = vl_path_join(folder, names.items[i]);
            if (strcmp(stale, lock_path) != 0)
                unlink(stale);
            free(stale);
        }
        if (status == VL_OK)
            status = make_copy(path, copy_path, err);
    }
    if (lock >= 0)
        close(lock);
    vl_strings_free(&names);
    free(lock_path);
    return status;
}

vl_status vl_unpack_file(const char *path, const char *folder, const char *index_dir, char **copy,
                         vl_error *err)
{
    uint64_t content = 0;
    VL_TRY(vl_data_file_hash(path, index_dir, &content, err));
    char *whole = realpath(path, NULL);
    if (!whole)
        return vl_fail_errno(err, "open", path);
    char *own = vl_format("%s/unpacked-%016" PRIx64, folder, (uint64_t)XXH3_64bits(whole, strlen(whole)));
    *copy = vl_format("%s/%016" PRIx64, own, content);
    bool is_new = !vl_is_file(*copy);
    vl_status status = is_new ? replace_copy(path, own, *copy, err) : VL_OK;
    static atomic_flag has_told = ATOMIC_FLAG_INIT;
    if (is_new && status == VL_OK && !atomic_flag_test_and_set(&has_told))
        vl_log("note: compressed data such as %s is kept unpacked in %s", path, folder);
    if (status == VL_IO)
        vl_error_advise(err, "%s is unpacked there, and --index_dir names another place", path);
    free(own);
    free(whole);
    return status;
}

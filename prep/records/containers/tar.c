/* WebDataset's tar files. Adjacent members whose paths agree up to the first dot of their names are a record,
 * and the rest of a name is its field's. A span is all their headers and bytes, and its line counts records.
 */
#include "prep/records/compression.h"
#include "prep/records/container.h"
#include "prep/records/containers/tar_fields.h"
#include "prep/records/fields.h"
#include "shared/base/log.h"
#include "shared/files/files.h"

#include <archive.h>
#include <archive_entry.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { BLOCK_BYTES = 512, MAGIC_AT = 257, MAX_RECORD_BYTES = VL_GIB };

static bool probe(const vl_data_file *file, const char *head, size_t size)
{
    /* JSON has no NUL, and a header's first field ends in one. */
    bool has_magic =
        size >= BLOCK_BYTES && memcmp(head + MAGIC_AT, "ustar", 5) == 0 && memchr(head, 0, BLOCK_BYTES);
    return has_magic || vl_data_file_claims(file, head, ".tar");
}

static struct archive *new_reader(void)
{
    struct archive *reader = archive_read_new();
    VL_ASSERT(reader);
    archive_read_support_format_tar(reader);
    return reader;
}

static vl_status refuse(struct archive *reader, vl_error *err)
{
    const char *cause = archive_error_string(reader);
    return vl_fail(err, VL_BAD_DATA, "the tar file is cut off or damaged: %s",
                   cause ? cause : "no cause is known");
}

/* The next member that is a field, or NULL at the end. Folders, hidden files and names without a dot are
 * none. A warning concerns the encoding of a name, whose bytes serve as they are. */
static vl_status next_member(struct archive *reader, struct archive_entry **member, vl_error *err)
{
    for (;;) {
        int result = archive_read_next_header(reader, member);
        if (result == ARCHIVE_EOF) {
            *member = NULL;
            return VL_OK;
        }
        if ((result != ARCHIVE_OK && result != ARCHIVE_WARN) || !archive_entry_pathname(*member))
            return refuse(reader, err);
        const char *name = vl_path_name(archive_entry_pathname(*member));
        if (archive_entry_filetype(*member) != AE_IFDIR && *name != '.' && strchr(name, '.'))
            return VL_OK;
    }
}

static size_t key_size(const char *path)
{
    return (size_t)(strchr(vl_path_name(path), '.') - path);
}

/* Scanning */

typedef struct {
    const vl_data_file *file;
    int64_t offset;
    vl_error failure; /* of a read */
    char piece[4 * VL_KIB];

    vl_span_sink *sink;
    void *context;
    vl_record_span span; /* of the record so far */
    char *key;
    json_t *met; /* the set of all paths and keys so far */
} scanner;

static la_ssize_t read_piece(struct archive *reader, void *context, const void **bytes)
{
    (void)reader;
    scanner *scan = context;
    int64_t size = VL_MIN(scan->file->end - scan->offset, (int64_t)sizeof scan->piece);
    if (vl_data_file_read(scan->file, scan->piece, (size_t)size, scan->offset, &scan->failure) != VL_OK)
        return ARCHIVE_FATAL;
    scan->offset += size;
    *bytes = scan->piece;
    return size;
}

static la_int64_t skip_bytes(struct archive *reader, void *context, la_int64_t wanted)
{
    (void)reader;
    scanner *scan = context;
    int64_t size = VL_MIN(scan->file->end - scan->offset, wanted);
    scan->offset += size;
    return size;
}

static void end_record(scanner *scan, int64_t end)
{
    scan->span.size = (uint32_t)VL_MIN(end - scan->span.offset, UINT32_MAX);
    if (scan->key)
        scan->sink(scan->context, scan->span);
}

static vl_status meet_member(scanner *scan, const char *path, int64_t offset, vl_error *err)
{
    size_t size = key_size(path);
    if (!scan->key || strlen(scan->key) != size || memcmp(scan->key, path, size) != 0) {
        end_record(scan, offset);
        free(scan->key);
        scan->key = vl_duplicate(path, size);
        scan->span = (vl_record_span){offset, 0, scan->span.line + 1};
        /* A whole record may come twice, but not half of one. */
        if (json_object_get(scan->met, scan->key) && !json_object_get(scan->met, path))
            return vl_fail(err, VL_BAD_DATA,
                           "%.200s does not follow the other members of its record; make the file with `tar "
                           "--sort=name`",
                           path);
        json_object_set_nocheck(scan->met, scan->key, json_null());
    }
    json_object_set_nocheck(scan->met, path, json_null());
    return VL_OK;
}

/* libarchive also ends well where a file is cut between two members, or where a header is zeroed. */
static vl_status check_end(const vl_data_file *file, int64_t offset, vl_error *err)
{
    enum { USUAL_PADDING_BYTES = 22 * BLOCK_BYTES, MAX_PADDING_BYTES = VL_MIB };
    if (file->end - offset < BLOCK_BYTES)
        return vl_fail(err, VL_BAD_DATA, "the tar file is cut off: it lacks its end mark");
    size_t size = (size_t)VL_MIN(file->end - offset, MAX_PADDING_BYTES + 1);
    char *rest = vl_allocate_raw(size, 1);
    vl_status status = vl_data_file_read(file, rest, size, offset, err);
    if (status == VL_OK && (size > MAX_PADDING_BYTES || *rest || memcmp(rest, rest + 1, size - 1) != 0))
        status = vl_fail(err, VL_BAD_DATA,
                         "the tar file is damaged, or several were joined: it ends at byte %" PRId64
                         " of %" PRId64,
                         offset, file->end);
    if (status == VL_OK && size > USUAL_PADDING_BYTES)
        vl_warn(
            "%s ends in %s of zeros; unless it was written with so large a blocking factor, its last records "
            "are lost",
            file->path, vl_size((double)size).text);
    free(rest);
    return status;
}

static vl_status scan_members(struct archive *reader, scanner *scan, vl_error *err)
{
    if (archive_read_open2(reader, scan, NULL, read_piece, skip_bytes, NULL) != ARCHIVE_OK)
        return refuse(reader, err);
    for (;;) {
        struct archive_entry *member;
        VL_TRY(next_member(reader, &member, err));
        int64_t offset = archive_read_header_position(reader);
        if (!member) {
            end_record(scan, offset);
            return check_end(scan->file, offset, err);
        }
        VL_TRY(meet_member(scan, archive_entry_pathname(member), offset, err));
    }
}

static char *place(const vl_data_file *file, vl_record_span span, int64_t record)
{
    (void)record;
    return vl_format("%s, sample %u", file->path, VL_MAX(span.line, 1) - 1);
}

static vl_status scan_file(const vl_data_file *file, vl_span_sink *sink, void *context, vl_error *err)
{
    scanner scan = {file, .sink = sink, .context = context, .met = json_object()};
    struct archive *reader = new_reader();
    vl_status status = scan_members(reader, &scan, err);
    if (scan.failure.status != VL_OK) {
        *err = scan.failure;
        status = err->status;
    } else if (status != VL_OK) {
        char *where = place(file, scan.span, 0);
        vl_error_locate(err, scan.key ? "%s (%.200s)" : "%s%s", where, scan.key ? scan.key : "");
        free(where);
    }
    archive_read_free(reader);
    json_decref(scan.met);
    free(scan.key);
    return status;
}

/* Reading */

static vl_status add_member(const char *path, const char *bytes, size_t size, vl_record *record,
                            vl_error *err)
{
    const char *suffix = strrchr(path, '.');
    bool is_packed = suffix != path + key_size(path) &&
                     vl_is_one_of(suffix, (const char *const[]){".gz", ".zst", ".zstd", NULL});
    if (!is_packed || !vl_is_compressed(bytes, size))
        return vl_tar_add_field(path, key_size(path), bytes, size, record, err);
    vl_buffer plain = {0};
    char *plain_path = vl_duplicate(path, (size_t)(suffix - path));
    vl_status status = vl_unpack(bytes, size, VL_RECORD_MAX_BYTES, &plain, err);
    if (status == VL_OK)
        status = vl_tar_add_field(plain_path, key_size(path), plain.data, plain.size, record, err);
    free(plain_path);
    vl_buffer_free(&plain);
    return status;
}

/* All of the record is in memory, so a member's bytes come as one piece, which is not copied. */
static vl_status read_member(struct archive *reader, struct archive_entry *member, vl_record *record,
                             vl_error *err)
{
    const void *bytes = "";
    size_t size = 0;
    la_int64_t offset;
    if (archive_entry_filetype(member) != AE_IFREG || archive_entry_hardlink(member))
        return vl_fail(err, VL_BAD_DATA,
                       "a link, not a file; make the tar file with `tar --dereference --hard-dereference`");
    if (archive_entry_size(member) > 0 &&
        archive_read_data_block(reader, &bytes, &size, &offset) < ARCHIVE_OK)
        return refuse(reader, err);
    if ((int64_t)size != archive_entry_size(member))
        return vl_fail(err, VL_BAD_DATA, "a sparse member of %" PRId64 " bytes, like a decompression bomb",
                       (int64_t)archive_entry_size(member));
    return add_member(archive_entry_pathname(member), bytes, size, record, err);
}

static vl_status read_members(struct archive *reader, const char *bytes, size_t size, vl_record *record,
                              vl_error *err)
{
    if (archive_read_open_memory(reader, bytes, size) != ARCHIVE_OK)
        return refuse(reader, err);
    for (;;) {
        struct archive_entry *member;
        VL_TRY(next_member(reader, &member, err));
        if (!member)
            return VL_OK;
        if (read_member(reader, member, record, err) != VL_OK)
            return vl_error_locate(err, "%.200s", archive_entry_pathname(member));
    }
}

static vl_status read_record(const vl_data_file *file, vl_record_span span, vl_record *record, vl_error *err)
{
    if (span.size > MAX_RECORD_BYTES)
        return vl_fail(err, VL_BAD_DATA, "the record is over the limit of %d MiB", MAX_RECORD_BYTES / VL_MIB);
    char *bytes = vl_allocate_raw(span.size, 1);
    vl_status status = vl_data_file_read(file, bytes, span.size, span.offset, err);
    if (status == VL_OK) {
        struct archive *reader = new_reader();
        record->hash = XXH3_64bits(bytes, span.size);
        record->fields = json_object();
        status = read_members(reader, bytes, span.size, record, err);
        vl_tar_open_json(record->fields);
        archive_read_free(reader);
    }
    free(bytes);
    return status;
}

const vl_container vl_tar_container = {.name = "tar",
                                       .is_binary = true,
                                       .probe = probe,
                                       .scan = scan_file,
                                       .read = read_record,
                                       .arrange = vl_tar_arrange,
                                       .place = place};

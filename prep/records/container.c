#include "prep/records/container.h"

#include "prep/records/compression.h"
#include "prep/records/remote.h"
#include "shared/data/listing.h"
#include "shared/files/files.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HEAD_BYTES = 4096 };

/* The first whose probe agrees reads a file. */
static const vl_container *const containers[] = {&vl_parquet_container, &vl_tar_container, &vl_csv_container,
                                                 &vl_json_array_container, &vl_json_lines_container};

vl_data_file *vl_data_files_add(vl_data_files *files, const char *path, const char *media_folder,
                                vl_split split)
{
    if (vl_is_folder(path))
        media_folder = path;
    VL_PUSH(files,
            (vl_data_file){.path = vl_copy_text(path),
                           .media_folder = media_folder ? vl_copy_text(media_folder) : vl_path_folder(path),
                           .split = split,
                           .selection.weight = 1,
                           .fd = -1});
    return &files->items[files->count - 1];
}

void vl_data_files_free(vl_data_files *files)
{
    for (size_t i = 0; i < files->count; i++) {
        if (files->items[i].fd >= 0)
            close(files->items[i].fd);
        if (files->items[i].state && files->items[i].container->close)
            files->items[i].container->close(files->items[i].state);
        free(files->items[i].unpacked);
        free(files->items[i].path);
        free(files->items[i].media_folder);
    }
    free(files->items);
    *files = (vl_data_files){0};
}

vl_status vl_data_file_descriptor(const vl_data_file *file, int *fd, vl_error *err)
{
    const char *path = file->unpacked ? file->unpacked : file->path;
    *fd = file->fd >= 0 ? fcntl(file->fd, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    if (*fd >= 0)
        return VL_OK;
    return vl_fail_errno(err, "open", path) == VL_IO ? VL_IO : (err->status = VL_FAILED);
}

vl_status vl_data_file_read(const vl_data_file *file, void *bytes, size_t size, int64_t offset, vl_error *err)
{
    int fd = file->fd;
    if (fd < 0)
        VL_TRY(vl_data_file_descriptor(file, &fd, err));
    vl_status status = vl_read_at(fd, file->path, bytes, size, offset, err);
    if (fd != file->fd)
        close(fd);
    return status == VL_BAD_DATA ? (err->status = VL_FAILED) : status;
}

bool vl_data_file_claims(const vl_data_file *file, const char *head, const char *extension)
{
    char first = head[strspn(head, " \t\r\n")];
    return vl_has_data_extension(file->path, extension) && first != '{' && first != '[';
}

/* Encodings */

/* JSON starts with an ASCII character, so its zero bytes tell the encoding even without a mark. */
static const char *wide_encoding(const char *head, size_t size)
{
    if (size < 4)
        return NULL;
    if (!head[2] && !head[3] && head[0])
        return "UTF-32LE";
    if (!head[0] && !head[1] && head[3])
        return "UTF-32BE";
    if (memcmp(head, "\xff\xfe", 2) == 0 || (head[0] && !head[1]))
        return "UTF-16LE";
    return memcmp(head, "\xfe\xff", 2) == 0 || (!head[0] && head[1]) ? "UTF-16BE" : NULL;
}

static vl_status copy_as_utf8(const vl_data_file *file, iconv_t converter, int copy, vl_error *err)
{
    char wide[HEAD_BYTES], narrow[2 * HEAD_BYTES];
    for (int64_t read = 0, written = 0; read < file->end;) {
        size_t size = (size_t)VL_MIN(file->end - read, (int64_t)sizeof wide), left = size,
               room = sizeof narrow;
        char *from = wide, *to = narrow;
        VL_TRY(vl_data_file_read(file, wide, size, read, err));
        iconv(converter, &from, &left, &to, &room); /* stops before a character that is split or broken */
        if (left == size)
            return vl_fail(err, VL_BAD_DATA, "%s: a broken character at byte %" PRId64, file->path, read);
        VL_TRY(vl_write_at(copy, "a temporary file", narrow, sizeof narrow - room, written, err));
        read += (int64_t)(size - left);
        written += (int64_t)(sizeof narrow - room);
    }
    return VL_OK;
}

/* Puts a nameless UTF-8 copy in the file's place. */
static vl_status convert(vl_data_file *file, const char *encoding, vl_error *err)
{
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return vl_fail(err, VL_FAILED, "%s: this system cannot read %s; save it as UTF-8", file->path,
                       encoding);
    FILE *copy = tmpfile();
    vl_status status = copy ? copy_as_utf8(file, converter, fileno(copy), err)
                            : vl_fail(err, VL_IO, "cannot make a temporary file: %s", strerror(errno));
    if (status == VL_OK && dup3(fileno(copy), file->fd, O_CLOEXEC) < 0)
        status = vl_fail_errno(err, "convert", file->path);
    if (copy)
        fclose(copy);
    iconv_close(converter);
    return status;
}

/* Opening */

static vl_status refuse_other_formats(const vl_data_file *file, const char *head, vl_error *err)
{
    static const struct {
        const char *magic, *name, *advice;
    } formats[] = {
        {"PK\x03\x04", "a zip file or a workbook", "unpack it, or save it as CSV"},
        {"BZh91AY", "a bzip2 file", "unpack it, or compress it with gzip or zstd"},
        {"\xfd"
         "7zXZ",
         "an xz file", "unpack it, or compress it with gzip or zstd"},
        {"ARROW1", "an Arrow file", "write it with to_parquet()"},
        {"\xff\xff\xff\xff", "an Arrow file", "write it with to_parquet()"},
        {"version https://git-lfs", "a Git LFS pointer", "fetch the file itself with `git lfs pull`"},
    };
    for (size_t i = 0; i < VL_COUNT(formats); i++)
        if (vl_starts_with(head, formats[i].magic))
            return vl_fail(err, VL_BAD_DATA, "%s is %s; %s", file->path, formats[i].name, formats[i].advice);
    bool opens_alone = vl_starts_with(head, "{\n") || vl_starts_with(head, "{\r\n");
    if (opens_alone && head[1 + strspn(head + 1, " \t\r\n")] == '"')
        return vl_fail(err, VL_BAD_DATA,
                       "%s:1: an object spreads over several lines; put the records in one JSON array, or "
                       "each on one line",
                       file->path);
    return VL_OK;
}

static vl_status read_head(vl_data_file *file, char head[HEAD_BYTES + 1], vl_error *err)
{
    file->end = lseek(file->fd, 0, SEEK_END);
    if (file->end < 0)
        return vl_fail_errno(err, "read", file->path);
    memset(head, 0, HEAD_BYTES + 1);
    return vl_data_file_read(file, head, (size_t)VL_MIN(file->end, HEAD_BYTES), 0, err);
}

static vl_status open_content(vl_data_file *file, char head[HEAD_BYTES + 1], vl_error *err)
{
    const char *path = file->unpacked ? file->unpacked : file->path;
    if (file->fd >= 0)
        close(file->fd);
    file->fd = open(path, O_RDONLY | O_CLOEXEC);
    return file->fd < 0 ? vl_fail_errno(err, "open", path) : read_head(file, head, err);
}

static vl_status unpack(vl_data_file *file, const vl_data_options *options, char head[HEAD_BYTES + 1],
                        vl_error *err)
{
    char *folder = vl_data_copies_folder(options);
    vl_status status = vl_unpack_file(file->path, folder, options->index_dir, &file->unpacked, err);
    free(folder);
    VL_TRY(status);
    VL_TRY(open_content(file, head, err));
    if (vl_is_compressed(head, (size_t)file->end))
        return vl_fail(err, VL_BAD_DATA, "%s is compressed twice; unpack it once", file->path);
    return VL_OK;
}

static const vl_container *first_to_agree(const vl_data_file *file, const char *head, bool is_binary)
{
    for (size_t i = 0; i < VL_COUNT(containers); i++)
        if (containers[i]->is_binary == is_binary &&
            containers[i]->probe(file, head + file->start,
                                 (size_t)(VL_MIN(file->end, HEAD_BYTES) - file->start)))
            return containers[i];
    return NULL;
}

/* A converted copy has no name, so it must stay open. */
static vl_status recognise(vl_data_file *file, const vl_data_options *options, bool *must_hold, vl_error *err)
{
    char head[HEAD_BYTES + 1] = "";
    VL_TRY(open_content(file, head, err));
    if (vl_is_compressed(head, (size_t)file->end))
        VL_TRY(unpack(file, options, head, err));
    VL_TRY(refuse_other_formats(file, head, err));
    const vl_container *found = first_to_agree(file, head, true);
    const char *encoding = found ? NULL : wide_encoding(head, (size_t)file->end);
    if (encoding) {
        *must_hold = true;
        VL_TRY(convert(file, encoding, err));
        VL_TRY(read_head(file, head, err));
    }
    file->start = vl_starts_with(head, "\xef\xbb\xbf") ? 3 : 0;
    if (found && file->container)
        return vl_fail(err, VL_BAD_DATA, "%s is a %s file, but this --data_format takes only %s", file->path,
                       found->name, file->container->name);
    if (!file->container)
        file->container = found ? found : first_to_agree(file, head, false);
    return VL_OK;
}

vl_status vl_data_file_open(vl_data_file *file, const vl_data_options *options, bool hold, vl_error *err)
{
    if (!file->container && vl_is_folder(file->path))
        file->container = &vl_folder_container;
    else
        VL_TRY(recognise(file, options, &hold, err));
    if (file->container->open)
        VL_TRY(file->container->open(file, err));
    if (!hold && file->fd >= 0) {
        close(file->fd);
        file->fd = -1;
    }
    return VL_OK;
}

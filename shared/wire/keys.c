#include "shared/wire/keys.h"

#include "shared/base/log.h"
#include "shared/files/files.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zmq.h>

/* Z85 has no space, so no key starts like a comment. */
static const char comment[] = "# ", version_prefix[] = "# vltune keys ", version_line[] = "# vltune keys 1";

static vl_status need_curve(vl_error *err)
{
    return zmq_has("curve")
               ? VL_OK
               : vl_fail(err, VL_FAILED, "this libzmq was built without CURVE, so keys cannot be used");
}

static vl_status write_key(const char *path, const vl_key *key, vl_error *err)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, vl_ends_with(path, ".secret") ? 0600 : 0644);
    if (fd < 0)
        return vl_fail_errno(err, "create", path);
    char *text = vl_format("%s\n%s\n", version_line, key->text);
    vl_status status = vl_write_at(fd, path, text, strlen(text), 0, err);
    free(text);
    close(fd);
    return status;
}

vl_status vl_keys_make(const char *folder, vl_error *err)
{
    VL_TRY(need_curve(err));
    VL_TRY(vl_folder_make(folder, err));
    vl_keys server, client;
    VL_ASSERT(zmq_curve_keypair(server.public.text, server.secret.text) == 0);
    VL_ASSERT(zmq_curve_keypair(client.public.text, client.secret.text) == 0);
    const char *names[] = {"server.secret", "server.public", "client.secret", "client.public",
                           "allowed_clients"};
    const vl_key *keys[] = {&server.secret, &server.public, &client.secret, &client.public, &client.public};

    vl_status status = VL_OK;
    vl_strings paths = {0};
    for (size_t i = 0; i < VL_COUNT(names); i++) {
        vl_strings_take(&paths, vl_path_join(folder, names[i]));
        if (status == VL_OK && vl_is_file(paths.items[i]))
            status = vl_fail(err, VL_USAGE, "%s exists, and a key is never replaced; name a new folder",
                             paths.items[i]);
    }
    for (size_t i = 0; i < VL_COUNT(names) && status == VL_OK; i++)
        status = write_key(paths.items[i], keys[i], err);
    vl_strings_free(&paths);
    return status;
}

/* A message never quotes a line: it may be most of a secret. */
static vl_status take_line(const char *line, vl_strings *keys, vl_error *err)
{
    uint8_t bytes[VL_KEY_BYTES];
    if (vl_starts_with(line, version_prefix) && strcmp(line, version_line) != 0)
        return vl_fail(err, VL_FAILED, "written by a newer vltune");
    if (vl_starts_with(line, comment))
        return VL_OK;
    bool printable = true; /* zmq_z85_decode indexes a table with each letter */
    for (const char *letter = line; *letter; letter++)
        printable &= *letter > ' ' && *letter <= '~';
    if (!printable || strlen(line) != VL_KEY_LETTERS || !zmq_z85_decode(bytes, line))
        return vl_fail(err, VL_FAILED, "a line is neither a key of %d letters nor a comment", VL_KEY_LETTERS);
    vl_strings_add(keys, line);
    return VL_OK;
}

static vl_status read_keys(const char *folder, const char *name, vl_strings *keys, vl_error *err)
{
    char *path = vl_path_join(folder, name);
    vl_buffer content = {0};
    vl_strings lines = {0};
    vl_status status = vl_file_read(path, VL_MIB, &content, err);
    if (status != VL_OK)
        vl_error_advise(err, "`vltune-prep keygen` makes the keys");
    else
        vl_strings_split(&lines, content.data, "\r\n");
    for (size_t i = 0; i < lines.count && status == VL_OK; i++)
        if (take_line(lines.items[i], keys, err) != VL_OK)
            status = vl_error_locate(err, "%s", path);
    if (status == VL_OK && keys->count == 0)
        status = vl_fail(err, VL_FAILED, "%s: holds no key", path);
    struct stat facts;
    if (status == VL_OK && vl_ends_with(name, ".secret") && stat(path, &facts) == 0 &&
        (facts.st_mode & S_IROTH))
        vl_warn("%s can be read by every user of this machine; run chmod 600 on it", path);
    vl_strings_free(&lines);
    vl_buffer_free(&content);
    free(path);
    return status;
}

static vl_status read_key(const char *folder, const char *name, vl_key *key, vl_error *err)
{
    vl_strings keys = {0};
    vl_status status = read_keys(folder, name, &keys, err);
    if (status == VL_OK)
        memcpy(key->text, keys.items[0], sizeof key->text);
    vl_strings_free(&keys);
    return status;
}

static vl_status read_pair(const char *folder, const char *name, vl_keys *keys, vl_error *err)
{
    *keys = (vl_keys){0};
    VL_TRY(need_curve(err));
    VL_TRY(read_key(folder, name, &keys->secret, err));
    VL_ASSERT(zmq_curve_public(keys->public.text, keys->secret.text) == 0);
    return VL_OK;
}

vl_status vl_keys_read_for_host(const char *folder, vl_keys *keys, vl_error *err)
{
    VL_TRY(read_pair(folder, "server.secret", keys, err));
    vl_status status = read_keys(folder, "allowed_clients", &keys->allowed, err);
    if (status != VL_OK)
        vl_strings_free(&keys->allowed);
    return status;
}

vl_status vl_keys_read_for_trainer(const char *folder, vl_keys *keys, vl_error *err)
{
    VL_TRY(read_pair(folder, "client.secret", keys, err));
    return read_key(folder, "server.public", &keys->server, err);
}

#include "shared/model/hub/transfer.h"

#include "shared/base/progress.h"
#include "shared/files/files.h"
#include "shared/net/http.h"

#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_HOPS = 8, MAX_TRIES = 4, FIRST_PAUSE_MS = 200 };
enum { HTTP_OK = 200, HTTP_UNAUTHORISED = 401, HTTP_FORBIDDEN = 403, HTTP_NOT_FOUND = 404 };

/* What the latest answer's headers said. */
typedef struct {
    long code;
    char commit[128], linked_digest[128], digest[128], linked_size[128], size[128], cause[128];
} answer;

typedef struct {
    CURL *curl;
    answer answer;
    /* For a download. */
    const char *path;
    int fd;
    int64_t done, size;
    bool started;
    vl_progress *progress;
    vl_error fault;
} transfer;

bool vl_is_hex(const char *text, size_t digits)
{
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

static void keep_header(const char *line, const char *name, char value[128])
{
    if (strncasecmp(line, name, strlen(name)) != 0)
        return;
    line += strlen(name) + strspn(line + strlen(name), " ");
    line += vl_starts_with(line, "W/") ? 2 : 0;
    line += *line == '"';
    snprintf(value, 128, "%.*s", (int)strcspn(line, "\"\r\n"), line);
}

static size_t receive_header(char *bytes, size_t size, size_t count, void *context)
{
    answer *self = context;
    char *line = vl_duplicate(bytes, size * count);
    keep_header(line, "x-repo-commit:", self->commit);
    keep_header(line, "x-linked-etag:", self->linked_digest);
    keep_header(line, "etag:", self->digest);
    keep_header(line, "x-linked-size:", self->linked_size);
    keep_header(line, "content-length:", self->size);
    keep_header(line, "x-error-code:", self->cause);
    free(line);
    return size * count;
}

static void set_done(transfer *self, int64_t done)
{
    vl_progress_add(self->progress, done - self->done);
    self->done = done;
}

static size_t receive_body(char *bytes, size_t size, size_t count, void *context)
{
    transfer *self = context;
    long code = 0;
    curl_easy_getinfo(self->curl, CURLINFO_RESPONSE_CODE, &code);
    if (code / 100 != 2)
        return size * count;
    if (!self->started && code == HTTP_OK) /* the server ignored the range */
        set_done(self, 0);
    self->started = true;
    if ((int64_t)(size * count) > self->size - self->done ||
        vl_write_at(self->fd, self->path, bytes, size * count, self->done, &self->fault) != VL_OK)
        return 0;
    set_done(self, self->done + (int64_t)(size * count));
    return size * count;
}

static bool same_origin(const char *one, const char *other)
{
    static const CURLUPart parts[] = {CURLUPART_SCHEME, CURLUPART_HOST, CURLUPART_PORT};
    CURLU *a = curl_url(), *b = curl_url();
    bool same = !curl_url_set(a, CURLUPART_URL, one, 0) && !curl_url_set(b, CURLUPART_URL, other, 0);
    for (size_t i = 0; i < VL_COUNT(parts) && same; i++) {
        char *left = NULL, *right = NULL;
        same = !curl_url_get(a, parts[i], &left, CURLU_DEFAULT_PORT) &&
               !curl_url_get(b, parts[i], &right, CURLU_DEFAULT_PORT) && strcasecmp(left, right) == 0;
        curl_free(left);
        curl_free(right);
    }
    curl_url_cleanup(a);
    curl_url_cleanup(b);
    return same;
}

/* One request. `next` is where it redirects to, if it does. */
static CURLcode request(const vl_hub_access *hub, const char *address, transfer *self, char **next)
{
    CURL *curl = self->curl = vl_http_request(address);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 0L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 0L);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)!self->path);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, receive_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, &self->answer);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, self);
    if (hub->token && same_origin(address, hub->endpoint)) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, (long)CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, hub->token);
    }
    char range[32];
    snprintf(range, sizeof range, "%" PRId64 "-", self->done);
    curl_easy_setopt(curl, CURLOPT_RANGE, self->done ? range : NULL);
    self->started = false;
    self->answer.size[0] = '\0';

    CURLcode code = curl_easy_perform(curl);
    char *target = NULL;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &self->answer.code);
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &target);
    *next = code == CURLE_OK && target ? vl_copy_text(target) : NULL;
    curl_easy_cleanup(curl);
    return code == CURLE_OK && self->answer.code >= 400 ? CURLE_HTTP_RETURNED_ERROR : code;
}

static vl_status follow(const vl_hub_access *hub, const char *path, transfer *self, vl_error *err)
{
    self->answer = (answer){0};
    char *address = vl_format("%s%s", hub->endpoint, path);
    CURLcode code = CURLE_OK;
    for (int hops = 0; address; hops++) {
        char *next = NULL;
        /* The hub describes a large file itself, in the answer that points to its storage. */
        bool described = !self->path && self->answer.linked_digest[0] && self->answer.linked_size[0];
        if (!described)
            code = hops < MAX_HOPS ? request(hub, address, self, &next) : CURLE_TOO_MANY_REDIRECTS;
        free(address);
        address = next;
    }
    if (self->fault.status != VL_OK) {
        *err = self->fault;
        return err->status;
    }
    vl_status status = vl_http_explain(code, self->answer.code, (size_t)self->size, err);
    if (status == VL_OK && self->done < self->size)
        return vl_fail(err, VL_IO, "the download ends early");
    if (status != VL_OK && (self->answer.code == HTTP_UNAUTHORISED || self->answer.code == HTTP_FORBIDDEN))
        vl_error_advise(err, "check the name, and set HF_TOKEN if the model is private or gated");
    return status;
}

/* A try that got further than any before it does not count. */
static vl_status persist(const vl_hub_access *hub, const char *path, transfer *self, vl_error *err)
{
    int64_t furthest = self->done;
    for (int tries = 1;; tries++) {
        vl_status status = follow(hub, path, self, err);
        if (self->done > furthest) {
            furthest = self->done;
            tries = 1;
        }
        if (status != VL_IO || self->fault.status != VL_OK || tries == MAX_TRIES)
            return status;
        vl_sleep_ms(FIRST_PAUSE_MS << (tries - 1));
    }
}

vl_status vl_hub_describe(const vl_hub_access *hub, const char *path, vl_hub_file *file, vl_error *err)
{
    transfer self = {0};
    const answer *found = &self.answer;
    vl_status status = persist(hub, path, &self, err);
    *file = (vl_hub_file){.exists = status == VL_OK};
    if (found->code == HTTP_NOT_FOUND && (!found->cause[0] || strcmp(found->cause, "EntryNotFound") == 0))
        return VL_OK;
    if (status != VL_OK && strcmp(found->cause, "RevisionNotFound") == 0)
        return vl_fail(err, VL_BAD_DATA, "the hub has no such revision of it");
    VL_TRY(status);
    const char *digest = found->linked_digest[0] ? found->linked_digest : found->digest;
    const char *size = found->linked_size[0] ? found->linked_size : found->size;
    file->size = strtoll(size, NULL, 10);
    if (!vl_is_hex(found->commit, 40) || !(vl_is_hex(digest, 40) || vl_is_hex(digest, 64)) || !size[0] ||
        file->size < 0)
        return vl_fail(err, VL_BAD_DATA,
                       "the server gives no commit, digest and size for it; check HF_ENDPOINT");
    memcpy(file->commit, found->commit, sizeof file->commit);
    memcpy(file->digest, digest, sizeof file->digest);
    return VL_OK;
}

static vl_status verify(const transfer *self, const vl_hub_file *file, vl_error *err)
{
    bool by_git = strlen(file->digest) == 40;
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    VL_ASSERT(hash && EVP_DigestInit_ex(hash, by_git ? EVP_sha1() : EVP_sha256(), NULL));
    char *bytes = vl_allocate_raw(VL_MIB, 1);
    if (by_git)
        EVP_DigestUpdate(hash, bytes, (size_t)snprintf(bytes, VL_MIB, "blob %" PRId64, file->size) + 1);
    vl_status status = VL_OK;
    for (int64_t at = 0; at < file->size && status == VL_OK; at += VL_MIB) {
        size_t size = (size_t)VL_MIN(VL_MIB, file->size - at);
        status = vl_read_at(self->fd, self->path, bytes, size, at, err);
        EVP_DigestUpdate(hash, bytes, size);
    }
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    EVP_DigestFinal_ex(hash, digest, &length);
    for (size_t i = 0; i < length; i++)
        snprintf(bytes + 2 * i, 3, "%02x", digest[i]);
    if (status == VL_OK && strcmp(bytes, file->digest) != 0)
        status =
            vl_fail(err, VL_BAD_DATA, "the download does not have the digest that the hub gives; try again");
    EVP_MD_CTX_free(hash);
    free(bytes);
    return status;
}

static vl_status complete(const vl_hub_access *hub, const char *path, const vl_hub_file *file, transfer *self,
                          vl_error *err)
{
    int64_t present = lseek(self->fd, 0, SEEK_END);
    set_done(self, present > 0 && present <= file->size ? present : 0);
    if (self->done < file->size)
        VL_TRY(persist(hub, path, self, err));
    if (ftruncate(self->fd, file->size) != 0 || fsync(self->fd) != 0)
        return vl_fail_errno(err, "write", self->path);
    vl_status status = verify(self, file, err);
    if (status == VL_BAD_DATA)
        unlink(self->path);
    return status;
}

vl_status vl_hub_download(const vl_hub_access *hub, const char *path, const vl_hub_file *file,
                          const char *partial, vl_progress *progress, vl_error *err)
{
    transfer self = {.path = partial,
                     .fd = open(partial, O_RDWR | O_CREAT | O_CLOEXEC, 0666),
                     .size = file->size,
                     .progress = progress};
    if (self.fd < 0)
        return vl_fail_errno(err, "create", partial);
    vl_status status = complete(hub, path, file, &self, err);
    close(self.fd);
    return status;
}

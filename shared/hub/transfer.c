#include "shared/hub/transfer.h"

#include "shared/base/log.h"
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

enum { MAX_HOPS = 20, MAX_RETRIES = 5, LONGEST_BACKOFF_SECONDS = 8, LONGEST_WAIT_SECONDS = 3600 };
enum { RETRY_ANSWER_SECONDS = 60, MAX_PAGE_BYTES = 64 * VL_MIB, HEADER_BYTES = 256 };
enum { HTTP_OK = 200, HTTP_UNAUTHORISED = 401, HTTP_FORBIDDEN = 403, HTTP_NOT_FOUND = 404 };
enum { HTTP_TOO_MANY_REQUESTS = 429 };

typedef struct {
    /* From any answer on the way, since the hub describes a file in its redirect. */
    char commit[HEADER_BYTES], linked_digest[HEADER_BYTES], linked_size[HEADER_BYTES];
    struct {
        long code;
        char digest[HEADER_BYTES], size[HEADER_BYTES], cause[HEADER_BYTES], message[HEADER_BYTES];
        char rate_limit[HEADER_BYTES], retry_after[HEADER_BYTES], links[4 * VL_KIB];
    } last;
} answer;

typedef struct {
    const vl_hub_environment *hub;
    CURL *curl;
    answer answer;
    bool dispensable;
    int retries;
    vl_buffer *page; /* for a query */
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

static void keep_header(const char *line, const char *name, char *value, size_t room)
{
    if (strncasecmp(line, name, strlen(name)) != 0)
        return;
    line += strlen(name) + strspn(line + strlen(name), " ");
    snprintf(value, room, "%.*s", (int)strcspn(line, "\r\n"), line);
}

static size_t receive_header(char *bytes, size_t size, size_t count, void *context)
{
    answer *self = context;
    char *line = vl_duplicate(bytes, size * count);
    keep_header(line, "x-repo-commit:", self->commit, HEADER_BYTES);
    keep_header(line, "x-linked-etag:", self->linked_digest, HEADER_BYTES);
    keep_header(line, "x-linked-size:", self->linked_size, HEADER_BYTES);
    keep_header(line, "etag:", self->last.digest, HEADER_BYTES);
    keep_header(line, "content-length:", self->last.size, HEADER_BYTES);
    keep_header(line, "x-error-code:", self->last.cause, HEADER_BYTES);
    keep_header(line, "x-error-message:", self->last.message, HEADER_BYTES);
    keep_header(line, "ratelimit:", self->last.rate_limit, HEADER_BYTES);
    keep_header(line, "retry-after:", self->last.retry_after, HEADER_BYTES);
    keep_header(line, "link:", self->last.links, sizeof self->last.links);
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
    if (self->page) {
        vl_buffer_append(self->page, bytes, size * count);
        return self->page->size > MAX_PAGE_BYTES ? 0 : size * count;
    }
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
static CURLcode request(const char *address, transfer *self, char **next)
{
    const vl_hub_environment *hub = self->hub;
    CURL *curl = self->curl = vl_http_request(address);
    long answer_seconds = VL_MAX(hub->answer_seconds, self->retries ? RETRY_ANSWER_SECONDS : 0);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, answer_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, self->path ? hub->stall_seconds : answer_seconds);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 0L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 0L);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)(!self->path && !self->page));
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
    memset(&self->answer.last, 0, sizeof self->answer.last);
    if (self->page)
        vl_buffer_truncate(self->page, 0);

    CURLcode code = curl_easy_perform(curl);
    char *target = NULL;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &self->answer.last.code);
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &target);
    *next = code == CURLE_OK && target ? vl_copy_text(target) : NULL;
    curl_easy_cleanup(curl);
    return code == CURLE_OK && self->answer.last.code >= 400 ? CURLE_HTTP_RETURNED_ERROR : code;
}

static vl_status explain_refusal(const transfer *self, vl_error *err)
{
    const char *cause = self->answer.last.cause, *message = self->answer.last.message;
    long code = self->answer.last.code;
    bool has_token = self->hub->token;
    if (strcmp(cause, "RevisionNotFound") == 0)
        return vl_fail(err, VL_BAD_DATA, "the hub has no such revision of it");
    if (strcmp(cause, "GatedRepo") == 0 && has_token && code == HTTP_FORBIDDEN)
        return vl_fail(
            err, VL_BAD_DATA,
            "it is gated, and your token has no access to it; accept its licence on its page of the "
            "hub, wait until access is granted, and let the token read gated repositories");
    if (strcmp(cause, "GatedRepo") == 0)
        return vl_fail(err, VL_BAD_DATA, "it is gated; accept its licence on its page of the hub, and %s",
                       has_token ? "check that your token is valid" : "set HF_TOKEN");
    if (message[0])
        vl_error_advise(err, "it says: %s", message);
    if (code == HTTP_UNAUTHORISED || code == HTTP_FORBIDDEN || strcmp(cause, "RepoNotFound") == 0)
        vl_error_advise(err, "check the name, and %s",
                        has_token ? "that your token is valid and may read it"
                                  : "set HF_TOKEN if it is private");
    return err->status;
}

static vl_status follow(const char *first_address, transfer *self, vl_error *err)
{
    self->answer = (answer){0};
    char *address = vl_copy_text(first_address);
    CURLcode code = CURLE_OK;
    for (int hops = 0; address; hops++) {
        char *next = NULL;
        /* The hub describes a large file itself, in the answer that points to its storage. */
        bool described = !self->path && self->answer.linked_digest[0] && self->answer.linked_size[0];
        if (!described)
            code = hops < MAX_HOPS ? request(address, self, &next) : CURLE_TOO_MANY_REDIRECTS;
        free(address);
        address = next;
    }
    if (self->fault.status != VL_OK) {
        *err = self->fault;
        return err->status;
    }
    size_t max_bytes = self->page ? MAX_PAGE_BYTES : (size_t)self->size;
    if (vl_http_explain(code, self->answer.last.code, max_bytes, err) != VL_OK)
        return explain_refusal(self, err);
    return self->done < self->size ? vl_fail(err, VL_IO, "the download ends early") : VL_OK;
}

/* The number after `key`, or -1. */
static long number_after(const char *text, const char *key)
{
    const char *at = strstr(text, key);
    char *end = NULL;
    long number = at ? strtol(at + strlen(key), &end, 10) : -1;
    return at && end > at + strlen(key) ? number : -1;
}

/* RateLimit reads `"resolvers";r=0;t=55`: no request is left for 55 s. */
static long seconds_to_wait(const transfer *self)
{
    const char *limit = self->answer.last.rate_limit;
    bool used_up = self->answer.last.code == HTTP_TOO_MANY_REQUESTS && number_after(limit, "r=") == 0;
    long asked = used_up ? number_after(limit, "t=") : number_after(self->answer.last.retry_after, "");
    return asked >= 0 ? VL_MIN(asked, LONGEST_WAIT_SECONDS) + 1
                      : VL_MIN(1L << self->retries, LONGEST_BACKOFF_SECONDS);
}

/* A try that got further than any before it starts the count again. */
static vl_status persist(const char *address, transfer *self, vl_error *err)
{
    int64_t furthest = self->done;
    for (self->retries = 0;; self->retries++) {
        vl_status status = follow(address, self, err);
        if (self->done > furthest) {
            furthest = self->done;
            self->retries = 0;
        }
        if (status != VL_IO || self->fault.status != VL_OK || self->retries == MAX_RETRIES ||
            (self->dispensable && self->answer.last.code == 0))
            return status;
        long seconds = seconds_to_wait(self);
        vl_warn("the hub: %s; trying again in %ld s", err->message, seconds);
        vl_sleep_ms(1000 * seconds);
    }
}

static bool is_bare_404(const answer *found)
{
    return found->last.code == HTTP_NOT_FOUND && !found->last.cause[0];
}

static vl_status read_description(const answer *found, vl_hub_file *file, vl_error *err)
{
    const char *tag = found->linked_digest[0] ? found->linked_digest : found->last.digest;
    const char *size = found->linked_size[0] ? found->linked_size : found->last.size;
    tag += strspn(tag, "W/\"");
    char digest[HEADER_BYTES];
    snprintf(digest, sizeof digest, "%.*s", (int)strcspn(tag, "\""), tag);
    file->size = strtoll(size, NULL, 10);
    if (!vl_is_hex(found->commit, 40) || !(vl_is_hex(digest, 40) || vl_is_hex(digest, 64)) || !size[0] ||
        file->size < 0)
        return vl_fail(err, VL_BAD_DATA,
                       "the server gives no commit, digest and size for it; check HF_ENDPOINT");
    memcpy(file->commit, found->commit, sizeof file->commit);
    memcpy(file->digest, digest, strlen(digest) + 1);
    return VL_OK;
}

vl_status vl_hub_describe(const vl_hub_environment *hub, const char *address, bool needed, vl_hub_file *file,
                          vl_error *err)
{
    transfer self = {.hub = hub, .dispensable = !needed};
    vl_status status = persist(address, &self, err);
    if (is_bare_404(&self.answer))
        status = persist(address, &self, err);
    *file = (vl_hub_file){VL_HUB_HAS};
    if (is_bare_404(&self.answer))
        file->presence = VL_HUB_SEEMS_TO_LACK;
    else if (strcmp(self.answer.last.cause, "EntryNotFound") == 0)
        file->presence = VL_HUB_LACKS;
    else
        return status == VL_OK ? read_description(&self.answer, file, err) : status;
    return VL_OK;
}

/* From `<ADDRESS>; rel="next"`, which may stand among other links. */
static char *next_link(const char *links)
{
    const char *relation = strstr(links, "rel=\"next\"");
    const char *start = relation ? memrchr(links, '<', (size_t)(relation - links)) : NULL;
    return start ? vl_duplicate(start + 1, strcspn(start + 1, ">")) : NULL;
}

vl_status vl_hub_query(const vl_hub_environment *hub, const char *address, json_t **out, char **next_page,
                       vl_error *err)
{
    vl_buffer page = {0};
    transfer self = {.hub = hub, .page = &page};
    vl_status status = persist(address, &self, err);
    *out = status == VL_OK ? json_loadb(page.data, page.size, 0, NULL) : NULL;
    *next_page = *out ? next_link(self.answer.last.links) : NULL;
    vl_buffer_free(&page);
    if (status == VL_OK && !*out)
        return vl_fail(err, VL_BAD_DATA, "the server's answer is not JSON; check HF_ENDPOINT");
    return status;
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

static vl_status complete(const char *address, const vl_hub_file *file, transfer *self, vl_error *err)
{
    int64_t present = lseek(self->fd, 0, SEEK_END);
    set_done(self, present > 0 && present <= file->size ? present : 0);
    if (self->done < file->size)
        VL_TRY(persist(address, self, err));
    if (ftruncate(self->fd, file->size) != 0 || fsync(self->fd) != 0)
        return vl_fail_errno(err, "write", self->path);
    vl_status status = verify(self, file, err);
    if (status == VL_BAD_DATA)
        unlink(self->path);
    return status;
}

vl_status vl_hub_download(const vl_hub_environment *hub, const char *address, const vl_hub_file *file,
                          const char *partial, vl_progress *progress, vl_error *err)
{
    transfer self = {.hub = hub,
                     .path = partial,
                     .fd = open(partial, O_RDWR | O_CREAT | O_CLOEXEC, 0666),
                     .size = file->size,
                     .progress = progress};
    if (self.fd < 0)
        return vl_fail_errno(err, "create", partial);
    vl_status status = complete(address, file, &self, err);
    close(self.fd);
    return status;
}

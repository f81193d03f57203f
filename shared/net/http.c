#include "shared/net/http.h"
#include "shared/files/files.h"

#include <pthread.h>

enum { CONNECT_SECONDS = 30, STALL_SECONDS = 60, STALL_BYTES_PER_SECOND = 100, MAX_REDIRECTS = 8 };

typedef struct {
    vl_buffer *body;
    size_t max_bytes;
} download;

static void start_curl(void)
{
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

static size_t receive(char *bytes, size_t size, size_t count, void *context)
{
    download *self = context;
    if (size * count > self->max_bytes - self->body->size)
        return 0;
    vl_buffer_append(self->body, bytes, size * count);
    return size * count;
}

CURL *vl_http_request(const char *address)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    CURL *curl = curl_easy_init();
    VL_ASSERT(curl);
    const char *certificates = vl_environment("CURL_CA_BUNDLE", vl_environment("SSL_CERT_FILE", NULL));
    if (certificates)
        curl_easy_setopt(curl, CURLOPT_CAINFO, certificates);
    curl_easy_setopt(curl, CURLOPT_URL, address);
#if LIBCURL_VERSION_NUM >= 0x075500
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
#else
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS, (long)(CURLPROTO_HTTP | CURLPROTO_HTTPS));
#endif
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "vltune");
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, (long)STALL_BYTES_PER_SECOND);
    return curl;
}

static bool is_lasting(long answer)
{
    enum { PROXY_REFUSED = 407, TIMED_OUT = 408, TOO_MANY_REQUESTS = 429 };
    return answer / 100 == 4 && answer != PROXY_REFUSED && answer != TIMED_OUT && answer != TOO_MANY_REQUESTS;
}

vl_status vl_http_explain(CURLcode code, long answer, size_t max_bytes, vl_error *err)
{
    switch (code) {
    case CURLE_OK:
        return VL_OK;
    case CURLE_HTTP_RETURNED_ERROR:
        return vl_fail(err, is_lasting(answer) ? VL_BAD_DATA : VL_IO, "the server answers HTTP %ld", answer);
    case CURLE_WRITE_ERROR:
    case CURLE_FILESIZE_EXCEEDED:
        return vl_fail(err, VL_BAD_DATA, "the download is over the limit of %zu bytes", max_bytes);
    case CURLE_URL_MALFORMAT:
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_TOO_MANY_REDIRECTS:
        return vl_fail(err, VL_BAD_DATA, "cannot download: %s", curl_easy_strerror(code));
    default:
        return vl_fail(err, VL_IO, "cannot download: %s", curl_easy_strerror(code));
    }
}

vl_status vl_http_get(const char *address, size_t max_bytes, vl_buffer *out, vl_error *err)
{
    CURL *curl = vl_http_request(address);
    vl_buffer_truncate(out, 0);
    download self = {out, max_bytes};
    curl_easy_setopt(curl, CURLOPT_MAXFILESIZE_LARGE, (curl_off_t)max_bytes);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &self);
    CURLcode code = curl_easy_perform(curl);
    long answer = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &answer);
    curl_easy_cleanup(curl);
    return vl_http_explain(code, answer, max_bytes, err);
}

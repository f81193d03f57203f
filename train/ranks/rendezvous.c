#include "train/ranks/link.h"

#include "shared/base/log.h"
#include "shared/files/files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <netdb.h>
#include <netinet/in.h>
#include <openssl/crypto.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>
#include <xxhash.h>

enum { VERSION = 1, SECRET_BYTES = 16, GREETING_SECONDS = 5, NOTICE_SECONDS = 15, SPARE_CALLERS = 64 };

/* The file's content. The password admits a rank, and the answer shows it that it reached rank 0. */
typedef struct {
    uint32_t version, port;
    uint8_t password[SECRET_BYTES], answer[SECRET_BYTES];
    char host[256];
} invitation;

typedef struct {
    uint8_t password[SECRET_BYTES];
    uint64_t process; /* tells a second try from a second process with the same rank */
    int32_t rank, size, channel, unused;
} greeting;

typedef struct {
    int socket;
    size_t received;
    greeting greeting;
} caller;

typedef struct {
    const vl_launch *launch;
    const char *folder;
    char *path;
    double started, timeout_seconds;
    vl_link *links;
    invitation invitation;
    uint64_t *processes;
    int missing; /* sockets */
    VL_LIST(caller) callers;
} meeting;

static double seconds_left(const meeting *m)
{
    return m->started + m->timeout_seconds - vl_seconds();
}

static bool is_on_one_node(const vl_launch *launch)
{
    if (launch->local_size > 0)
        return launch->local_size == launch->size;
    return strcmp(launch->address, "localhost") == 0 || strcmp(launch->address, "127.0.0.1") == 0;
}

static int listen_at(const void *address, socklen_t size, uint32_t *port)
{
    union {
        struct sockaddr any;
        struct sockaddr_in old;
        struct sockaddr_in6 new;
    } bound = {0};
    memcpy(&bound, address, size);
    int listener = socket(bound.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), off = 0;
    if (listener < 0)
        return -1;
    if (bound.any.sa_family == AF_INET6)
        setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (bind(listener, &bound.any, size) != 0 || listen(listener, SOMAXCONN) != 0 ||
        getsockname(listener, &bound.any, &size) != 0) {
        close(listener);
        return -1;
    }
    *port = ntohs(bound.any.sa_family == AF_INET6 ? bound.new.sin6_port : bound.old.sin_port);
    return listener;
}

static int open_listener(bool loopback, uint32_t *port)
{
    struct sockaddr_in6 both = {.sin6_family = AF_INET6};
    struct sockaddr_in old = {.sin_family = AF_INET,
                              .sin_addr.s_addr = htonl(loopback ? INADDR_LOOPBACK : INADDR_ANY)};
    int listener = loopback ? -1 : listen_at(&both, sizeof both, port);
    return listener >= 0 ? listener : listen_at(&old, sizeof old, port);
}

static vl_status write_invitation(meeting *m, vl_error *err)
{
    invitation *card = &m->invitation;
    card->version = VERSION;
    VL_ASSERT(getentropy(card->password, SECRET_BYTES) == 0 && getentropy(card->answer, SECRET_BYTES) == 0);
    if (is_on_one_node(m->launch))
        snprintf(card->host, sizeof card->host, "127.0.0.1");
    else
        gethostname(card->host, sizeof card->host - 1);

    VL_TRY(vl_folder_make(m->folder, err));
    unlink(m->path);
    int fd = open(m->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return vl_fail_errno(err, "create", m->path);
    vl_status status = vl_write_at(fd, m->path, card, sizeof *card, 0, err);
    close(fd);
    return status;
}

/* Takes the caller's socket if its greeting is good. */
static vl_status admit(meeting *m, caller *from, vl_error *err)
{
    const greeting *hello = &from->greeting;
    if (CRYPTO_memcmp(hello->password, m->invitation.password, SECRET_BYTES) != 0)
        return VL_OK;
    if (hello->size != m->launch->size || hello->rank < 1 || hello->rank >= hello->size ||
        hello->channel < 0 || hello->channel >= VL_CHANNELS)
        return vl_fail(err, VL_USAGE, "rank 0 was started as one of %d ranks, but rank %d as one of %d",
                       m->launch->size, hello->rank, hello->size);
    if (m->processes[hello->rank] && m->processes[hello->rank] != hello->process)
        return vl_fail(err, VL_USAGE, "two processes were started as rank %d", hello->rank);
    m->processes[hello->rank] = hello->process;
    if (!vl_link_send(from->socket, m->invitation.answer, SECRET_BYTES))
        return VL_OK;
    int *place = &m->links[hello->rank].sockets[hello->channel];
    if (*place >= 0)
        close(*place);
    else
        m->missing--;
    *place = from->socket;
    from->socket = -1;
    return VL_OK;
}

static void drop_caller(meeting *m, size_t index)
{
    if (m->callers.items[index].socket >= 0)
        close(m->callers.items[index].socket);
    m->callers.count--;
    memmove(&m->callers.items[index], &m->callers.items[index + 1],
            (m->callers.count - index) * sizeof(caller));
}

/* Never waits for a caller, so that a silent one delays nobody. */
static vl_status hear_callers(meeting *m, int listener, vl_error *err)
{
    for (int socket; (socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        if (m->callers.count >= (size_t)m->missing + SPARE_CALLERS)
            drop_caller(m, 0);
        VL_PUSH(&m->callers, (caller){.socket = socket});
    }
    if (errno == EMFILE)
        return vl_fail(err, VL_FAILED, "rank 0 needs two open files for each rank; raise `ulimit -n`");
    for (size_t i = m->callers.count; i-- > 0;) {
        caller *from = &m->callers.items[i];
        ssize_t count = recv(from->socket, (char *)&from->greeting + from->received,
                             sizeof(greeting) - from->received, MSG_DONTWAIT);
        bool gone = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
        from->received += (size_t)VL_MAX(count, 0);
        if (from->received == sizeof(greeting))
            VL_TRY(admit(m, from, err));
        if (gone || from->received == sizeof(greeting))
            drop_caller(m, i);
    }
    return VL_OK;
}

static vl_status name_the_missing(const meeting *m, vl_error *err)
{
    int rank = 1;
    while (m->links[rank].sockets[VL_DATA_CHANNEL] >= 0 && m->links[rank].sockets[VL_WATCH_CHANNEL] >= 0)
        rank++;
    return vl_fail(
        err, VL_FAILED,
        "rank %d of %d did not join within %s (%d are missing); every rank must run, see the folder %s "
        "and reach %s",
        rank, m->launch->size, vl_duration(m->timeout_seconds).text,
        (int)vl_divide_up(m->missing, VL_CHANNELS), m->folder, m->invitation.host);
}

static vl_status host_meeting(meeting *m, vl_error *err)
{
    int listener = open_listener(is_on_one_node(m->launch), &m->invitation.port);
    if (listener < 0)
        return vl_fail(err, VL_IO, "cannot listen for the other ranks: %s", strerror(errno));
    m->missing = (m->launch->size - 1) * VL_CHANNELS;
    m->processes = vl_allocate((size_t)m->launch->size, sizeof *m->processes);
    vl_status status = write_invitation(m, err);
    while (status == VL_OK && m->missing > 0) {
        poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, m->callers.count ? 2 : 100);
        status = seconds_left(m) > 0 ? hear_callers(m, listener, err) : name_the_missing(m, err);
    }
    unlink(m->path);
    close(listener);
    while (m->callers.count > 0)
        drop_caller(m, m->callers.count - 1);
    free(m->callers.items);
    free(m->processes);
    /* A rank that has died since it came is named by the watch. */
    for (int rank = 1; status == VL_OK && rank < m->launch->size; rank++)
        vl_link_send(m->links[rank].sockets[VL_DATA_CHANNEL], "!", 1);
    return status;
}

static vl_status read_invitation(meeting *m, vl_error *err)
{
    /* Listing the folder makes NFS forget that the file was absent. */
    vl_strings names = {0};
    vl_folder_list(m->folder, &names, err);
    vl_strings_free(&names);

    vl_buffer content = {0};
    vl_status status = vl_file_read(m->path, sizeof m->invitation, &content, err);
    if (status == VL_OK && content.size == sizeof m->invitation)
        memcpy(&m->invitation, content.data, content.size);
    if (status == VL_OK && (content.size != sizeof m->invitation || m->invitation.version != VERSION))
        status = vl_fail(err, VL_FAILED, "%s: not written by this version of vltune", m->path);
    m->invitation.host[sizeof m->invitation.host - 1] = '\0';
    vl_buffer_free(&content);
    return status == VL_OK ? VL_OK : vl_error_advise(err, "all ranks must see the same folder %s", m->folder);
}

static bool greet(const meeting *m, int socket, const greeting *hello)
{
    uint8_t answer[SECRET_BYTES];
    return vl_link_send(socket, hello, sizeof *hello) && vl_link_receive(socket, answer, sizeof answer) &&
           memcmp(answer, m->invitation.answer, sizeof answer) == 0;
}

static vl_status call(meeting *m, const greeting *hello, vl_error *err)
{
    bool named = m->launch->address[0] && !is_on_one_node(m->launch);
    const char *host = named ? m->launch->address : m->invitation.host;
    char port[16];
    snprintf(port, sizeof port, "%" PRIu32, m->invitation.port);
    struct addrinfo *found;
    int fault = getaddrinfo(host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (fault)
        return vl_fail(err, VL_IO, "%s: %s; set MASTER_ADDR to rank 0's node", host, gai_strerror(fault));
    int *place = &m->links[0].sockets[hello->channel];
    for (const struct addrinfo *at = found; at && *place < 0; at = at->ai_next) {
        int attempt = socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (attempt < 0)
            continue;
        vl_link_tune(attempt, GREETING_SECONDS);
        if (connect(attempt, at->ai_addr, at->ai_addrlen) == 0 && greet(m, attempt, hello))
            *place = attempt;
        else
            close(attempt);
    }
    freeaddrinfo(found);
    return *place >= 0 ? VL_OK : vl_fail(err, VL_IO, "it does not answer at %s, port %s", host, port);
}

static vl_status try_to_join(meeting *m, greeting *hello, vl_error *err)
{
    vl_link_close(&m->links[0]);
    VL_TRY(read_invitation(m, err));
    memcpy(hello->password, m->invitation.password, SECRET_BYTES);
    for (hello->channel = 0; hello->channel < VL_CHANNELS; hello->channel++)
        VL_TRY(call(m, hello, err));
    return VL_OK;
}

static vl_status join_meeting(meeting *m, vl_error *err)
{
    greeting hello = {.rank = m->launch->rank, .size = m->launch->size};
    VL_ASSERT(getentropy(&hello.process, sizeof hello.process) == 0);
    hello.process |= 1;
    /* The file may be absent, half written, or left by a launch that was killed. */
    for (bool noticed = false; try_to_join(m, &hello, err) != VL_OK; vl_sleep_ms(noticed ? 500 : 20)) {
        if (seconds_left(m) <= 0)
            return vl_error_locate(err, "rank %d did not find rank 0 within %s", hello.rank,
                                   vl_duration(m->timeout_seconds).text);
        if (!noticed && vl_seconds() - m->started > NOTICE_SECONDS) {
            vl_log("rank %d waits for rank 0: %s", hello.rank, err->message);
            noticed = true;
        }
    }
    char go;
    vl_link_tune(m->links[0].sockets[VL_DATA_CHANNEL], (int)m->timeout_seconds + GREETING_SECONDS);
    if (!vl_link_receive(m->links[0].sockets[VL_DATA_CHANNEL], &go, 1))
        return vl_fail(err, VL_FAILED, "rank 0 ended or fell silent before all %d ranks had joined",
                       hello.size);
    return VL_OK;
}

vl_status vl_rendezvous(const vl_launch *launch, const char *folder, double timeout_seconds, vl_link *links,
                        vl_error *err)
{
    meeting m = {.launch = launch,
                 .folder = folder,
                 .started = vl_seconds(),
                 .timeout_seconds = timeout_seconds,
                 .links = links};
    m.path = vl_format("%s/.ranks-%016" PRIx64, folder, XXH3_64bits(launch->job, strlen(launch->job)));
    vl_status status = launch->rank == 0 ? host_meeting(&m, err) : join_meeting(&m, err);
    free(m.path);
    return status;
}

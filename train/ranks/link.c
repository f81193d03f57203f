#include "train/ranks/link.h"

#include "shared/base/memory.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

bool vl_link_send(int socket, const void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = send(socket, (const char *)bytes + done, size - done, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR)
            return false;
        done += (size_t)VL_MAX(count, 0);
    }
    return true;
}

bool vl_link_receive(int socket, void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = recv(socket, (char *)bytes + done, size - done, 0);
        if (count == 0 || (count < 0 && errno != EINTR))
            return false;
        done += (size_t)VL_MAX(count, 0);
    }
    return true;
}

void vl_link_tune(int socket, int seconds)
{
    int on = 1;
    struct timeval limit = {.tv_sec = seconds};
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

void vl_link_await_end(int socket)
{
    int on = 1, probe_seconds = 10;
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &probe_seconds, sizeof probe_seconds);
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPINTVL, &probe_seconds, sizeof probe_seconds);
    for (char ignored; vl_link_receive(socket, &ignored, 1);)
        continue;
}

void vl_link_close(vl_link *link)
{
    for (int channel = 0; channel < VL_CHANNELS; channel++) {
        if (link->sockets[channel] >= 0)
            close(link->sockets[channel]);
        link->sockets[channel] = -1;
    }
}

#include "prep/serve/listener.h"

#include "shared/base/log.h"
#include "shared/base/pool.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The frames of a request in ZeroMQ's authentication protocol, ZAP. */
enum { ZAP_VERSION, ZAP_ID, ZAP_DOMAIN, ZAP_ADDRESS, ZAP_IDENTITY, ZAP_MECHANISM, ZAP_KEY, ZAP_FRAMES };
enum { CPUS_PER_SENDER = 4 };
static const char zap_endpoint[] = "inproc://zeromq.zap.01";
static const double warning_period_seconds = 10;

/* CURVE alone admits whoever knows the host's public key, so the gate must stand before the socket is bound.
 */
static vl_status open_gate(const char *folder, vl_listener *listener, vl_error *err)
{
    VL_TRY(vl_keys_read_for_host(folder, &listener->keys, err));
    VL_TRY(
        vl_socket_open(listener->context, ZMQ_REP, zap_endpoint, VL_MAX_REQUEST_BYTES, &listener->gate, err));
    VL_ASSERT(zmq_bind(listener->gate, zap_endpoint) == 0);
    vl_socket_set(listener->socket, ZMQ_CURVE_SERVER, 1);
    vl_socket_set_text(listener->socket, ZMQ_CURVE_SECRETKEY, listener->keys.secret.text);
    vl_socket_set_text(listener->socket, ZMQ_ZAP_DOMAIN, "vltune");
    return VL_OK;
}

static vl_status bind_to(const char *endpoint, const vl_service_options *options, vl_listener *listener,
                         vl_error *err)
{
    listener->context = vl_context_open(vl_cpu_count() / CPUS_PER_SENDER);
    VL_TRY(vl_socket_open(listener->context, ZMQ_ROUTER, endpoint, VL_MAX_REQUEST_BYTES, &listener->socket,
                          err));
    /* A send to a lost peer must fail, so that its other requests can be dropped. */
    vl_socket_set(listener->socket, ZMQ_ROUTER_MANDATORY, 1);
    vl_socket_set(listener->socket, ZMQ_SNDHWM, 4 * VL_MAX_UNANSWERED);
    vl_socket_set(listener->socket, ZMQ_RCVHWM, VL_MAX_UNANSWERED);
    if (options->parent_fd < 0)
        VL_TRY(vl_intake_open(&listener->intake, listener->context, listener->socket, err));
    if (options->keys)
        VL_TRY(open_gate(options->keys, listener, err));
    /* An abstract socket has no file whose permissions would keep other users out. */
    uid_t user = geteuid();
    if (vl_starts_with(endpoint, "ipc://@") &&
        zmq_setsockopt(listener->socket, ZMQ_IPC_FILTER_UID, &user, sizeof user) != 0)
        return vl_fail(err, VL_FAILED, "%s: this libzmq cannot keep other users from the socket", endpoint);
    if (zmq_bind(listener->socket, endpoint) != 0)
        return vl_fail(err, VL_FAILED,
                       "%s: cannot listen: %s; --bind takes a free port on one of this host's IP addresses",
                       endpoint, zmq_strerror(errno));
    size_t size = sizeof listener->address;
    zmq_getsockopt(listener->socket, ZMQ_LAST_ENDPOINT, listener->address, &size);
    return VL_OK;
}

vl_status vl_listener_open(const vl_service_options *options, vl_listener *listener, vl_error *err)
{
    *listener = (vl_listener){0};
    char *endpoint;
    VL_TRY(vl_endpoint_read(options->bind, options, &endpoint, err));
    vl_status status = bind_to(endpoint, options, listener, err);
    free(endpoint);
    return status;
}

static bool is_allowed(vl_listener *listener, const vl_message *request)
{
    if (request->count != ZAP_FRAMES || request->items[ZAP_KEY].size != VL_KEY_BYTES)
        return false;
    vl_key key;
    zmq_z85_encode(key.text, request->items[ZAP_KEY].data, VL_KEY_BYTES);
    if (vl_strings_find(&listener->keys.allowed, key.text) >= 0)
        return true;
    if (vl_seconds() >= listener->next_warning) {
        vl_frame address = request->items[ZAP_ADDRESS];
        vl_warn("refused a client at %.*s: allowed_clients lacks its key %s", (int)address.size,
                (const char *)address.data, key.text);
        listener->next_warning = vl_seconds() + warning_period_seconds;
    }
    return false;
}

void vl_listener_admit(vl_listener *listener)
{
    for (vl_message request = {0};
         listener->gate && vl_socket_receive(listener->gate, ZAP_FRAMES + 1, &request);) {
        VL_ASSERT(request.count > ZAP_ID);
        const char *code = is_allowed(listener, &request) ? "200" : "400";
        vl_frame reply[] = {request.items[ZAP_VERSION], request.items[ZAP_ID], {code, 3}, {""}, {""}, {""}};
        for (size_t i = 0; i < VL_COUNT(reply); i++)
            vl_socket_send(listener->gate, reply[i], i + 1 < VL_COUNT(reply));
        vl_message_free(&request);
    }
}

void vl_listener_close(vl_listener *listener)
{
    vl_intake_close(&listener->intake);
    if (listener->socket)
        zmq_close(listener->socket);
    if (listener->gate)
        zmq_close(listener->gate);
    vl_context_close(listener->context);
    vl_strings_free(&listener->keys.allowed);
    *listener = (vl_listener){0};
}

/* Listeners, closes and failures. */

#include "harness.h"

#include <netinet/in.h>

static ucp_conn_request_h caller;
static ucs_status_t status;
static ucp_listener_h listener;
static struct sockaddr_in server;

static void on_call(ucp_conn_request_h request, void *argument) {
    caller = request;
}

static ucs_status_t listen_at(struct sockaddr_in *address, ucp_listener_h *out) {
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(void *)address, sizeof *address}, .conn_handler = {on_call}};
    return ucp_listener_create(worker, &params, out);
}

/* The first side listens, and both learn where. */
static void start_listening(void) {
    ucp_listener_attr_t attributes = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    if (first) {
        OK(listen_at(&(struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}}, &listener));
        OK(ucp_listener_query(listener, &attributes));
    }
    void *theirs = exchange(&attributes.sockaddr, sizeof server);
    memcpy(&server, first ? &attributes.sockaddr : theirs, sizeof server);
}

static ucp_ep_h call(void) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                              .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER, .sockaddr = {(void *)&server, sizeof server}};
    return new_ep(worker, params, &status);
}

/* The caller sends before it is accepted, and its close is the other's error. */
static void converse(int on_another_worker) {
    char word[6] = "";
    start_listening();
    if (!first) {
        ucp_ep_h ep = call();
        DONE(ucp_tag_send_nbx(ep, "hello", 5, 1, &PLAIN));
        DONE(ucp_tag_recv_nbx(worker, word, 5, 2, -1, &PLAIN));
        CHECK(!strcmp(word, "again"));
        DONE(ucp_ep_close_nbx(ep, &PLAIN));
        return;
    }
    UNTIL(caller);
    ucp_worker_h owner = on_another_worker ? new_worker() : worker;
    ucp_ep_h ep = new_ep(owner, (ucp_ep_params_t){UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = caller}, &status);
    void *requests[] = {ucp_tag_recv_nbx(owner, word, 5, 1, -1, &PLAIN), ucp_tag_send_nbx(ep, "again", 5, 2, &PLAIN)};
    UNTIL((ucp_worker_progress(owner), status));
    CHECK(status == UCS_ERR_CONNECTION_RESET && !strcmp(word, "hello"));
    DONE(requests[0]);
    DONE(requests[1]);
    finish(ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FORCE));
    ucp_listener_destroy(listener);
    if (on_another_worker) ucp_worker_destroy(owner);
}

CASE(a_listener_accepts_on_its_own_worker) {
    converse(0);
}

CASE(a_listener_accepts_on_another_worker) {
    converse(1);
}

CASE(a_caller_learns_that_it_was_rejected_or_that_nobody_listens) {
    start_listening();
    ucp_listener_h second;
    if (first) {
        CHECK(listen_at(&server, &second) == UCS_ERR_BUSY);
        UNTIL(caller);
        OK(ucp_listener_reject(listener, caller));
    } else {
        CHECK(finish(ucp_tag_send_nbx(call(), "x", 1, 1, &PLAIN)) == UCS_ERR_REJECTED);
        UNTIL(status);
        CHECK(status == UCS_ERR_REJECTED);
    }
    meet();
    if (first) ucp_listener_destroy(listener);
    meet();
    status = UCS_OK;
    call();
    UNTIL(status);
    CHECK(status == UCS_ERR_NOT_CONNECTED);
}

CASE(a_peers_death_fails_what_waits_for_it) {
    char byte;
    size_t length;
    DONE(ucp_ep_flush_nbx(peer, &PLAIN));
    meet();
    if (!first) pause();
    void *requests[] = {ucp_tag_send_sync_nbx(peer, "x", 1, 1, &PLAIN),
                        ucp_stream_recv_nbx(peer, &byte, 1, &length, &PLAIN)};
    kill(twin, SIGKILL);
    twin = 0;
    UNTIL(peer_status);
    CHECK(peer_status == UCS_ERR_CONNECTION_RESET);
    CHECK(UCS_STATUS_IS_ERR(finish(requests[0])) && UCS_STATUS_IS_ERR(finish(requests[1])));
    CHECK(UCS_STATUS_IS_ERR(finish(ucp_tag_send_nbx(peer, "x", 1, 1, &PLAIN))));
}

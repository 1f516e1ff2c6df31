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

/* The first side opens a listener, and both sides learn its address. */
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

/* The client sends before it is accepted, and its close reaches the server's error handler. */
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

enum { LARGE = 1 << 20 };

static ucp_ep_h connect_by_listener(void) {
    start_listening();
    if (first) UNTIL(caller);
    ucp_ep_params_t to_caller = {UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = caller};
    ucp_ep_h ep = first ? new_ep(worker, to_caller, &status) : call();
    meet();
    return ep;
}

/* The receive comes later than any timeout in the library. */
static void close_before_the_receive(ucp_ep_h ep) {
    char *bytes = pattern(first, LARGE);
    if (first) {
        progress_for(3.5);
        DONE(ucp_tag_recv_nbx(worker, bytes, LARGE, 1, -1, &PLAIN));
        CHECK(holds(bytes, 0, LARGE));
        return;
    }
    void *send = ucp_tag_send_nbx(ep, bytes, LARGE, 1, &PLAIN);
    DONE(ucp_ep_close_nbx(ep, &PLAIN));
    OK(ucp_request_check_status(send));
}

CASE(a_close_waits_for_a_late_receive) {
    close_before_the_receive(peer);
    if (!first) peer = NULL;
}

CASE(a_clients_close_waits_for_a_late_receive) {
    close_before_the_receive(connect_by_listener());
}

static void close_with_a_send_that_nobody_receives(ucp_ep_h ep) {
    ucp_request_free(ucp_tag_send_nbx(ep, pattern(1, LARGE), LARGE, 1, &PLAIN));
    DONE(ucp_ep_close_nbx(ep, &PLAIN));
}

CASE(two_closes_do_not_wait_for_each_others_receives) {
    close_with_a_send_that_nobody_receives(peer);
    peer = NULL;
}

CASE(a_client_and_a_server_do_not_wait_for_each_others_receives) {
    close_with_a_send_that_nobody_receives(connect_by_listener());
}

CASE(a_send_outlives_its_close_for_a_receiver_that_has_closed_too) {
    char *bytes = pattern(first, LARGE);
    DONE(ucp_ep_flush_nbx(peer, &PLAIN));
    meet();
    if (!first) ucp_request_free(ucp_tag_send_nbx(peer, bytes, LARGE, 1, &PLAIN));
    DONE(ucp_ep_close_nbx(peer, &PLAIN));
    peer = NULL;
    meet();
    if (first) {
        progress_for(0.3);
        DONE(ucp_tag_recv_nbx(worker, bytes, LARGE, 1, -1, &PLAIN));
        CHECK(holds(bytes, 0, LARGE));
    } else {
        ucp_worker_destroy(worker);
        worker = new_worker();
    }
}

CASE(each_client_has_a_port_of_its_own) {
    in_port_t ports[2];
    start_listening();
    for (int i = 0; i < 2; i++) {
        ucp_conn_request_attr_t theirs = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
        if (first) {
            UNTIL(caller);
            OK(ucp_conn_request_query(caller, &theirs));
            OK(ucp_listener_reject(listener, caller));
            caller = NULL;
        } else {
            call();
        }
        ports[i] = ((struct sockaddr_in *)&theirs.client_address)->sin_port;
        meet();
    }
    if (first) CHECK(ports[0] && ports[1] && ports[0] != ports[1]);
}

static void stop_twin(void) {
    DONE(ucp_ep_flush_nbx(peer, &PLAIN));
    meet();
    if (first) kill(twin, SIGSTOP), waitpid(twin, NULL, WUNTRACED);
}

CASE(messages_wait_at_fences_without_holding_their_caller) {
    uint64_t word = 0, seen;
    struct window window = open_window(&word, 8, UCS_MEMORY_TYPE_HOST);
    stop_twin();
    for (uint64_t round = 1; round <= 3; round++) {
        if (first) {
            OK(ucp_atomic_post(peer, UCP_ATOMIC_POST_OP_ADD, 1, 8, window.theirs, window.key));
            OK(ucp_worker_fence(worker));
            ucp_request_free(ucp_tag_send_nbx(peer, &"?123"[round], 1, 1, &PLAIN));
        } else {
            DONE(ucp_tag_recv_nbx(worker, &seen, 1, 1, -1, &PLAIN));
            CHECK((char)seen == '0' + round && __atomic_load_n(&word, __ATOMIC_ACQUIRE) >= round);
        }
    }
    if (first) kill(twin, SIGCONT);
    close_window(window);
}

CASE(a_forced_close_finishes_while_an_idle_peer_stays_stopped) {
    stop_twin();
    if (!first) return;
    void *send = ucp_tag_send_nbx(peer, pattern(1, LARGE), LARGE, 1, &PLAIN);
    DONE(ucp_ep_close_nb(peer, UCP_EP_CLOSE_MODE_FORCE));
    peer = NULL;
    CHECK(finish(send) == UCS_ERR_CANCELED);
    kill(twin, SIGCONT);
}

/* Through shared memory a stopped peer could read the buffer when it resumes, until the connection itself has closed. */
CASE(a_forced_close_outlasts_a_stopped_peer_only_if_that_can_reach_the_buffer) {
    stop_twin();
    if (!first) return;
    void *send = ucp_tag_send_nbx(peer, pattern(1, LARGE), LARGE, 1, &PLAIN);
    void *close = ucp_ep_close_nb(peer, UCP_EP_CLOSE_MODE_FORCE);
    peer = NULL;
    if (over_tcp()) UNTIL(ucp_request_check_status(close) != UCS_INPROGRESS);
    else CHECK((progress(), ucp_request_check_status(send)) == UCS_INPROGRESS);
    kill(twin, SIGCONT);
    DONE(close);
    CHECK(finish(send) == UCS_ERR_CANCELED);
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

CASE(the_error_handler_has_run_when_a_send_fails_by_a_peers_death) {
    DONE(ucp_ep_flush_nbx(peer, &PLAIN));
    meet();
    if (!first) pause();
    void *send = ucp_tag_send_sync_nbx(peer, "x", 1, 1, &PLAIN);
    kill(twin, SIGKILL);
    twin = 0;
    CHECK(finish(send) == UCS_ERR_CONNECTION_RESET);
    CHECK(peer_status == UCS_ERR_CONNECTION_RESET);
}

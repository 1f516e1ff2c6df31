/* Endpoints that are made from addresses: when they connect, what they give back, and how they hear of failures. */

#include "harness.h"

#include <sys/resource.h>

/* Counts once both sides have, so that neither sees the other's next step. */
static int count_descriptors_together(void) {
    int count = count_descriptors();
    meet_idly();
    return count;
}

static void await_descriptors(int count) {
    UNTIL(count_descriptors() <= count);
}

static void limit_descriptors(rlim_t limit) {
    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, limit}));
}

static ucp_ep_h plain_ep(ucp_ep_params_t params) {
    ucp_ep_h made;
    OK(ucp_ep_create(worker, &params, &made));
    return made;
}

static void send_number(ucp_ep_h ep, int number) {
    DONE(ucp_tag_send_nbx(ep, &number, sizeof number, 1, &PLAIN));
}

static int receive_number(void) {
    int number;
    DONE(ucp_tag_recv_nbx(worker, &number, sizeof number, 1, -1, &PLAIN));
    return number;
}

static void close_peer(void) {
    DONE(ucp_ep_close_nbx(peer, &PLAIN));
    peer = NULL;
}

CASE(unused_endpoints_take_no_descriptors) {
    static ucp_ep_h eps[3000];
    limit_descriptors(1024);
    int before = count_descriptors_together();
    for (int i = 0; i < 3000; i++) eps[i] = plain_ep(to_twin);
    OK(ucp_worker_flush(worker));
    /* Checking that the other worker lives takes a descriptor on each side for a moment. */
    await_descriptors(before);
    meet_idly();
    for (int i = 0; i < 3000; i += 100) send_number(eps[i], i);
    for (int i = 0; i < 3000; i += 100) CHECK(receive_number() == i);
    for (int i = 0; i < 3000; i++) DONE(ucp_ep_close_nbx(eps[i], &PLAIN));
    await_descriptors(before);
}

CASE(a_connection_closes_once_neither_side_uses_it) {
    int before = count_descriptors_together();
    send_number(peer, 1);
    CHECK(receive_number() == 1);
    if (first) close_peer();
    meet();
    if (first) CHECK(receive_number() == 2);
    else send_number(peer, 2), close_peer();
    await_descriptors(before);
    OK(peer_status);
}

CASE(endpoints_that_come_and_go_lose_nothing) {
    long sum = 0;
    for (int i = 0; i < 200; i++) {
        ucp_ep_h ep = plain_ep(to_twin);
        send_number(ep, i);
        DONE(ucp_ep_close_nbx(ep, &PLAIN));
    }
    for (int i = 0; i < 200; i++) sum += receive_number();
    CHECK(sum == 199 * 200 / 2);
    OK(peer_status);
}

static ucp_ep_h asker;

static ucs_status_t note_asker(void *argument, const void *header, size_t header_length, void *data, size_t length,
                               const ucp_am_recv_param_t *details) {
    asker = details->reply_ep;
    return UCS_OK;
}

CASE(a_reply_endpoint_gives_its_connection_back_and_still_works) {
    int before = count_descriptors_together();
    ucp_am_handler_param_t handler = {UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = note_asker};
    OK(ucp_worker_set_am_recv_handler(worker, &handler));
    if (first) {
        close_peer();
        UNTIL(asker);
        send_number(asker, 1);
    } else {
        ucp_request_param_t params = {UCP_OP_ATTR_FIELD_FLAGS, UCP_AM_SEND_FLAG_REPLY};
        DONE(ucp_am_send_nbx(peer, 0, NULL, 0, NULL, 0, &params));
        CHECK(receive_number() == 1);
        close_peer();
    }
    await_descriptors(before);
    meet();
    if (first) send_number(asker, 2);
    else CHECK(receive_number() == 2);
}

static void read_hello(void) {
    char word[6] = "";
    size_t length;
    DONE(ucp_stream_recv_nbx(peer, word, 5, &length, &PLAIN));
    CHECK(!strcmp(word, "hello"));
}

CASE(a_stream_can_be_read_after_its_writer_has_closed) {
    if (!first) {
        DONE(ucp_stream_send_nbx(peer, "hello", 5, &PLAIN));
        close_peer();
    }
    meet();
    progress_for(0.1);
    if (first) read_hello();
}

CASE(a_stream_can_be_read_after_its_writer_has_exited) {
    meet_idly();
    if (!first) {
        DONE(ucp_stream_send_nbx(peer, "hello", 5, &PLAIN));
        close_peer();
        _exit(0);
    }
    waitpid(twin, NULL, 0);
    twin = 0;
    read_hello();
}

CASE(the_address_of_a_dead_worker_is_refused_at_once_on_one_host) {
    meet();
    if (!first) _exit(0);
    waitpid(twin, NULL, 0);
    twin = 0;
    close_peer();
    ucp_ep_h ep;
    ucs_status_t status = ucp_ep_create(worker, &to_twin, &ep);
    if (over_tcp()) CHECK(finish(ucp_ep_flush_nbx(ep, &PLAIN)) == UCS_ERR_ENDPOINT_TIMEOUT);
    else CHECK(status == UCS_ERR_UNREACHABLE);
}

CASE(an_unused_endpoint_hears_of_its_peers_death_while_it_sleeps) {
    meet();
    if (!first) pause();
    kill(twin, SIGKILL);
    twin = 0;
    while (!peer_status)
        if (!ucp_worker_progress(worker)) OK(ucp_worker_wait(worker));
    CHECK(peer_status == UCS_ERR_ENDPOINT_TIMEOUT || peer_status == UCS_ERR_CONNECTION_RESET);
}

CASE(a_forced_close_disturbs_no_other_endpoint) {
    ucs_status_t second_status = UCS_OK;
    ucp_ep_h second = new_ep(worker, to_twin, &second_status);
    send_number(second, 1);
    CHECK(receive_number() == 1);
    meet();
    if (first) DONE(ucp_ep_close_nb(second, UCP_EP_CLOSE_MODE_FORCE));
    meet();
    send_number(first ? peer : second, 2);
    CHECK(receive_number() == 2);
    CHECK(peer_status == UCS_OK && second_status == UCS_OK);
}

CASE(a_forced_close_to_a_stopped_peer_finishes_beside_an_idle_endpoint) {
    ucs_status_t status = UCS_OK;
    if (first) send_number(peer, 1);
    else CHECK(receive_number() == 1);
    meet();
    if (!first) {
        CHECK(receive_number() == 2);
        return;
    }
    ucp_ep_h second = new_ep(worker, to_twin, &status);
    kill(twin, SIGSTOP), waitpid(twin, NULL, WUNTRACED);
    void *send = ucp_tag_send_nbx(second, pattern(1, 1 << 20), 1 << 20, 9, &PLAIN);
    DONE(ucp_ep_close_nb(second, UCP_EP_CLOSE_MODE_FORCE));
    CHECK(finish(send) == UCS_ERR_CANCELED);
    kill(twin, SIGCONT);
    send_number(peer, 2);
    OK(peer_status);
}

enum { CROWD = 64 };

/* The second side has more workers than the first has descriptors for. Each answers the first's message, twice over. */
CASE(a_worker_talks_to_more_peers_than_it_has_descriptors_for) {
    ucp_worker_h workers[CROWD];
    ucp_ep_h eps[CROWD];
    struct rlimit own;
    getrlimit(RLIMIT_NOFILE, &own);
    limit_descriptors(first ? 2 * CROWD : own.rlim_max);
    for (int i = 0; i < CROWD; i++) {
        ucp_address_t *address = (void *)"";
        size_t length = 1;
        if (!first) OK(ucp_worker_get_address(workers[i] = new_worker(), &address, &length));
        ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = exchange(address, length)};
        OK(ucp_ep_create(first ? worker : workers[i], first ? &params : &to_twin, &eps[i]));
    }
    if (first) {
        for (int round = 0; round < 2; round++) {
            for (int i = 0; i < CROWD; i++) ucp_request_free(ucp_tag_send_nbx(eps[i], "", 0, 1, &PLAIN));
            for (int i = 0; i < CROWD; i++) DONE(ucp_tag_recv_nbx(worker, NULL, 0, 1, -1, &PLAIN));
        }
        return;
    }
    for (int i = 0; !poll(&(struct pollfd){line, POLLIN}, 1, 0); i = (i + 1) % CROWD) {
        ucp_tag_recv_info_t info;
        ucp_worker_progress(workers[i]);
        if (!ucp_tag_probe_nb(workers[i], 1, -1, 0, &info)) continue;
        CHECK(!ucp_tag_recv_nbx(workers[i], NULL, 0, 1, -1, &PLAIN));
        ucp_request_free(ucp_tag_send_nbx(eps[i], "", 0, 1, &PLAIN));
    }
}

/* An MPI window gives every endpoint a key. The second round goes through new connections, with the same keys. */
CASE(a_worker_puts_to_more_peers_than_it_has_descriptors_for) {
    static int words[2][CROWD];
    ucp_ep_h eps[CROWD];
    ucp_rkey_h keys[CROWD];
    ucp_mem_h memory;
    void *packed;
    size_t length;
    ucp_mem_map_params_t mapping = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, words, sizeof words};
    OK(ucp_mem_map(context, &mapping, &memory));
    OK(ucp_rkey_pack(context, memory, &packed, &length));
    packed = exchange(packed, length);
    struct rlimit own;
    getrlimit(RLIMIT_NOFILE, &own);
    limit_descriptors(first ? 2 * CROWD : own.rlim_max);
    for (int i = 0; i < CROWD; i++) {
        ucp_address_t *address = (void *)"";
        length = 1;
        if (!first) OK(ucp_worker_get_address(new_worker(), &address, &length));
        ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = exchange(address, length)};
        if (first) OK(ucp_ep_rkey_unpack(eps[i] = plain_ep(params), packed, &keys[i]));
    }
    for (int round = 0; first && round < 2; round++) {
        for (int i = 0; i < CROWD; i++) {
            int *word = &words[round][i];
            *word = i + 1;
            CHECK(!UCS_STATUS_IS_ERR(ucp_put_nbi(eps[i], word, sizeof *word, (uintptr_t)word, keys[i])));
        }
        OK(ucp_worker_flush(worker));
    }
    meet();
    for (int i = 0; i < CROWD; i++) CHECK(words[0][i] == i + 1 && words[1][i] == i + 1);
}

CASE(a_first_send_waits_for_a_stopped_peer_past_the_connect_timeout) {
    meet();
    if (!first) {
        CHECK(receive_number() == 7);
        return;
    }
    kill(twin, SIGSTOP), waitpid(twin, NULL, WUNTRACED);
    setenv("MEMFERRY_CONNECT_TIMEOUT", "100ms", 1);
    ucp_worker_destroy(worker);
    worker = new_worker();
    peer = plain_ep(to_twin);
    void *send = ucp_tag_send_nbx(peer, &(int){7}, sizeof(int), 1, &PLAIN);
    progress_for(0.7);
    kill(twin, SIGCONT);
    DONE(send);
}

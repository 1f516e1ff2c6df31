/* As on UCX, a program that is waiting takes in any amount of data that it has not asked for. */

#include "harness.h"

enum { SMALL = 1000, MEDIUM = 100000, LAST = 99 };

__attribute__((constructor)) static void shrink_the_budget(void) {
    setenv("MEMFERRY_RECEIVE_BUDGET", "256K", 1);
}

static void wait_for_last_message(int may_sleep) {
    void *request = ucp_tag_recv_nbx(worker, NULL, 0, LAST, -1, &PLAIN);
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
        if (!ucp_worker_progress(worker) && may_sleep) OK(ucp_worker_wait(worker));
    DONE(request);
}

static void send_many_budgets_before_the_awaited_message(int may_sleep) {
    static const ucp_request_param_t BLOCKING = {.op_attr_mask = UCP_OP_ATTR_FLAG_FAST_CMPL};
    enum { COUNT = 3000 };
    char *bytes = malloc(MEDIUM);
    /* The receiver computes for a while, so that the sender first runs out of budget. */
    if (!first) usleep(100000);
    if (!first) wait_for_last_message(may_sleep);
    for (int index = 0; index < COUNT; index++) {
        size_t length = index % 500 == 499 ? MEDIUM : index < 1500 ? 0 : SMALL;
        if (first) {
            char *message = pattern(index, length);
            DONE(ucp_tag_send_nbx(peer, message, length, 1, &BLOCKING));
            free(message);
        } else {
            DONE(ucp_tag_recv_nbx(worker, bytes, length, 1, -1, &PLAIN));
            CHECK(holds(bytes, index, length));
        }
    }
    if (first) DONE(ucp_tag_send_nbx(peer, NULL, 0, LAST, &PLAIN));
}

CASE(a_polling_program_takes_in_more_than_its_budget) {
    send_many_budgets_before_the_awaited_message(0);
}

CASE(a_sleeping_program_takes_in_more_than_its_budget) {
    send_many_budgets_before_the_awaited_message(1);
}

CASE(a_computing_program_holds_its_sender_back) {
    char *bytes = pattern(1, SMALL);
    void *request = NULL;
    DONE(ucp_ep_flush_nbx(peer, &PLAIN));
    meet();
    meet_idly();
    if (first) {
        for (int count = 0; count < 300; count++) {
            if (request) ucp_request_free(request);
            request = ucp_tag_send_nbx(peer, bytes, SMALL, 1, &PLAIN);
        }
        progress_for(0.3);
        CHECK(UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS);
    }
    meet_idly();
    if (first) DONE(request);
    meet();
}

CASE(a_waiting_program_takes_in_a_stream_of_any_length) {
    enum { WRITE = 48 << 20, WRITES = 7 };
    char *bytes = pattern(1, WRITE);
    size_t length;
    if (!first) wait_for_last_message(1);
    for (int index = 0; index < WRITES; index++) {
        if (first) {
            DONE(ucp_stream_send_nbx(peer, bytes, WRITE, &PLAIN));
        } else {
            ucp_request_param_t whole = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
            DONE(ucp_stream_recv_nbx(peer, memset(bytes, 0, WRITE), WRITE, &length, &whole));
            CHECK(bytes[WRITE - 1] == byte_at(1, WRITE - 1));
        }
    }
    if (first) DONE(ucp_tag_send_nbx(peer, NULL, 0, LAST, &PLAIN));
}

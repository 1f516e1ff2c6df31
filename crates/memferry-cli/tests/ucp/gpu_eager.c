/* Small sends from GPU memory complete before they are received. Both sides send first, so otherwise each case hangs. */

#include "harness.h"

enum { LIMIT = 8 << 10, SIZE = 2 * LIMIT };

/* The peer's puts and gets are how a case reaches GPU memory. */
static void fill(struct window window, int seed) {
    meet();
    DONE(ucp_put_nbx(peer, pattern(seed, SIZE), SIZE, window.theirs, window.key, &PLAIN));
    OK(ucp_ep_flush(peer));
    meet();
}

static struct window filled_window(int seed) {
    struct window window = open_window(NULL, SIZE, UCS_MEMORY_TYPE_CUDA);
    fill(window, seed);
    return window;
}

CASE(a_small_tagged_send_from_a_gpu_is_eager) {
    struct window window = filled_window(1);
    DONE(ucp_tag_send_nbx(peer, window.ours, 1, 1, &PLAIN));
    DONE(ucp_tag_send_nbx(peer, window.ours, LIMIT, 1, &PLAIN));
    fill(window, 2);
    char bytes[LIMIT];
    DONE(ucp_tag_recv_nbx(worker, bytes, LIMIT, 1, -1, &PLAIN));
    CHECK(holds(bytes, 1, 1));
    DONE(ucp_tag_recv_nbx(worker, window.ours, LIMIT, 1, -1, &PLAIN));
    meet();
    DONE(ucp_get_nbx(peer, bytes, LIMIT, window.theirs, window.key, &PLAIN));
    CHECK(holds(bytes, 1, LIMIT));
    close_window(window);
}

CASE(a_small_send_from_a_gpu_is_eager_though_a_probe_removes_it) {
    struct window window = filled_window(1);
    void *send = ucp_tag_send_nbx(peer, window.ours, LIMIT, 1, &PLAIN);
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message;
    UNTIL((message = ucp_tag_probe_nb(worker, 1, -1, 1, &info)));
    DONE(send);
    fill(window, 2);
    char bytes[LIMIT];
    DONE(ucp_tag_msg_recv_nbx(worker, bytes, LIMIT, message, &PLAIN));
    CHECK(holds(bytes, 1, LIMIT));
    close_window(window);
}

CASE(a_flush_covers_a_small_send_from_a_gpu) {
    struct window window = filled_window(1);
    void *send = ucp_tag_send_nbx(peer, window.ours, LIMIT, 1, &PLAIN);
    OK(ucp_ep_flush(peer));
    CHECK(!send || ucp_request_check_status(send) == UCS_OK);
    DONE(send);
    close_window(window);
}

CASE(a_long_or_synchronous_send_from_a_gpu_waits_for_its_receive) {
    struct window window = filled_window(1);
    void *sends[] = {ucp_tag_send_nbx(peer, window.ours, LIMIT + 1, 1, &PLAIN),
                     ucp_tag_send_sync_nbx(peer, window.ours, 8, 1, &PLAIN)};
    OK(ucp_ep_flush(peer));
    for (int i = 0; i < 2; i++) CHECK(ucp_request_check_status(sends[i]) == UCS_INPROGRESS);
    meet();
    char bytes[SIZE];
    for (int i = 0; i < 2; i++) DONE(ucp_tag_recv_nbx(worker, bytes, SIZE, 1, -1, &PLAIN));
    for (int i = 0; i < 2; i++) DONE(sends[i]);
    CHECK(holds(bytes, 1, LIMIT + 1));
    close_window(window);
}

CASE(a_small_stream_write_from_a_gpu_is_eager) {
    struct window window = filled_window(1);
    DONE(ucp_stream_send_nbx(peer, window.ours, LIMIT, &PLAIN));
    fill(window, 2);
    char bytes[LIMIT];
    size_t length;
    ucp_request_param_t all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    DONE(ucp_stream_recv_nbx(peer, bytes, LIMIT, &length, &all));
    CHECK(holds(bytes, 1, LIMIT));
    close_window(window);
}

static ucs_status_t on_message(void *has_come, const void *header, size_t header_length, void *data, size_t length,
                               const ucp_am_recv_param_t *details) {
    CHECK(!(details->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) && length == LIMIT && holds(data, 1, LIMIT));
    *(int *)has_come = 1;
    return UCS_OK;
}

CASE(a_small_active_message_from_a_gpu_is_eager) {
    static int has_come;
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = 1, .cb = on_message, .arg = &has_come};
    OK(ucp_worker_set_am_recv_handler(worker, &handler));
    struct window window = filled_window(1);
    DONE(ucp_am_send_nbx(peer, 1, NULL, 0, window.ours, LIMIT, &PLAIN));
    UNTIL(has_come);
    close_window(window);
}

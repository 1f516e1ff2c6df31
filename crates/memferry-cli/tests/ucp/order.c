/* The orders that UCX's clients rely on without a fence. Each case starts a slow operation and then a quick one, which
 * would overtake it if nothing held it back. */

#include "harness.h"

enum { SIZE = 1 << 23, TAIL = 64, ROUNDS = 4 };

/* The owner's worker updates a word on the heap, while a peer on the same host maps allocated memory and needs no help. */
static struct window heap, allocated;

/* A key's first use waits for its owner, which would order the operations by accident. */
static void open_windows(void) {
    heap = open_window(calloc(SIZE, 1), SIZE, UCS_MEMORY_TYPE_HOST);
    allocated = open_window(NULL, 8, UCS_MEMORY_TYPE_HOST);
    char byte;
    DONE(ucp_get_nbx(peer, &byte, 1, heap.theirs, heap.key, &PLAIN));
    DONE(ucp_get_nbx(peer, &byte, 1, allocated.theirs, allocated.key, &PLAIN));
}

static void close_windows(void) {
    close_window(heap);
    close_window(allocated);
}

static void *put(const void *bytes, size_t offset, size_t length) {
    return ucp_put_nbx(peer, bytes, length, heap.theirs + offset, heap.key, &PLAIN);
}

static void *get(void *bytes, size_t offset, size_t length) {
    return ucp_get_nbx(peer, bytes, length, heap.theirs + offset, heap.key, &PLAIN);
}

static void *fetch_add(struct window window, size_t offset, uint64_t operand, uint64_t *reply) {
    return ucp_atomic_fetch_nb(peer, UCP_ATOMIC_FETCH_OP_FADD, operand, reply, 8, window.theirs + offset, window.key, NULL);
}

static int has_completed(void *request) {
    return !request || ucp_request_check_status(request) == UCS_OK;
}

/* Open MPI ends an accumulate with an atomic that drops the target's lock, and then lets the program reuse the source. */
CASE(a_put_has_completed_when_a_later_atomic_has) {
    open_windows();
    for (int round = 1; first && round <= ROUNDS; round++) {
        char *bytes = pattern(round, SIZE);
        uint64_t reply;
        void *request = put(bytes, 0, SIZE);
        DONE(fetch_add(allocated, 0, 1, &reply));
        CHECK(has_completed(request));
        memset(bytes, 0, SIZE);
        DONE(request);
        DONE(get(bytes, 0, SIZE));
        CHECK(holds(bytes, round, SIZE));
        free(bytes);
    }
    close_windows();
}

/* UCC's one-sided alltoallv counts arrivals with an atomic after each put. */
CASE(the_target_has_a_put_when_it_sees_a_later_atomic) {
    open_windows();
    for (int round = 1; round <= ROUNDS; round++) {
        char *bytes = pattern(round, SIZE);
        meet();
        if (first) {
            void *request = put(bytes, 0, SIZE);
            OK(ucp_atomic_post(peer, UCP_ATOMIC_POST_OP_ADD, 1, 8, allocated.theirs, allocated.key));
            DONE(request);
        } else {
            UNTIL(__atomic_load_n((uint64_t *)allocated.ours, __ATOMIC_ACQUIRE) == round);
            CHECK(!memcmp(heap.ours + SIZE - TAIL, bytes + SIZE - TAIL, TAIL) && holds(heap.ours, round, SIZE));
        }
        free(bytes);
    }
    close_windows();
}

/* Open MPI's MPI_Rget_accumulate with MPI_NO_OP is a get and the unlocking atomic. */
CASE(a_get_has_completed_when_a_later_atomic_has) {
    open_windows();
    for (int round = 1; first && round <= ROUNDS; round++) {
        char *bytes = pattern(round, SIZE), *back = calloc(SIZE, 1);
        uint64_t reply;
        DONE(put(bytes, 0, SIZE));
        void *request = get(back, 0, SIZE);
        DONE(fetch_add(allocated, 0, 1, &reply));
        CHECK(has_completed(request) && holds(back, round, SIZE));
        DONE(request);
        free(bytes), free(back);
    }
    close_windows();
}

/* Open MPI's MPI_Get_accumulate with MPI_REPLACE is a get and a put of the same bytes. */
CASE(a_get_does_not_see_a_later_put) {
    open_windows();
    for (int round = 1; first && round <= ROUNDS; round++) {
        char *bytes = pattern(round, SIZE), *back = malloc(SIZE), zeroes[TAIL] = {0};
        DONE(put(bytes, 0, SIZE));
        void *request = get(back, 0, SIZE);
        DONE(put(zeroes, SIZE - TAIL, TAIL));
        DONE(request);
        CHECK(holds(back, round, SIZE));
        free(bytes), free(back);
    }
    close_windows();
}

CASE(a_get_sees_an_earlier_put) {
    open_windows();
    for (int round = 1; first && round <= ROUNDS; round++) {
        char *bytes = pattern(round, SIZE), tail[TAIL];
        void *request = put(bytes, 0, SIZE);
        DONE(get(tail, SIZE - TAIL, TAIL));
        CHECK(!memcmp(tail, bytes + SIZE - TAIL, TAIL));
        DONE(request);
        free(bytes);
    }
    close_windows();
}

/* Open MPI's MPI_Fetch_and_op is an atomic on the window, and then the unlocking atomic on other memory. */
CASE(an_atomic_has_replied_when_a_later_one_has) {
    open_windows();
    for (uint64_t round = 0; first && round < 100; round++) {
        uint64_t earlier = -1, later;
        void *request = fetch_add(heap, 0, 1, &earlier);
        /* The pause lets the worker's thread take the answer, which the reply buffer gets only from a progress call. */
        if (round % 2) usleep(2000);
        DONE(fetch_add(allocated, 0, 1, &later));
        CHECK(earlier == round && later == round);
        DONE(request);
    }
    close_windows();
}

CASE(gets_puts_and_atomics_follow_earlier_atomics) {
    open_windows();
    for (int round = 0; first && round < 20; round++) {
        uint64_t replies[50], seen, zero = 0;
        void *requests[50];
        for (int i = 0; i < 50; i++) requests[i] = fetch_add(heap, 0, 1, &replies[i]);
        DONE(round % 2 ? get(&seen, 0, 8) : put(&zero, 0, 8));
        for (int i = 0; i < 50; i++) {
            DONE(requests[i]);
            CHECK(replies[i] == i);
        }
        CHECK(round % 2 == 0 || seen == 50);
        DONE(put(&zero, 0, 8));
    }
    close_windows();
}

/* UCP_OP_ATTR_FLAG_MULTI_SEND with a memory handle makes a put wait in a batch. */
CASE(a_batched_put_is_not_overtaken) {
    open_windows();
    ucp_request_param_t batched = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND, .memh = heap.handle};
    uint64_t *ours = (uint64_t *)heap.ours, reply;
    for (int by_atomic = 0; first && by_atomic < 2; by_atomic++) {
        ours[0] = 7 + by_atomic;
        void *request = ucp_put_nbx(peer, &ours[0], 8, heap.theirs, heap.key, &batched);
        DONE(by_atomic ? fetch_add(heap, 0, 0, &reply) : ucp_get_nbx(peer, &ours[1], 8, heap.theirs, heap.key, &batched));
        CHECK((by_atomic ? reply : ours[1]) == ours[0]);
        DONE(request);
    }
    close_windows();
}

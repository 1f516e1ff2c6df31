/* Programs whose use of the simulated NIC is counted by `rdma.rs`. */

#include "harness.h"

enum { SIZE = 64 << 10, ENDPOINTS = 1000, USED = 8 };

CASE(ping_pongs_with_a_memory_handle) {
    char *buffer = pattern(first, SIZE);
    ucp_mem_map_params_t mapping = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, buffer, SIZE};
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH};
    OK(ucp_mem_map(context, &mapping, &params.memh));
    for (int step = 0; step < 2000; step++) {
        if (step % 2 != first) DONE(ucp_tag_send_nbx(peer, buffer, SIZE, 1, &params));
        else DONE(ucp_tag_recv_nbx(worker, buffer, SIZE, 1, -1, &params));
    }
    CHECK(holds(buffer, 1, SIZE));
    OK(ucp_mem_unmap(context, params.memh));
    printf("buffer %d %lu\n", getpid(), (unsigned long)buffer);
}

/* The second process stands for all other ranks. It keeps only the workers that the first will send to. */
static void offer_workers(void) {
    ucp_worker_h used[USED];
    for (int rank = 0; rank < ENDPOINTS; rank++) {
        ucp_worker_h made = new_worker();
        ucp_address_t *address;
        size_t length;
        OK(ucp_worker_get_address(made, &address, &length));
        free(exchange(address, length));
        ucp_worker_release_address(made, address);
        if (rank % (ENDPOINTS / USED) == 0) used[rank / (ENDPOINTS / USED)] = made;
        else ucp_worker_destroy(made);
    }
    char *buffer = malloc(SIZE);
    for (int index = 0; index < USED; index++) {
        void *request = ucp_tag_recv_nbx(used[index], buffer, SIZE, 1, -1, &PLAIN);
        while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
            if (!ucp_worker_progress(used[index])) sched_yield();
        DONE(request);
        CHECK(holds(buffer, index, SIZE));
    }
    meet();
    for (int index = 0; index < USED; index++) ucp_worker_destroy(used[index]);
}

CASE(a_thousand_endpoints_of_which_eight_are_used) {
    /* An endpoint that has an error handler connects even if it is not used. */
    DONE(ucp_ep_close_nbx(peer, &PLAIN));
    peer = NULL;
    if (!first) return offer_workers();
    static ucp_ep_h eps[ENDPOINTS];
    int before = count_descriptors();
    for (int rank = 0; rank < ENDPOINTS; rank++) {
        ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = exchange("", 1)};
        OK(ucp_ep_create(worker, &params, &eps[rank]));
        free((void *)params.address);
    }
    CHECK(count_descriptors() == before);
    for (int index = 0; index < USED; index++)
        DONE(ucp_tag_send_nbx(eps[index * (ENDPOINTS / USED)], pattern(index, SIZE), SIZE, 1, &PLAIN));
    printf("descriptors %d %d\n", getpid(), count_descriptors() - before);
    meet();
}

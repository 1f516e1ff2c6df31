/* Runs the case that its argument names in two processes, each with a worker and an endpoint to the other. */

#define _GNU_SOURCE
#include <dirent.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: side %d: %s\n", __FILE__, __LINE__, !first, #condition), _exit(1)))
#define OK(status) CHECK((status) == UCS_OK)
#define DONE(request) OK(finish(request))
#define UNTIL(condition) \
    while (!(condition)) progress()
#define CASE(name)                                                                   \
    static void name(void);                                                          \
    __attribute__((constructor)) static void offer_##name(int count, char **words) { \
        if (count == 2 && !strcmp(words[1], #name)) chosen = name;                   \
    }                                                                                \
    static void name(void)

static void (*chosen)(void);
static int first, line;
static pid_t twin;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h peer;
static ucp_ep_params_t to_twin;
static ucs_status_t peer_status;
static const ucp_request_param_t PLAIN;

/* The test's own bytes in each request. */
struct slot {
    int inits, uses;
};

static void init_slot(void *request) {
    *(struct slot *)request = (struct slot){.inits = 1};
}

static void note_status(void *status, ucp_ep_h ep, ucs_status_t cause) {
    *(ucs_status_t *)status = cause;
}

static void progress(void) {
    if (!ucp_worker_progress(worker)) sched_yield();
}

static ucs_status_t finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    UNTIL((status = ucp_request_check_status(request)) != UCS_INPROGRESS);
    ucp_request_free(request);
    return status;
}

static void progress_for(double seconds) {
    struct timespec began, now;
    clock_gettime(CLOCK_MONOTONIC, &began);
    do {
        ucp_worker_progress(worker);
        usleep(1000);
        clock_gettime(CLOCK_MONOTONIC, &now);
    } while (now.tv_sec - began.tv_sec + (now.tv_nsec - began.tv_nsec) / 1e9 < seconds);
}

/* Sends bytes to the other process out of band, and returns the bytes that it sent. */
static void *exchange(const void *bytes, size_t length) {
    CHECK(send(line, bytes, length, 0) == (ssize_t)length);
    UNTIL(poll(&(struct pollfd){line, POLLIN}, 1, 0));
    void *theirs = malloc(1 << 16);
    CHECK(recv(line, theirs, 1 << 16, 0) > 0);
    return theirs;
}

static void meet(void) {
    free(exchange("", 1));
}

/* Like `meet`, without progress. */
static void meet_idly(void) {
    char byte = 0;
    CHECK(send(line, &byte, 1, 0) == 1 && recv(line, &byte, 1, 0) == 1);
}

static int over_tcp(void) {
    return strstr(getenv("UCX_TLS") ?: "", "tcp") != NULL;
}

static char byte_at(int seed, size_t index) {
    return seed + index + index / 251;
}

static char *pattern(int seed, size_t length) {
    char *bytes = malloc(length + 1);
    for (size_t i = 0; i < length; i++) bytes[i] = byte_at(seed, i);
    return bytes;
}

static int holds(const char *bytes, int seed, size_t length) {
    for (size_t i = 0; i < length; i++)
        if (bytes[i] != byte_at(seed, i)) return 0;
    return 1;
}

/* This side's mapped memory, with the address and key of the other side's. */
struct window {
    ucp_mem_h handle;
    char *ours;
    uint64_t theirs;
    ucp_rkey_h key;
};

/* Maps memory on both sides and exchanges the keys. If the address is null, UCP allocates the memory. */
static struct window open_window(void *address, size_t length, ucs_memory_type_t type) {
    struct window window;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = address, .length = length, .flags = address ? 0 : UCP_MEM_MAP_ALLOCATE, .memory_type = type};
    OK(ucp_mem_map(context, &params, &window.handle));
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_query(window.handle, &mapped));
    CHECK(mapped.mem_type == type);
    window.ours = mapped.address;
    window.theirs = *(uint64_t *)exchange(&window.ours, sizeof window.ours);
    void *key;
    OK(ucp_rkey_pack(context, window.handle, &key, &length));
    OK(ucp_ep_rkey_unpack(peer, exchange(key, length), &window.key));
    ucp_rkey_buffer_release(key);
    return window;
}

static void close_window(struct window window) {
    ucp_rkey_destroy(window.key);
    meet();
    OK(ucp_mem_unmap(context, window.handle));
}

static ucp_worker_h new_worker(void) {
    ucp_worker_h made;
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_MULTI};
    OK(ucp_worker_create(context, &params, &made));
    return made;
}

/* Makes an endpoint whose error handler writes to `status`. */
static ucp_ep_h new_ep(ucp_worker_h owner, ucp_ep_params_t params, ucs_status_t *status) {
    ucp_ep_h made;
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){note_status, status};
    OK(ucp_ep_create(owner, &params, &made));
    return made;
}

static int count_descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

int main(void) {
    int ends[2], status;
    CHECK(chosen && !socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    first = (twin = fork()) != 0;
    line = ends[first];
    close(ends[!first]);
    if (!first) prctl(PR_SET_PDEATHSIG, SIGKILL);

    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 |
                    UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP,
        .request_size = sizeof(struct slot), .request_init = init_slot};
    OK(ucp_init(&params, NULL, &context));
    worker = new_worker();
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(worker, &address, &length));
    to_twin = (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = exchange(address, length)};
    peer = new_ep(worker, to_twin, &peer_status);
    ucp_worker_release_address(worker, address);

    chosen();

    if (twin || !first) meet();
    if (peer) finish(ucp_ep_close_nbx(peer, &PLAIN));
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    return twin && (waitpid(twin, &status, 0) != twin || status);
}

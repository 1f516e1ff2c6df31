/* Host memory that UCP allocates, which peers on this host map. */

#include "harness.h"

#include <dirent.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

enum { SIZE = 1 << 20, MANY = 3000 };

static struct window open_fixed_window(size_t length) {
    struct window window = {.ours = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)};
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = window.ours, .length = length, .flags = UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED};
    void *key;
    OK(ucp_mem_map(context, &params, &window.handle));
    window.theirs = *(uint64_t *)exchange(&window.ours, sizeof window.ours);
    OK(ucp_rkey_pack(context, window.handle, &key, &length));
    OK(ucp_ep_rkey_unpack(peer, exchange(key, length), &window.key));
    ucp_rkey_buffer_release(key);
    return window;
}

/* The bytes that the files behind our allocations hold. */
static long resident_bytes(void) {
    long bytes = 0;
    DIR *descriptors = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(descriptors));) {
        char target[64] = "";
        struct stat status;
        if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) > 0 && strstr(target, "memferry-pool") &&
            !fstat(atoi(entry->d_name), &status))
            bytes += status.st_blocks * 512;
    }
    closedir(descriptors);
    return bytes;
}

CASE(a_pointer_reaches_allocated_memory_on_this_host) {
    for (int is_fixed = 0; is_fixed < 2; is_fixed++) {
        struct window window = is_fixed ? open_fixed_window(SIZE) : open_window(NULL, SIZE, UCS_MEMORY_TYPE_HOST);
        void *pointer;
        CHECK(ucp_rkey_ptr(window.key, window.theirs + SIZE - 1, &pointer) == (over_tcp() ? UCS_ERR_UNREACHABLE : UCS_OK));
        if (!over_tcp()) {
            *(char *)pointer = 1 + first;
            meet();
            CHECK(window.ours[SIZE - 1] == 1 + !first);
            CHECK(ucp_rkey_ptr(window.key, window.theirs + SIZE, &pointer) == UCS_ERR_INVALID_ADDR);
            CHECK(ucp_rkey_ptr(window.key, window.theirs - 1, &pointer) == UCS_ERR_INVALID_ADDR);
        }
        close_window(window);
    }
}

CASE(the_programs_own_memory_gives_no_pointer) {
    struct window window = open_window(malloc(SIZE), SIZE, UCS_MEMORY_TYPE_HOST);
    void *pointer;
    CHECK(ucp_rkey_ptr(window.key, window.theirs, &pointer) == UCS_ERR_UNREACHABLE);
    close_window(window);
}

CASE(a_pointer_that_outlives_its_memory_reaches_no_later_allocation) {
    if (over_tcp()) return;
    struct window kept = open_window(NULL, 1, UCS_MEMORY_TYPE_HOST), old = open_window(NULL, SIZE, UCS_MEMORY_TYPE_HOST);
    void *pointer;
    OK(ucp_rkey_ptr(old.key, old.theirs, &pointer));
    meet();
    OK(ucp_mem_unmap(context, old.handle));
    struct window later = open_window(NULL, SIZE, UCS_MEMORY_TYPE_HOST);
    memset(pointer, 1, SIZE);
    meet();
    CHECK(!memchr(later.ours, 1, SIZE));
    ucp_rkey_destroy(old.key);
    close_window(later), close_window(kept);
}

CASE(memory_at_a_fixed_address_moves_by_a_mapping) {
    struct window window = open_fixed_window(SIZE);
    ucp_request_param_t with_request = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    void *request = ucp_put_nbx(peer, pattern(first, SIZE), SIZE, window.theirs, window.key, &with_request);
    UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
    char path[64];
    ucp_request_attr_t attributes = {
        .field_mask = UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
        .debug_string = path, .debug_string_size = sizeof path};
    OK(ucp_request_query(request, &attributes));
    CHECK(strstr(path, over_tcp() ? "by tcp" : "by mapped"));
    DONE(request);
    meet();
    CHECK(holds(window.ours, !first, SIZE));
    close_window(window);
}

CASE(thousands_of_windows_fit_in_few_descriptors) {
    static struct window windows[MANY];
    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256}));
    for (int i = 0; i < MANY; i++) windows[i] = i % 2 ? open_fixed_window(8192) : open_window(NULL, 8 + i, UCS_MEMORY_TYPE_HOST);
    static int numbers[MANY];
    for (int i = 0; i < MANY; i++) {
        numbers[i] = i;
        CHECK(!UCS_STATUS_IS_ERR(ucp_put_nbi(peer, &numbers[i], sizeof(int), windows[i].theirs, windows[i].key)));
    }
    OK(ucp_ep_flush(peer));
    meet();
    for (int i = 0; i < MANY; i++) {
        void *pointer;
        CHECK(*(int *)windows[i].ours == i);
        CHECK(over_tcp() || (ucp_rkey_ptr(windows[i].key, windows[i].theirs, &pointer) == UCS_OK && *(int *)pointer == i));
    }
    for (int i = 0; i < MANY; i++) close_window(windows[i]);
}

CASE(unmapping_gives_the_pages_back_while_other_allocations_stay) {
    struct window kept = open_window(NULL, 1, UCS_MEMORY_TYPE_HOST), freed = open_window(NULL, SIZE, UCS_MEMORY_TYPE_HOST);
    memset(freed.ours, 1, SIZE);
    CHECK(resident_bytes() >= SIZE);
    close_window(freed);
    UNTIL(resident_bytes() < SIZE);
    close_window(kept);
}

CASE(allocations_may_add_up_to_more_than_the_limit_on_a_files_size) {
    struct window kept = open_window(NULL, 1, UCS_MEMORY_TYPE_HOST);
    CHECK(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){64 * SIZE, 64 * SIZE}));
    for (int i = 0; i < 8; i++) close_window(open_window(NULL, 20 * SIZE, UCS_MEMORY_TYPE_HOST));
    close_window(kept);
}

CASE(a_long_put_to_allocated_memory_can_complete_at_once) {
    static const ucp_request_param_t AT_ONCE = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    struct window window = open_window(NULL, SIZE, UCS_MEMORY_TYPE_HOST);
    char *bytes = pattern(first, SIZE);
    ucs_status_ptr_t put, refused = UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE);
    UNTIL((put = ucp_put_nbx(peer, bytes, SIZE - 3, window.theirs + 3, window.key, &AT_ONCE)) != refused || over_tcp());
    CHECK(put == (over_tcp() ? refused : NULL));
    DONE(ucp_ep_flush_nbx(peer, &PLAIN));
    meet();
    CHECK(over_tcp() || holds(window.ours + 3, !first, SIZE - 3));
    close_window(window);
}

CASE(a_worker_reaches_any_host_memory_of_its_own_directly) {
    static const ucp_request_param_t AT_ONCE = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    if (over_tcp()) return;
    ucp_address_t *address;
    size_t length;
    ucs_status_t status = UCS_OK;
    OK(ucp_worker_get_address(worker, &address, &length));
    ucp_ep_h self = new_ep(worker, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address}, &status);
    char *heap = calloc(1, SIZE), *bytes = pattern(1, SIZE);
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = heap, .length = SIZE};
    ucp_mem_h handle;
    ucp_rkey_h key;
    void *packed, *pointer;
    OK(ucp_mem_map(context, &params, &handle));
    OK(ucp_rkey_pack(context, handle, &packed, &length));
    OK(ucp_ep_rkey_unpack(self, packed, &key));

    OK(ucp_rkey_ptr(key, (uint64_t)heap + 5, &pointer));
    CHECK(pointer == heap + 5);
    UNTIL(ucp_put_nbx(self, bytes, SIZE, (uint64_t)heap, key, &AT_ONCE) == NULL);
    CHECK(holds(heap, 1, SIZE));
    ucp_rkey_destroy(key);
    DONE(ucp_ep_close_nbx(self, &PLAIN));
    OK(ucp_mem_unmap(context, handle));
}

// Preloaded, it makes ucx_perftest send from and receive into unaligned heap memory, for which that has no flag.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// As `memferry bench --offsets=1,3`.
enum { PAGE = 4096, SOURCE_OFFSET = 1, DESTINATION_OFFSET = 3 };

// All messages of a run have one length.
static char *buffer_at(size_t offset, size_t length) {
    size_t size = (length / PAGE + 2) * PAGE;
    return (char *)memset(aligned_alloc(PAGE, size), 1, size) + offset;
}

void *ucp_tag_send_nbx(void *endpoint, const void *aligned, size_t length, uint64_t tag, const void *parameters) {
    static __typeof__(ucp_tag_send_nbx) *next;
    static char *buffer;
    if (!next) next = dlsym(RTLD_NEXT, __func__), buffer = buffer_at(SOURCE_OFFSET, length);
    return next(endpoint, buffer, length, tag, parameters);
}

void *ucp_tag_recv_nbx(void *worker, void *aligned, size_t length, uint64_t tag, uint64_t mask, const void *parameters) {
    static __typeof__(ucp_tag_recv_nbx) *next;
    static char *buffer;
    if (!next) next = dlsym(RTLD_NEXT, __func__), buffer = buffer_at(DESTINATION_OFFSET, length);
    return next(worker, buffer, length, tag, mask, parameters);
}

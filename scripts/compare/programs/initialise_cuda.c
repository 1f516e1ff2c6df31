// Preloaded, it makes the first GPU's primary context current in ucx_perftest, as in a program that uses CUDA.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <string.h>

__attribute__((constructor)) static void initialise_cuda(void) {
    // A launcher inherits the preload too, and would only lose a second.
    if (strcmp(program_invocation_short_name, "ucx_perftest")) return;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
    if (!driver) errx(1, "%s", dlerror());
    int (*init)(unsigned) = dlsym(driver, "cuInit");
    int (*retain)(void **, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
    int (*set_current)(void *) = dlsym(driver, "cuCtxSetCurrent");
    int status;
    if ((status = init(0)) || (status = retain(&context, 0)) || (status = set_current(context)))
        errx(1, "cannot initialise CUDA: error %d", status);
}

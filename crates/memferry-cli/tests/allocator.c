// Reaches the driver in each way that programs do, and allocates a size that tells the ways apart.

#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

typedef int Allocate(uint64_t *address, uint64_t size);
typedef int AllocateAsync(uint64_t *address, uint64_t size, void *stream);
typedef int Free(uint64_t address);
typedef int Lookup(const char *name, void *function, int version, uint64_t flags, int *found);

int cuInit(unsigned flags), cuDevicePrimaryCtxRetain(void **context, int device), cuCtxPushCurrent_v2(void *context);
Allocate cuMemAlloc_v2;
Free cuMemFree_v2;

int main(int count, char **arguments) {
  void *context, *driver = dlopen(arguments[count - 1], RTLD_NOW);
  uint64_t address;
  assert(driver && !cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxPushCurrent_v2(context));

  assert(!cuMemAlloc_v2(&address, 1001) && !cuMemFree_v2(address));

  Allocate *allocate = dlsym(driver, "cuMemAlloc_v2");
  assert(!allocate(&address, 1002));

  // As the CUDA runtime does, which even looks up the lookup.
  Lookup *look_up = dlsym(driver, "cuGetProcAddress_v2");
  AllocateAsync *allocate_async;
  Free *release;
  assert(!look_up("cuGetProcAddress", &look_up, 13000, 0, NULL));
  assert(!look_up("cuMemAllocAsync", &allocate_async, 11020, 0, NULL) && !allocate_async(&address, 1003, NULL));
  assert(!look_up("cuMemFree", &release, 3020, 0, NULL) && !release(address));

  // What failed is not reported, and other lookups are as they were.
  assert(allocate(&address, 0) && look_up("cuNothing", &allocate, 13000, 0, NULL));
  assert(!dlsym(driver, "cuNothing") && dlerror() && dlsym(RTLD_NEXT, "puts") == (void *)puts);
  // The next library after this program is the hooks. After the hooks, it would be the driver.
  assert(dlsym(RTLD_NEXT, "memferry_hooks_listen_v1"));
  return 0;
}

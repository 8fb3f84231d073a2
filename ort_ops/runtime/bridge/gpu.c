// Opens a device, and queues kernels and library calls on it.

#include "gpu.h"

#include <dlfcn.h>
#include <stdlib.h>

enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76 };  // Device attributes.
enum { PORTABLE_AND_MAPPED = 3, PROGRAMMATIC_SERIALISATION = 6, INVALID_VALUE = 1 };

atomic_uint plan_edition, routine_edition;

static bool open_gpu(Gpu* gpu, void* driver) {
#define DRIVER_LOAD(name, version, parameters) \
  if (!(gpu->name = dlsym(driver, #name version))) return false;
  DRIVER_ENTRIES(DRIVER_LOAD)
  int device, major, minor;
  void* popped;
  if (gpu->cuDeviceGet(&device, gpu->ordinal) || gpu->cuDeviceGetAttribute(&major, MAJOR, device) ||
      gpu->cuDeviceGetAttribute(&minor, MINOR, device) || gpu->cuDeviceGetAttribute(&gpu->multiprocessors, MULTIPROCESSORS, device) ||
      gpu->cuDevicePrimaryCtxRetain(&gpu->context, device) || gpu->cuCtxPushCurrent(gpu->context)) {
    return false;
  }
  gpu->architecture = 10 * major + minor;
  gpu->can_overlap = gpu->architecture >= FIRST_TO_OVERLAP;
  const int status = gpu->cuMemHostAlloc((void**)&gpu->mailboxes, MAILBOXES * MAILBOX_BYTES, PORTABLE_AND_MAPPED);
  gpu->cuCtxPopCurrent(&popped);
  return !status;
}

EXPORT Gpu* bridge_gpu(void* driver, int ordinal) {
  Gpu* gpu = calloc(1, sizeof(Gpu));
  if (!gpu) return NULL;
  gpu->driver = driver, gpu->ordinal = ordinal;
  if (open_gpu(gpu, driver)) return gpu;
  free(gpu);
  return NULL;
}

void* cuda_library(const Gpu* gpu, const char* const* names, const char* symbol) {
  void* found = dlsym(gpu->driver, symbol) ? gpu->driver : NULL;
  for (const char* const* name = names; *name && !found; ++name) found = dlopen(*name, RTLD_NOW | RTLD_NOLOAD);
  for (const char* const* name = names; *name && !found; ++name) found = dlopen(*name, RTLD_NOW);
  return found;
}

int launch_kernel(const Gpu* gpu, void* function, const int64_t* words, void* stream, bool overlaps) {
  static const LaunchAttribute overlap = {PROGRAMMATIC_SERIALISATION, {1}};
  const LaunchConfig config = {
      .grid = {words[0], 1, 1},
      .block = {words[1], 1, 1},
      .shared_bytes = words[2],
      .stream = stream,
      .attributes = &overlap,
      .attribute_count = overlaps && gpu->can_overlap,
  };
  void* arguments = (void*)(words + 3);
  return gpu->cuLaunchKernelEx(&config, function, &arguments, NULL);
}

EXPORT int bridge_call(Gpu* gpu, int routine, const int64_t* words, size_t count, void* stream) {
  switch (routine) {
    case PRODUCT: return run_product(gpu, words, count, stream);
    case COPY: return is_needless_copy(words) ? 0 : gpu->cuMemcpyAsync(words[0], words[1], words[2], stream);
    case CONVOLUTION: return run_convolution(gpu, words, count, stream);
  }
  return INVALID_VALUE;
}

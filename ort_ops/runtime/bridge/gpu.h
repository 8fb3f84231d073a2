// A device, the CUDA driver's entry points, and the routines that run in NVIDIA's libraries. No CUDA header is needed.

#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Protected, so that each compiled library in a process calls its own copy of the runtime.
#define EXPORT __attribute__((visibility("protected")))

enum { MAILBOXES = 1024, MAILBOX_BYTES = 64, FIRST_TO_OVERLAP = 90 };

// CUlaunchAttribute, CUlaunchConfig and CUDA_KERNEL_NODE_PARAMS_v2.
typedef struct {
  int64_t id;
  int32_t value[16];
} LaunchAttribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
} LaunchConfig;

typedef struct {
  void* function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra;
  void *kernel, *context;
} KernelNode;

// ENTRY(name, version of the symbol, parameters)
#define DRIVER_ENTRIES(ENTRY)                                                                           \
  ENTRY(cuDeviceGet, "", (int*, int))                                                                   \
  ENTRY(cuDeviceGetAttribute, "", (int*, int, int))                                                     \
  ENTRY(cuDevicePrimaryCtxRetain, "", (void**, int))                                                    \
  ENTRY(cuCtxPushCurrent, "_v2", (void*))                                                               \
  ENTRY(cuCtxPopCurrent, "_v2", (void**))                                                               \
  ENTRY(cuThreadExchangeStreamCaptureMode, "", (int*))                                                  \
  ENTRY(cuMemAlloc, "_v2", (void**, size_t))                                                            \
  ENTRY(cuMemFree, "_v2", (void*))                                                                      \
  ENTRY(cuMemAllocAsync, "", (void**, size_t, void*))                                                   \
  ENTRY(cuMemFreeAsync, "", (void*, void*))                                                             \
  ENTRY(cuMemHostAlloc, "", (void**, size_t, unsigned))                                                 \
  ENTRY(cuMemcpyAsync, "", (int64_t, int64_t, size_t, void*))                                           \
  ENTRY(cuMemsetD8Async, "", (void*, unsigned char, size_t, void*))                                     \
  ENTRY(cuLaunchKernelEx, "", (const LaunchConfig*, void*, void**, void**))                             \
  ENTRY(cuLaunchHostFunc, "", (void*, void (*)(void*), void*))                                          \
  ENTRY(cuStreamCreate, "", (void**, unsigned))                                                         \
  ENTRY(cuStreamDestroy, "_v2", (void*))                                                                \
  ENTRY(cuStreamSynchronize, "", (void*))                                                               \
  ENTRY(cuStreamWaitEvent, "", (void*, void*, unsigned))                                                \
  ENTRY(cuStreamIsCapturing, "", (void*, int*))                                                         \
  ENTRY(cuStreamBeginCapture, "_v2", (void*, int))                                                      \
  ENTRY(cuStreamGetCaptureInfo, "_v3", (void*, int*, uint64_t*, void**, void***, const void**, size_t*)) \
  ENTRY(cuStreamEndCapture, "", (void*, void**))                                                        \
  ENTRY(cuEventCreate, "", (void**, unsigned))                                                          \
  ENTRY(cuEventDestroy, "_v2", (void*))                                                                 \
  ENTRY(cuEventRecord, "", (void*, void*))                                                              \
  ENTRY(cuEventQuery, "", (void*))                                                                      \
  ENTRY(cuEventSynchronize, "", (void*))                                                                \
  ENTRY(cuEventElapsedTime, "", (float*, void*, void*))                                                 \
  ENTRY(cuGraphInstantiateWithFlags, "", (void**, void*, unsigned long long))                           \
  ENTRY(cuGraphExecKernelNodeSetParams, "_v2", (void*, void*, const KernelNode*))                       \
  ENTRY(cuGraphLaunch, "", (void*, void*))                                                              \
  ENTRY(cuGraphExecDestroy, "", (void*))                                                                \
  ENTRY(cuGraphDestroy, "", (void*))

enum { STREAM_NON_BLOCKING = 1, EVENT_BLOCKING = 1, EVENT_WITHOUT_TIMING = 2, RELAXED_CAPTURE = 2 };

// One device's primary context, which ORT uses too. It is kept for good.
typedef struct {
#define DRIVER_DECLARE(name, version, parameters) int(*name) parameters;
  DRIVER_ENTRIES(DRIVER_DECLARE)
  void *driver, *context;
  int ordinal, architecture, multiprocessors;
  bool can_overlap;  // Kernels that were compiled for an older card do not wait for their inputs.
  char* mailboxes;  // Pinned host memory that kernels write to.
  atomic_flag mailbox_taken[MAILBOXES];
} Gpu;

// `driver` is the CUDA driver, as dlopen gives it, after cuInit. Returns null if the device cannot be used.
EXPORT Gpu* bridge_gpu(void* driver, int ordinal);

// The first of the files `names`, which null ends, that is loaded already, or else that can be. A driver that has
// `symbol` is taken for the library too. Returns null if there is none.
void* cuda_library(const Gpu* gpu, const char* const* names, const char* symbol);

// `words` are the blocks, the threads, the bytes of shared memory, and then the kernel's arguments. A kernel that
// `overlaps` may start before the one in front of it has ended.
int launch_kernel(const Gpu* gpu, void* function, const int64_t* words, void* stream, bool overlaps);

// indexmap/sizes.py has the same list.
enum Routine { PRODUCT, CONVOLUTION, COPY, ROUTINES };

// The words of a COPY are the target, the source and the bytes.
static inline bool is_needless_copy(const int64_t* words) { return words[0] == words[1] || !words[2]; }

// These queue work on `stream`, which may be capturing, with the device's context current. They return 0 if they did.
EXPORT int bridge_call(Gpu* gpu, int routine, const int64_t* words, size_t count, void* stream);
int run_product(Gpu* gpu, const int64_t* words, size_t count, void* stream);
int run_convolution(Gpu* gpu, const int64_t* words, size_t count, void* stream);

// Count the changes to what a call would launch: to any shelf's plans, and to any routine's choice of algorithm.
extern atomic_uint plan_edition, routine_edition;

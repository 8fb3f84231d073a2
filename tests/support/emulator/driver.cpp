// A CUDA driver that runs kernels on the host: a block at a time, with a coroutine for each thread.
//
// Kernels are built with the address sanitizer's call hooks, which land here. An access to the arena or to shared
// memory must be aligned and lie within what was allocated, or the launch fails.

#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>
#include <iterator>
#include <map>
#include <mutex>
#include <vector>

#include "shim.h"
#include "streams.h"

Coordinate threadIdx, blockIdx, blockDim, gridDim;
uint4* shared_memory;

namespace {

constexpr size_t ARENA_BYTES = size_t(1) << 36, RED_ZONE = 1 << 20, STACK_BYTES = 1 << 18, MOST_THREADS = 1024;
constexpr size_t MOST_SHARED_BYTES = 227 << 10, LARGEST_CLUSTER = 8;
enum { SUCCESS, INVALID_VALUE = 1, ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, DEADLOCK = 702 };

struct Arguments { int64_t words[4096]; };
struct Barrier { unsigned arrived, round; };

char* const arena = (char*)mmap(0, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
char* unused = arena + ARENA_BYTES / 2;
std::map<char*, size_t> allocations;

void (*kernel)(Arguments);
Arguments arguments;
typedef void* Place[5];  // For the compiler's own long jumps, which make no system call.
Place scheduler;
unsigned thread_count, cluster_blocks;
enum State { RUNNING, AWAITS_CLUSTER, FINISHED };
struct Thread { Place place; State state; char* stack; } threads[LARGEST_CLUSTER][MOST_THREADS];
Barrier block_barrier, warp_barriers[MOST_THREADS / 32];
uint64_t exchanged[MOST_THREADS];
unsigned long progress, blocks_run;
int fault;
std::mutex launching;

Thread& own_thread() { return threads[blockIdx.x % cluster_blocks][threadIdx.x]; }
char* shared_of(unsigned rank) { return arena + (1 + rank) * RED_ZONE; }
[[gnu::noipa]] void jump(Place to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void hand_over(Place from, Place to) {
  if (!__builtin_setjmp(from)) jump(to);
}
void yield() { hand_over(own_thread().place, scheduler); }

void wait(Barrier& barrier, unsigned members) {
  const unsigned round = barrier.round;
  ++progress;
  if (++barrier.arrived == members) barrier = {0, round + 1};
  while (barrier.round == round) yield();
}

void run_thread() {
  for (;;) {
    yield();
    kernel(arguments);
    own_thread().state = FINISHED;
    ++progress;
  }
}

// It then waits for a kernel, as it does after each that it finishes.
[[gnu::noipa]] void create_thread(Thread& own) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {own.stack = own.stack ?: (char*)malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, run_thread, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void start_block(unsigned shared_bytes) {
  allocations[(char*)memset(shared_of(blockIdx.x % cluster_blocks), 0xa5, shared_bytes)] = shared_bytes;
  for (threadIdx.x = 0; threadIdx.x < thread_count; ++threadIdx.x) {
    Thread& own = own_thread();
    if (own.state != FINISHED) create_thread(own);
    own.state = RUNNING;
  }
}

// Runs a block to its end, or to its cluster's next barrier. Returns how many of its threads wait there.
unsigned run_block() {
  ++blocks_run;
  block_barrier = {};
  for (auto& barrier : warp_barriers) barrier = {};
  shared_memory = (uint4*)shared_of(blockIdx.x % cluster_blocks);
  unsigned left = thread_count, waiting = 0;
  for (threadIdx.x = 0; threadIdx.x < thread_count; ++threadIdx.x) own_thread().state = RUNNING;
  while (left && !fault) {
    const auto before = progress;
    for (unsigned turn = 0; turn < thread_count && !fault; ++turn) {
      threadIdx.x = blockIdx.x % 2 ? thread_count - 1 - turn : turn;
      if (own_thread().state != RUNNING) continue;
      hand_over(scheduler, own_thread().place);
      left -= own_thread().state != RUNNING;
      waiting += own_thread().state == AWAITS_CLUSTER;
    }
    if (progress == before && !fault) fault = DEADLOCK;
  }
  return waiting;
}

void run_cluster(unsigned first, unsigned shared_bytes) {
  for (blockIdx.x = first + cluster_blocks; blockIdx.x-- > first;) start_block(shared_bytes);
  for (unsigned waiting = 1; waiting && !fault;) {
    waiting = 0;
    for (blockIdx.x = first + cluster_blocks; blockIdx.x-- > first;) waiting += run_block();
    if (waiting && waiting != cluster_blocks * thread_count && !fault) fault = DEADLOCK;
  }
}

void check(char* address, size_t size) {
  if (address < arena || address >= arena + ARENA_BYTES) return;
  const auto after = allocations.upper_bound(address);
  if (after == allocations.begin() || address + size > std::prev(after)->first + std::prev(after)->second) fault = ILLEGAL_ADDRESS;
  else if ((size_t)address % size) fault = MISALIGNED_ADDRESS;
  if (fault) yield();  // For good.
}

}  // namespace

void __syncthreads() { wait(block_barrier, thread_count); }

void emulated_yield() { yield(); }
void emulated_progress() { ++progress; }

void sync_cluster() {
  own_thread().state = AWAITS_CLUSTER;
  ++progress;
  yield();
}

void* emulated_in_block(void* own, unsigned rank) { return shared_of(rank) + ((char*)own - (char*)shared_memory); }

void exchange(uint64_t own, uint64_t* all) {
  exchanged[threadIdx.x] = own;
  wait(warp_barriers[threadIdx.x / 32], 32);
  memcpy(all, exchanged + threadIdx.x / 32 * 32, 32 * sizeof own);
  wait(warp_barriers[threadIdx.x / 32], 32);
}

extern "C" {

#define HOOKS(size)                                                        \
  void __asan_load##size##_noabort(char* address) { check(address, size); } \
  void __asan_store##size##_noabort(char* address) { check(address, size); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __asan_loadN_noabort(char* address, size_t size) { check(address, 1), check(address + size - 1, 1); }
void __asan_storeN_noabort(char* address, size_t size) { __asan_loadN_noabort(address, size); }
void __asan_handle_no_return() {}

// Memory that holds a pattern, `skew` bytes past an aligned address. Very large blocks stay zero, and take no room.
char* emulator_allocate(size_t size, size_t skew) {
  char* address = unused + skew;
  unused += (size + 2 * RED_ZONE) / RED_ZONE * RED_ZONE;
  allocations[address] = size;
  return size < 1 << 28 ? (char*)memset(address, 0xa5, size) : address;
}

void emulator_free_all() {
  madvise(arena + ARENA_BYTES / 2, unused - (arena + ARENA_BYTES / 2), MADV_DONTNEED);
  unused = arena + ARENA_BYTES / 2;
  allocations.clear();
}

static int run_kernel(void** function, unsigned blocks, unsigned threads, unsigned shared_bytes, const void* words) {
  const std::lock_guard alone(launching);
  blockDim.x = thread_count = threads;
  gridDim.x = blocks;
  kernel = (void (*)(Arguments))function[0];
  memcpy(&arguments, words, (size_t)function[1]);
  cluster_blocks = (size_t)function[2];
  fault = blocks % cluster_blocks ? INVALID_VALUE : SUCCESS;
  // Blocks run last to first, and their threads in both orders, so that relying on an order shows.
  for (unsigned end = blocks; end && !fault; end -= cluster_blocks) run_cluster(end - cluster_blocks, shared_bytes);
  return fault;
}

// Set by Python: builds the kernel of a module's key, and gives its path. Most kernels of general plans never run.
const char* (*emulator_build)(const char* key);

// A function is its code, the bytes of its arguments, the blocks of its cluster, and its module and name.
static bool open_kernel(void** function, const char* path) {
  void* module = path ? dlopen(path, RTLD_NOW) : nullptr;
  if (!module) return false;
  function[1] = *(void**)dlsym(module, "argument_bytes");
  function[2] = *(void**)dlsym(module, "blocks_together");
  return function[0] = dlsym(module, (const char*)function[4]);
}

static Work kernel_work(void** function, const unsigned* sizes, void** parameters) {
  const unsigned blocks = sizes[0], threads = sizes[3], shared_bytes = sizes[6];
  if (!blocks || !threads || threads % 32 || threads > MOST_THREADS || shared_bytes > MOST_SHARED_BYTES) return {};
  if (!function[0] && !open_kernel(function, emulator_build((const char*)function[3]))) return {};
  const std::vector<char> words((char*)parameters[0], (char*)parameters[0] + (size_t)function[1]);
  return [=] { return run_kernel(function, blocks, threads, shared_bytes, words.data()); };
}

struct LaunchConfig { unsigned sizes[7]; void* stream; };
struct KernelNode { void** function; unsigned sizes[7]; void** parameters; };

int cuLaunchKernelEx(const LaunchConfig* config, void** function, void** parameters, void**) {
  const Work work = kernel_work(function, config->sizes, parameters);
  return work ? enqueue(config->stream, work) : INVALID_VALUE;
}

int cuLaunchKernel(void** function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned shared_bytes, void* stream, void** parameters, void**) {
  const LaunchConfig config = {{blocks, 1, 1, threads, 1, 1, shared_bytes}, stream};
  return cuLaunchKernelEx(&config, function, parameters, nullptr);
}

int cuGraphExecKernelNodeSetParams_v2(Graph* graph, size_t node, const KernelNode* launch) {
  ++emulator_counts.updates;
  return (graph->at(node - 1) = kernel_work(launch->function, launch->sizes, launch->parameters)) ? SUCCESS : INVALID_VALUE;
}

int cuModuleLoadData(char** module, const char* path_or_key) { return *module = strdup(path_or_key), SUCCESS; }
int cuModuleGetFunction(void*** function, char* module, const char* name) {
  *function = new void*[5]{nullptr, nullptr, nullptr, module, strdup(name)};
  return module[0] != '/' || open_kernel(*function, module) ? SUCCESS : INVALID_VALUE;
}
int cuMemHostAlloc(void** address, size_t size, unsigned) { return !(*address = calloc(size, 1)); }
int cuMemAlloc_v2(void** address, size_t size) { return posix_memalign(address, 256, size); }
int cuMemFree_v2(void* address) { return free(address), SUCCESS; }
int cuMemAllocAsync(void** address, size_t size, void*) { return cuMemAlloc_v2(address, size); }
int cuMemFreeAsync(void* address, void*) { return cuMemFree_v2(address); }
int cuMemcpyAsync(void* to, void* from, size_t size, void* stream) { return enqueue(stream, [=] { return memcpy(to, from, size), 0; }); }
int cuMemsetD8Async(void* to, unsigned char byte, size_t size, void* stream) { return enqueue(stream, [=] { return memset(to, byte, size), 0; }); }
int cuFuncGetAttribute(int* value, int, void*) { return *value = 0, SUCCESS; }
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 9 : attribute == 16 ? 132 : 0, SUCCESS; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = ARENA_BYTES / 2, SUCCESS; }
int cuGetErrorString(int status, const char** text) {
  *text = status == ILLEGAL_ADDRESS ? "illegal address" : status == MISALIGNED_ADDRESS ? "misaligned address"
          : status == DEADLOCK      ? "deadlock"        : "invalid value";
  return SUCCESS;
}

#define NOTHING(name) int name() { return SUCCESS; }
NOTHING(cuDeviceGet) NOTHING(cuDevicePrimaryCtxRetain) NOTHING(cuCtxPushCurrent_v2) NOTHING(cuCtxPopCurrent_v2)
NOTHING(cuFuncSetAttribute) NOTHING(cuCtxSetCurrent) NOTHING(cuModuleUnload) NOTHING(cuStreamSynchronize) NOTHING(cuThreadExchangeStreamCaptureMode)
}

#include "mma.cpp"
#include "cublaslt.cpp"
#include "cudnn.cpp"

// Chooses an archive's code for a device, and loads it.

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "standalone.h"

enum { MOST_SHARED_BYTES = 97 };                // A device's attribute.
enum { STATIC_SHARED = 1, DYNAMIC_SHARED = 8 };  // A function's.

#define LOADER_ENTRIES(ENTRY)                                 \
  ENTRY(cuInit, (unsigned))                                   \
  ENTRY(cuDeviceGetCount, (int*))                             \
  ENTRY(cuDriverGetVersion, (int*))                           \
  ENTRY(cuGetErrorString, (int, const char**))                \
  ENTRY(cuModuleLoadData, (void**, const void*))              \
  ENTRY(cuModuleGetFunction, (void**, void*, const char*))    \
  ENTRY(cuFuncGetAttribute, (int*, int, void*))               \
  ENTRY(cuFuncSetAttribute, (void*, int, int))

static struct {
#define LOADER_DECLARE(name, parameters) int(*name) parameters;
  LOADER_ENTRIES(LOADER_DECLARE)
  void* handle;
} driver;

static Loaded* all_loaded;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

void* find_driver(void) {
  void* handle = driver.handle ? NULL : dlopen("libcuda.so.1", RTLD_NOW);
#define LOADER_LOAD(name, parameters) \
  if (!handle || !(driver.name = dlsym(handle, #name))) return driver.handle;
  LOADER_ENTRIES(LOADER_LOAD)
  int count = 0;
  return driver.handle = !driver.cuInit(0) && !driver.cuDeviceGetCount(&count) && count ? handle : NULL;
}

// A cubin runs on later cards of its major version, and under any driver of its compiler's. PTX runs on all later cards,
// under a driver that is as new as its compiler.
static const StoredCard* card_for(const Archive* archive, const Gpu* gpu, Message* why_not) {
  int device = 0, shared_bytes = 0, version = 0;
  gpu->cuDeviceGet(&device, gpu->ordinal);
  gpu->cuDeviceGetAttribute(&shared_bytes, MOST_SHARED_BYTES, device);
  driver.cuDriverGetVersion(&version);
  const int needed = archive->cuda_version;
  for (const StoredCard* card = archive->cards; card < archive->cards + archive->card_count; ++card) {
    if (card->architecture > gpu->architecture || card->shared_bytes > (size_t)shared_bytes) continue;
    if (!card->is_ptx && card->architecture / 10 != gpu->architecture / 10) continue;
    if (card->is_ptx ? version >= needed : version / 1000 >= needed / 1000) return card;
    say(why_not, "This model was compiled by CUDA %d.%d, and the NVIDIA driver supports %d.%d. Upgrade the driver, or run "
                 "`ort-ops compile --arch sm_%d` with CUDA %d.", needed / 1000, needed % 1000 / 10, version / 1000, version % 1000 / 10,
        gpu->architecture, version / 1000);
    return NULL;
  }
  say(why_not, "This model has no code for GPU %d, which is sm_%d. Run `ort-ops compile` with --arch sm_%d.", gpu->ordinal, gpu->architecture, gpu->architecture);
  return NULL;
}

static bool load_kernel(const StoredCard* card, size_t number, void** function, Message* why_not) {
  void* module;
  int status, static_bytes;
  if (!(status = driver.cuModuleLoadData(&module, card->images.texts[number])) &&
      !(status = driver.cuModuleGetFunction(function, module, card->names.texts[number])) &&
      !(status = driver.cuFuncGetAttribute(&static_bytes, STATIC_SHARED, *function)) &&
      !(status = driver.cuFuncSetAttribute(*function, DYNAMIC_SHARED, card->shared_bytes - static_bytes))) {
    return true;
  }
  const char* cause = NULL;
  driver.cuGetErrorString(status, &cause);
  return say(why_not, "The NVIDIA driver did not load a kernel for sm_%d: %s (%d).", card->architecture, cause ? cause : "unknown error", status);
}

// A copy in which each LAUNCH has its kernel's handle. Its `first` is null if there is no memory.
static Plans linked(Plans plans, void* const* functions) {
  int64_t* words = malloc(plans.size_bytes + 1);
  plans.first = words ? memcpy(words, plans.first, plans.size_bytes) : NULL;
  for (size_t n = 0; words && n < plans.count; ++n) {
    const int64_t* end = words + 2 + words[0];
    for (words += 2; words < end; words += 3 + words[2]) {
      if (words[0] == LAUNCH) words[1] = (int64_t)functions[words[1]];
    }
  }
  return plans;
}

static bool load_card(Loaded* loaded, const StoredCard* card, Message* why_not) {
  const Gpu* gpu = loaded->gpu;
  void **functions = calloc(card->names.count + 1, sizeof(void*)), *popped;
  if (!functions || gpu->cuCtxPushCurrent(gpu->context)) return free(functions), say(why_not, "ort_ops cannot use GPU %d.", gpu->ordinal);
  int mode = RELAXED_CAPTURE;  // Another thread may be capturing.
  gpu->cuThreadExchangeStreamCaptureMode(&mode);
  bool done = true;
  for (size_t n = 0; done && n < card->names.count; ++n) done = load_kernel(card, n, &functions[n], why_not);
  gpu->cuThreadExchangeStreamCaptureMode(&mode);
  gpu->cuCtxPopCurrent(&popped);
  for (size_t n = 0; done && n < loaded->archive->stage_count; ++n) {
    const StoredShelf* stored = &card->shelves[n];
    LoadedStage* stage = &loaded->stages[n];
    *stage = (LoadedStage){bridge_shelf(-1, 0), linked(stored->plans, functions), linked(stored->refusals, functions), &stored->messages};
    done = (stage->shelf && stage->plans.first && stage->refusals.first &&
            bridge_stock(stage->shelf, (const int64_t*)stage->plans.first, stage->plans.size_bytes, stage->plans.count, stored->specialised)) ||
           say(why_not, "ort_ops is out of memory.");
  }
  free(functions);
  return done;
}

static Loaded* load(const Archive* archive, int device, Message* why_not) {
  Loaded* loaded = calloc(1, sizeof(Loaded) + archive->stage_count * sizeof(LoadedStage));
  if (!loaded) return say(why_not, "ort_ops is out of memory."), NULL;
  *loaded = (Loaded){archive, bridge_gpu(driver.handle, device), (LoadedStage*)(loaded + 1), all_loaded};
  if (!loaded->gpu) say(why_not, "ort_ops cannot use GPU %d. Check nvidia-smi, and upgrade the driver.", device);
  const StoredCard* card = loaded->gpu ? card_for(archive, loaded->gpu, why_not) : NULL;
  if (!card || !load_card(loaded, card, why_not)) return free(loaded), NULL;
  // Kernels that were compiled for an older card do not wait for the one in front, so they must not overlap it.
  loaded->gpu->can_overlap &= card->architecture >= FIRST_TO_OVERLAP;
  return all_loaded = loaded;
}

const Loaded* load_on(const Archive* archive, int device, Message* why_not) {
  pthread_mutex_lock(&loading);
  const Loaded* loaded = all_loaded;
  while (loaded && (loaded->archive != archive || loaded->gpu->ordinal != device)) loaded = loaded->next;
  if (!loaded) loaded = load(archive, device, why_not);
  pthread_mutex_unlock(&loading);
  return loaded;
}

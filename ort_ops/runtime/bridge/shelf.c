// The plans that nodes share: which one runs a call, and when a specialised one is asked for.

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bridge.h"

// Sizes that never recur, as those of a growing cache, still share a specialised plan. So one run in this many asks.
enum { RUNS_A_REQUEST = 32 };
// A hint says which plan to try first. From its low bits up: the plan's number, the shelf's edition, a hash of sizes.
enum { NUMBER_BITS = 8, HASH_SHIFT = 24 };
enum { NO_THREAD, EVERY_THREAD };

struct Shelf {
  pthread_rwlock_t lock;  // Guards the next four. No thread waits for the GIL while it holds this.
  const Plan** plans;     // In the order to try, the specialised ones first. Their words follow in the same block.
  size_t specialised, count;
  uint16_t edition;           // Counts the changes to the plans.
  atomic_uintptr_t diverted;  // The thread whose calls are left to Python.
  int bell;  // Where `number` is written to ask for a plan, or -1.
  int64_t number;
  atomic_flag asking;
  int64_t* request;  // The signature that was asked about.
  size_t request_length;
};

EXPORT Shelf* bridge_shelf(int bell, int64_t number) {
  Shelf* shelf = calloc(1, sizeof(Shelf));
  if (!shelf) return NULL;
  shelf->bell = bell;
  shelf->number = number;
  pthread_rwlockattr_t preference;
  pthread_rwlockattr_init(&preference);
#ifdef __GLIBC__
  // By default, threads that keep replaying would lock out for good the one that has a plan to add.
  pthread_rwlockattr_setkind_np(&preference, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
#endif
  pthread_rwlock_init(&shelf->lock, &preference);
  pthread_rwlockattr_destroy(&preference);
  return shelf;
}

EXPORT void bridge_free_shelf(Shelf* shelf) {
  pthread_rwlock_destroy(&shelf->lock);
  free(shelf->plans);
  free(shelf->request);
  free(shelf);
}

// Replaces the plans by those that `words` holds one after another. Returns whether there was memory for them.
EXPORT bool bridge_stock(Shelf* shelf, const int64_t* words, size_t size_bytes, size_t count, size_t specialised) {
  const Plan** plans = malloc(count * sizeof(Plan*) + size_bytes + 1);
  if (!plans) return false;
  const Plan* plan = memcpy(plans + count, words, size_bytes);
  for (size_t number = 0; number < count; ++number, plan = (const Plan*)(plan->words + plan->length)) plans[number] = plan;
  pthread_rwlock_wrlock(&shelf->lock);
  free(shelf->plans);
  shelf->plans = plans;
  shelf->specialised = specialised;
  shelf->count = count;
  ++shelf->edition;
  pthread_rwlock_unlock(&shelf->lock);
  ++plan_edition;
  return true;
}

EXPORT void bridge_divert(Shelf* shelf, uintptr_t thread) { atomic_store(&shelf->diverted, thread); }

EXPORT const int64_t* bridge_request(const Shelf* shelf, size_t* length) {
  *length = shelf->request_length;
  return shelf->request;
}

// An engine asks only as it records a tape, so a stage that had to wait its turn needs a reason to be recorded again.
EXPORT void bridge_close_request(Shelf* shelf) {
  atomic_flag_clear(&shelf->asking);
  ++plan_edition;
}

static uint64_t hash_of_sizes(const Call* call) {
  uint64_t hash = 0;
  const Extent *input = call->inputs, *end = input + call->input_count;
  for (size_t place = 0; place < call->length; ++place) {
    if (input < end && input->place == place) ++input;
    else hash = mixed(hash, call->words[place]);
  }
  return hash >> HASH_SHIFT;
}

static void ask(Shelf* shelf, const Call* call) {
  if (atomic_flag_test_and_set(&shelf->asking)) return;
  int64_t* request = realloc(shelf->request, call->length * sizeof(int64_t));
  if (request) {
    shelf->request = memcpy(request, call->words, call->length * sizeof(int64_t));
    shelf->request_length = call->length;
  }
  if (!request || write(shelf->bell, &shelf->number, sizeof shelf->number) < 0) atomic_flag_clear(&shelf->asking);
}

// Returns the number of the plan that ran the call, or the count of plans. One that does not fit costs some 150 ns.
static size_t first_fit(const Shelf* shelf, size_t hinted, Call* call, int* slot) {
  if (hinted < shelf->count && replay(shelf->plans[hinted], call, slot)) return hinted;
  size_t number = 0;
  while (number < shelf->count && (number == hinted || !replay(shelf->plans[number], call, slot))) ++number;
  return number;
}

bool is_diverted(const Shelf* shelf) {
  const uintptr_t diverted = atomic_load_explicit(&shelf->diverted, memory_order_relaxed);
  return diverted != NO_THREAD && (diverted == EVERY_THREAD || diverted == (uintptr_t)pthread_self());
}

bool replay_any(Call* call) {
  Node* node = call->node;
  Shelf* shelf = node->shelf;
  int slot = -1, capturing = 0;
  // A capture is left to Python, which keeps the graph's kernels loaded and refuses a node that must wait.
  if (!is_taped(call) && (is_diverted(shelf) || node->gpu->cuStreamIsCapturing(call->stream, &capturing) || capturing)) return false;
  const uint64_t hash = hash_of_sizes(call);
  _Atomic uint64_t* recent = &node->recent[hash % RECENT_SIZES];
  uint64_t hint = atomic_load_explicit(recent, memory_order_relaxed);
  const bool recurs = hint >> HASH_SHIFT == hash;
  if (!recurs) hint = atomic_load_explicit(&node->last_specialised, memory_order_relaxed);

  pthread_rwlock_rdlock(&shelf->lock);
  const size_t fit = first_fit(shelf, (uint16_t)(hint >> NUMBER_BITS) == shelf->edition ? (uint8_t)hint : SIZE_MAX, call, &slot);
  const bool done = fit < shelf->count, is_specialised = fit < shelf->specialised;
  hint = hash << HASH_SHIFT | shelf->edition << NUMBER_BITS | fit;
  pthread_rwlock_unlock(&shelf->lock);

  close_mailbox(call, slot, done);
  if (!done) return false;
  atomic_store_explicit(recent, hint, memory_order_relaxed);
  if (is_specialised) atomic_store_explicit(&node->last_specialised, hint, memory_order_relaxed);
  else if (shelf->bell >= 0 && (recurs || ++node->general_runs % RUNS_A_REQUEST == 0)) ask(shelf, call);
  return true;
}

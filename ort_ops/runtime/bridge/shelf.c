// The plans that nodes share: which one runs a call, and when a specialised one is asked for.

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bridge.h"

// Sizes that never recur, as those of a growing cache, still share a specialised plan. So one run in this many asks.
enum { RUNS_A_REQUEST = 32 };

struct Shelf {
  pthread_rwlock_t lock;  // Guards the next three. No thread waits for the GIL while it holds this.
  const Plan** plans;     // The specialised ones, then the general ones. Their words follow in the same block.
  size_t specialised, count;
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
EXPORT bool bridge_stock(Shelf* shelf, const int64_t* words, size_t size_bytes, size_t specialised, size_t general) {
  const size_t count = specialised + general;
  const Plan** plans = malloc(count * sizeof(Plan*) + size_bytes + 1);
  if (!plans) return false;
  const Plan* plan = memcpy(plans + count, words, size_bytes);
  for (size_t number = 0; number < count; ++number, plan = (const Plan*)(plan->words + plan->length)) plans[number] = plan;
  pthread_rwlock_wrlock(&shelf->lock);
  free(shelf->plans);
  shelf->plans = plans;
  shelf->specialised = specialised;
  shelf->count = count;
  pthread_rwlock_unlock(&shelf->lock);
  return true;
}

EXPORT const int64_t* bridge_request(const Shelf* shelf, size_t* length) {
  *length = shelf->request_length;
  return shelf->request;
}

EXPORT void bridge_close_request(Shelf* shelf) { atomic_flag_clear(&shelf->asking); }

// Whether the node has lately run a general plan on these sizes, or has run many since it last asked.
static bool deserves_plan(const Call* call) {
  Node* node = call->node;
  uint64_t hash = 0;
  const Extent *input = call->inputs, *end = input + call->input_count;
  for (size_t place = 0; place < call->length; ++place) {
    if (input < end && input->place == place) ++input;
    else hash = (hash ^ hash >> 32 ^ call->words[place]) * 0x9e3779b97f4a7c15;
  }
  const bool recurs = atomic_exchange_explicit(&node->recent[(hash >> 32) % RECENT_SIZES], hash, memory_order_relaxed) == hash;
  return atomic_fetch_add_explicit(&node->general_runs, 1, memory_order_relaxed) % RUNS_A_REQUEST == RUNS_A_REQUEST - 1 || recurs;
}

static void ask(Shelf* shelf, const Call* call) {
  if (atomic_flag_test_and_set(&shelf->asking)) return;
  int64_t* request = realloc(shelf->request, call->length * sizeof(int64_t));
  if (request) {
    shelf->request = memcpy(request, call->words, call->length * sizeof(int64_t));
    shelf->request_length = call->length;
  }
  if (!request || write(shelf->bell, &shelf->number, sizeof shelf->number) < 0) bridge_close_request(shelf);
}

bool replay_any(Call* call) {
  Node* node = call->node;
  Shelf* shelf = node->shelf;
  int slot = -1, capturing = 0;
  // A capture is left to Python, which keeps the graph's kernels loaded and refuses a node that must wait.
  if (node->gpu->is_capturing(call->stream, &capturing) || capturing) return false;
  pthread_rwlock_rdlock(&shelf->lock);
  const size_t last = atomic_load_explicit(&node->last_fit, memory_order_relaxed), specialised = shelf->specialised;
  size_t fit = last;
  bool done = last < specialised && replay(shelf->plans[last], call, &slot);
  for (size_t number = 0; number < shelf->count && !done; ++number) {
    done = (number != last || last >= specialised) && replay(shelf->plans[fit = number], call, &slot);
  }
  pthread_rwlock_unlock(&shelf->lock);
  close_mailbox(call, slot, done);
  if (done && fit != last && fit < specialised) atomic_store_explicit(&node->last_fit, fit, memory_order_relaxed);
  if (done && fit >= specialised && shelf->bell >= 0 && deserves_plan(call)) ask(shelf, call);
  return done;
}

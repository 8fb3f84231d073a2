// Keeps the tapes of an engine's recent calls, and decides which of them get a CUDA graph.
//
// A call with the sizes and addresses of a kept tape launches that. Any other is recorded. If a kept tape has the same
// kernels, as when a cache has grown by a token, the new one takes its place and updates its graph. A library's call
// cannot be updated, so the few that change become loose. The first call of a kind launches directly.

#include <stdlib.h>
#include <string.h>

#include "engine.h"

enum { MOST_TAPES = 64, RECENT_MISSES = 256, MOST_FAILURES = 8 };
enum { SETTLED = 8 };  // After so many calls, sizes and addresses get a tape to themselves.
enum { IDLE_RUNS = 4096 };  // A capture takes as long as several runs, so only a graph that is unused so long gives way.

typedef struct {
  Tape tape;
  Graph* graph;
  bool* loose;  // By launch.
  bool busy, wants_graph;
  unsigned routine_edition;  // Of its graph.
  size_t repeats;            // Of the very same call.
  uint64_t last_run;         // 0 for an empty one.
} Kept;

struct Tapes {
  pthread_mutex_t lock;  // Guards all but a busy entry, which belongs to its run.
  uint64_t runs;
  atomic_int failures_left;  // Of captures.
  struct { uint64_t hash, count; } misses[RECENT_MISSES];
  Kept kept[MOST_TAPES];
};

#define EACH_FREE(each, tapes) \
  for (Kept* each = (tapes)->kept; each < (tapes)->kept + MOST_TAPES; ++each) if (!each->busy)

static void free_tape(Tape* tape) {
  free(tape->sizes.at);
  free(tape->addresses.at);
  free(tape->outputs.at);
  free(tape->launches.at);
  *tape = (Tape){0};
}

static void drop_graph(Gpu* gpu, Kept* kept) {
  destroy_graph(gpu, kept->graph);
  kept->graph = NULL;
}

Tapes* create_tapes(bool with_graphs) {
  Tapes* tapes = calloc(1, sizeof(Tapes));
  if (!tapes) return NULL;
  pthread_mutex_init(&tapes->lock, NULL);
  tapes->failures_left = with_graphs ? MOST_FAILURES : 0;
  return tapes;
}

void destroy_tapes(Gpu* gpu, Tapes* tapes) {
  EACH_FREE(each, tapes) {
    drop_graph(gpu, each);
    free_tape(&each->tape);
    free(each->loose);
  }
  pthread_mutex_destroy(&tapes->lock);
  free(tapes);
}

// ---- Finding a kept tape

static bool equal(const Words* a, const Words* b) { return a->length == b->length && !memcmp(a->at, b->at, a->length * sizeof(int64_t)); }

static bool is_same(const int64_t* a, const int64_t* b) { return a[2] == b[2] && !memcmp(a + 3, b + 3, a[2] * sizeof(int64_t)); }

static Kept* claim(Tapes* tapes, Kept* kept) {
  if (kept) kept->busy = true, kept->last_run = tapes->runs + 1;
  pthread_mutex_unlock(&tapes->lock);
  return kept;
}

static void unclaim(Tapes* tapes, Kept* kept, bool has_run) {
  pthread_mutex_lock(&tapes->lock);
  if (kept) kept->busy = false;
  tapes->runs += has_run;
  pthread_mutex_unlock(&tapes->lock);
}

static Kept* claim_equal(Tapes* tapes, const Tape* tape, bool with_addresses) {
  Kept* found = NULL;
  pthread_mutex_lock(&tapes->lock);
  EACH_FREE(each, tapes) {
    if (each->last_run <= (found ? found->last_run : 0) || !equal(&each->tape.sizes, &tape->sizes)) continue;
    if (!with_addresses || equal(&each->tape.addresses, &tape->addresses)) found = each;
  }
  return claim(tapes, found);
}

// How many more launches must become loose for `kept` to take `tape`, or SIZE_MAX if a graph would then be of little use.
static size_t distance(const Kept* kept, const Tape* tape) {
  if (kept->tape.launch_count != tape->launch_count) return SIZE_MAX;
  size_t calls = 0, loose = 0, changed = 0;
  const int64_t *old = kept->tape.launches.at, *launch = tape->launches.at;
  for (size_t n = 0; n < tape->launch_count; ++n, old = next_launch(old), launch = next_launch(launch)) {
    if (old[0] != launch[0] || old[1] != launch[1] || old[2] != launch[2]) return SIZE_MAX;
    calls += launch[0] == CALL;
    loose += kept->loose[n];
    changed += launch[0] == CALL && !kept->loose[n] && !is_same(old, launch);
  }
  return loose + changed <= 2 || 2 * (loose + changed) <= calls ? changed : SIZE_MAX;
}

static size_t count_miss(Tapes* tapes, const Tape* tape) {
  uint64_t hash = 0;
  for (size_t n = 0; n < tape->sizes.length; ++n) hash = mixed(hash, tape->sizes.at[n]);
  for (size_t n = 0; n < tape->addresses.length; ++n) hash = mixed(hash, tape->addresses.at[n]);
  typeof(&tapes->misses[0]) miss = &tapes->misses[(hash >> 32) % RECENT_MISSES];
  if (miss->hash != hash) miss->hash = hash, miss->count = 0;
  return ++miss->count;
}

// The place for a call that no kept tape is the same as. There may be none.
static Kept* claim_place(Tapes* tapes, const Tape* tape) {
  Kept *nearest = NULL, *spare = NULL;
  size_t least = SIZE_MAX;
  pthread_mutex_lock(&tapes->lock);
  EACH_FREE(each, tapes) {
    if (each->graph && each->last_run + IDLE_RUNS > tapes->runs && each->repeats >= SETTLED) continue;
    const size_t changes = each->last_run ? distance(each, tape) : SIZE_MAX;
    if (changes < least || (changes == least && nearest && each->last_run > nearest->last_run)) nearest = each, least = changes;
    const bool can_go = !each->graph || each->last_run + IDLE_RUNS <= tapes->runs;
    if (can_go && (!spare || each->last_run < spare->last_run)) spare = each;
  }
  // Two calls that take turns would otherwise update one graph for ever.
  const bool deserves_own = count_miss(tapes, tape) >= SETTLED && spare;
  return claim(tapes, nearest && !deserves_own ? nearest : spare);
}

// ---- Running

// Moves `tape` into `kept`, unless there is no memory.
static bool keep(Gpu* gpu, Kept* kept, Tape* tape) {
  const size_t changes = kept->loose ? distance(kept, tape) : SIZE_MAX;
  if (changes == SIZE_MAX) {
    bool* loose = calloc(tape->launch_count + 1, sizeof(bool));
    if (!loose) return false;
    free(kept->loose);
    kept->loose = loose;
  } else {
    const int64_t *old = kept->tape.launches.at, *launch = tape->launches.at;
    for (size_t n = 0; changes && n < tape->launch_count; ++n, old = next_launch(old), launch = next_launch(launch)) {
      kept->loose[n] |= launch[0] == CALL && !is_same(old, launch);
    }
  }
  if (kept->graph && (changes || !update(gpu, kept->graph, &kept->tape, tape))) drop_graph(gpu, kept);
  kept->wants_graph = changes != SIZE_MAX;
  kept->repeats = equal(&kept->tape.sizes, &tape->sizes) && equal(&kept->tape.addresses, &tape->addresses) ? kept->repeats + 1 : 0;
  free_tape(&kept->tape);
  kept->tape = *tape;
  *tape = (Tape){0};
  return true;
}

static void repeat(Gpu* gpu, Kept* kept) {
  kept->wants_graph = true;
  if (++kept->repeats != 2 * SETTLED || !memchr(kept->loose, true, kept->tape.launch_count)) return;
  memset(kept->loose, false, kept->tape.launch_count);
  drop_graph(gpu, kept);
}

static bool launch_kept(Gpu* gpu, Tapes* tapes, Kept* kept, void* stream) {
  const unsigned edition = atomic_load(&routine_edition);
  if (kept->graph && kept->routine_edition != edition) drop_graph(gpu, kept);
  if (!kept->graph && kept->wants_graph && tapes->failures_left > 0) {
    kept->routine_edition = edition;
    if (!(kept->graph = capture(gpu, &kept->tape, kept->loose))) --tapes->failures_left;
  }
  if (kept->graph) return launch_graph(gpu, kept->graph, &kept->tape, stream);
  return launch_directly(gpu, kept->tape.launches.at, kept->tape.launch_count, stream);
}

static bool note_sizes(const Call* call, Tape* tape) {
  if (!append(&tape->sizes, call->words, call->length)) return false;
  for (size_t n = 0; n < call->input_count; ++n) tape->sizes.at[call->inputs[n].place] = 0;
  return true;
}

// Gets the outputs and the workspace that `like` needs, which has the call's sizes.
static bool note_addresses(Call* call, Tape* tape, const Tape* like, Lease* lease, bool capturing) {
  static const int64_t on_host = 0;  // Its elements count, and they are among the sizes.
  bool noted = lease_workspace(call, lease, like->workspace_bytes, capturing);
  tape->addresses.length = 0;
  for (const Extent* input = call->inputs; noted && input < call->inputs + call->input_count; ++input) {
    noted = append(&tape->addresses, call->words[input->start] == HOST ? &on_host : call->words + input->place, 1);
  }
  for (const int64_t* at = like->outputs.at; noted && at < like->outputs.at + like->outputs.length; at += 2 + at[1]) {
    const int64_t address = bridge_output(call, at[0], at + 2, at[1]);
    noted = address != -1 && append(&tape->addresses, &address, 1);
  }
  // A recording has a lease even if it then needs none.
  const int64_t workspace = like->workspace_bytes ? lease->address : 0;
  return noted && append(&tape->addresses, &workspace, 1);
}

// Only a recording tells how large the workspace must be. If the one at hand is too small, it is done again.
static bool record(Call* call, Tape* tape, Lease* lease, bool capturing) {
  if (!capturing && !lease_workspace(call, lease, 1, false)) return false;
  while (record_tape(call, tape, lease->address)) {
    if (tape->workspace_bytes <= lease->size_bytes) return note_addresses(call, tape, tape, lease, capturing);
    if (!lease_workspace(call, lease, tape->workspace_bytes, capturing)) break;
  }
  return false;
}

bool run_by_tape(Call* call, bool capturing) {
  Gpu* gpu = call->node->gpu;
  Tapes* tapes = call->node->engine->tapes;
  Tape tape = {0};
  Lease lease = {0};
  bool done = note_sizes(call, &tape);
  Kept* kept = done && !capturing ? claim_equal(tapes, &tape, false) : NULL;
  if (kept && (done = note_addresses(call, &tape, &kept->tape, &lease, false)) && !equal(&kept->tape.addresses, &tape.addresses)) {
    unclaim(tapes, kept, false);
    kept = claim_equal(tapes, &tape, true);
  }
  // The first repeat is recorded too, since that is when the stages ask for specialised plans.
  if (done && kept && kept->repeats && kept->tape.edition == atomic_load(&plan_edition)) {
    repeat(gpu, kept);
    done = launch_kept(gpu, tapes, kept, call->stream);
  } else if (done && (done = record(call, &tape, &lease, capturing))) {
    if (!kept && !capturing) kept = claim_place(tapes, &tape);
    if (kept && keep(gpu, kept, &tape)) done = launch_kept(gpu, tapes, kept, call->stream);
    else done = launch_directly(gpu, tape.launches.at, tape.launch_count, call->stream);
  }
  end_lease(call, &lease, capturing);
  unclaim(tapes, kept, true);
  free_tape(&tape);
  return done;
}

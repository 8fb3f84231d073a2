#include "timing.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_WAITING = 128, MOST_REPEATS = 8, FEWEST_ROUNDS = 4, MOST_ROUNDS = 10, HOLD_NANOSECONDS = 200000 };
// A job that finds the card busy is tried again, after a pause that doubles each time: for over an hour in all.
enum { MOST_ATTEMPTS = 16, FIRST_PAUSE_MILLISECONDS = 125 };
// Like layers make many calls in one run, so it takes this many to show that a size recurs. So does a capture.
enum { RECURRING_CALLS = 512 };
// Every element is a small number that is no zero: the card multiplies zeros faster.
enum { FILL = 0x2d };
// Larger work is left to the heuristics, so that timing never takes much of the card.
static const double MOST_BYTES = 192 << 20, MOST_OPERATIONS = 1e12;
// One timing holds about this many operations, in repeats of small work.
static const double OPERATIONS_A_TIMING = 2e10;
static const float MARGIN = 0.97f, EVENT_ERROR_MILLISECONDS = 0.001f;

struct Bench {
  const Gpu* gpu;
  void *stream, *events[2], *memory;
  bool was_busy;
};

typedef struct {
  const Gpu* gpu;
  void (*run)(Bench*, const void*);
  void* item;  // Null where there is no job.
  int attempts;
  int64_t due_milliseconds;
} Job;

typedef struct {
  int (*queue)(void*, int, void*);
  void* context;
  int repeats;
} Work;

typedef struct {
  bool runs;
  float best, second;
} Candidate;

static atomic_int warming;
static Job jobs[MOST_WAITING];
static pthread_t thread;
static bool has_thread;
static atomic_bool stopping;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

bool recurs(const Gpu* gpu, uint64_t calls, void* stream) {
  int capturing = 0;
  return calls >= RECURRING_CALLS || warming || (stream && !gpu->cuStreamIsCapturing(stream, &capturing) && capturing);
}

// Unlike cuMemFree, freeing in stream order makes no other stream wait.
void* bench_memory(Bench* bench, size_t size_bytes) {
  if (size_bytes > MOST_BYTES || bench->gpu->cuMemAllocAsync(&bench->memory, size_bytes, bench->stream)) return bench->memory = NULL;
  return bench->gpu->cuMemsetD8Async(bench->memory, FILL, size_bytes, bench->stream) ? NULL : bench->memory;
}

void* bench_stream(const Bench* bench) { return bench->stream; }

// Holds the stream while a timing is queued, since the host takes longer to launch small work than the card to do it.
// A CUDA graph would do too, but no other thread could synchronise the device during its capture.
static void hold_stream(void* unused) { nanosleep(&(struct timespec){.tv_nsec = HOLD_NANOSECONDS}, NULL); }

static bool time_once(const Bench* bench, const Work* work, int number, Candidate* candidate) {
  const Gpu* gpu = bench->gpu;
  void *const *events = bench->events, *stream = bench->stream;
  float elapsed;
  int status = gpu->cuLaunchHostFunc(stream, hold_stream, NULL) ?: gpu->cuEventRecord(events[0], stream);
  for (int n = 0; n < work->repeats; ++n) status = status ?: work->queue(work->context, number, stream);
  if (status || gpu->cuEventRecord(events[1], stream) || gpu->cuEventSynchronize(events[1]) ||
      gpu->cuEventElapsedTime(&elapsed, events[0], events[1])) {
    return false;
  }
  const float slower = elapsed < candidate->best ? candidate->best : elapsed;
  if (elapsed < candidate->best) candidate->best = elapsed;
  if (slower < candidate->second) candidate->second = slower;
  return true;
}

// Other work on the card only ever adds to a time. So the times count once a second timing has confirmed each best one.
static int winner_of(Bench* bench, const Work* work, Candidate* candidates, int count) {
  for (int round = 1; round <= MOST_ROUNDS; ++round) {
    int leader = 0;
    bool confirmed = round >= FEWEST_ROUNDS;
    for (Candidate* each = candidates; each < candidates + count; ++each) {
      if (stopping || (each->runs && !time_once(bench, work, each - candidates, each))) return 0;
      if (each->second < candidates[leader].second) leader = each - candidates;
      confirmed &= each->second * MARGIN <= each->best + EVENT_ERROR_MILLISECONDS;
    }
    if (confirmed) return candidates[leader].second < candidates[0].best * MARGIN ? leader : 0;
  }
  bench->was_busy = true;
  return 0;
}

int fastest(Bench* bench, int count, double operations, int (*queue)(void*, int, void*), void* context) {
  Candidate candidates[MOST_CANDIDATES];
  if (count < 2 || count > MOST_CANDIDATES || operations > MOST_OPERATIONS) return 0;
  const double fitting = 1 + OPERATIONS_A_TIMING / operations;
  const Work work = {queue, context, fitting < MOST_REPEATS ? fitting : MOST_REPEATS};
  // The first use of a kernel loads it.
  for (int n = 0; n < count; ++n) candidates[n] = (Candidate){!stopping && !queue(context, n, bench->stream), INFINITY, INFINITY};
  return candidates[0].runs ? winner_of(bench, &work, candidates, count) : 0;
}

// Returns whether the card was too busy.
static bool run_job(const Job* job) {
  const Gpu* gpu = job->gpu;
  Bench bench = {gpu};
  if (gpu->cuCtxPushCurrent(gpu->context)) return false;
  gpu->cuThreadExchangeStreamCaptureMode(&(int){RELAXED_CAPTURE});  // Or it would end the captures of other threads.
  if (!gpu->cuStreamCreate(&bench.stream, STREAM_NON_BLOCKING) && !gpu->cuEventCreate(&bench.events[0], EVENT_BLOCKING) &&
      !gpu->cuEventCreate(&bench.events[1], EVENT_BLOCKING)) {
    job->run(&bench, job->item);
    if (bench.memory) gpu->cuMemFreeAsync(bench.memory, bench.stream);
    gpu->cuStreamSynchronize(bench.stream);
  }
  for (int n = 0; n < 2 && bench.events[n]; ++n) gpu->cuEventDestroy(bench.events[n]);
  if (bench.stream) gpu->cuStreamDestroy(bench.stream);
  gpu->cuCtxPopCurrent(&(void*){NULL});
  return bench.was_busy;
}

static int64_t milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// New jobs come first. The caller holds `lock`.
static Job* next_job(void) {
  Job* next = NULL;
  for (Job* each = jobs; each < jobs + MOST_WAITING; ++each) {
    if (each->item && (!next || each->due_milliseconds < next->due_milliseconds)) next = each;
  }
  return next;
}

static void* work(void* unused) {
  pthread_mutex_lock(&lock);
  while (!stopping) {
    Job* job = next_job();
    if (!job) {
      pthread_cond_wait(&changed, &lock);
    } else if (job->due_milliseconds > milliseconds()) {
      pthread_cond_timedwait(&changed, &lock, &(struct timespec){job->due_milliseconds / 1000, job->due_milliseconds % 1000 * 1000000});
    } else {
      pthread_mutex_unlock(&lock);
      const bool was_busy = run_job(job);
      pthread_mutex_lock(&lock);
      job->due_milliseconds = milliseconds() + (FIRST_PAUSE_MILLISECONDS << job->attempts);
      if (++job->attempts == MOST_ATTEMPTS || !was_busy) free(job->item), job->item = NULL;
      pthread_cond_broadcast(&changed);
    }
  }
  pthread_mutex_unlock(&lock);
  return unused;
}

EXPORT void bridge_stop_timing(void) {
  pthread_mutex_lock(&lock);
  const bool joins = has_thread;
  has_thread = false, stopping = true;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
  if (joins) pthread_join(thread, NULL);
}

// A child of fork has no such thread, and cannot use CUDA.
static void forget(void) {
  lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;  // A broadcast would wait for that thread to wake.
  has_thread = false, stopping = true;
}

static bool start(void) {
  sigset_t all, before;  // Signals are for the host program's threads.
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  has_thread = !pthread_create(&thread, NULL, work, NULL);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  // This comes after the libraries have started, so it runs before they end, and also if this library is unloaded.
  if (has_thread) atexit(bridge_stop_timing), pthread_atfork(NULL, NULL, forget);
  return has_thread;
}

bool time_later(const Gpu* gpu, void (*job)(Bench*, const void*), const void* item, size_t size_bytes) {
  void* copy = NULL;
  pthread_mutex_lock(&lock);
  Job* vacant = jobs;
  while (vacant < jobs + MOST_WAITING && vacant->item) ++vacant;
  const bool queued = !stopping && vacant < jobs + MOST_WAITING && (has_thread || start()) && (copy = malloc(size_bytes));
  if (queued) {
    *vacant = (Job){gpu, job, memcpy(copy, item, size_bytes)};
    pthread_cond_broadcast(&changed);
  }
  pthread_mutex_unlock(&lock);
  return queued;
}

EXPORT void bridge_warm_libraries(bool begins) {
  warming += begins ? 1 : -1;
  pthread_mutex_lock(&lock);
  for (const Job* job; !begins && !stopping && (job = next_job()) && !job->attempts;) pthread_cond_wait(&changed, &lock);
  pthread_mutex_unlock(&lock);
}

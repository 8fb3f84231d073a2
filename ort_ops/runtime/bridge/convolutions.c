// Runs convolutions in cuDNN, and remembers a plan for each: the heuristics' first, and then the fastest by timing.

#include "convolutions.h"

#include <pthread.h>
#include <string.h>

#include "timing.h"

enum { SETS = 128, RIVALS = 10, BUFFER_ALIGNMENT = 256 };
// One answer of the heuristics serves the sizes within a half of an octave.
enum { RANGES_AN_OCTAVE = 2 };

typedef struct {
  Gpu* gpu;
  Convolution convolution;
} Problem;

typedef struct {
  Problem problem;
  DnnPlan* plan;
  uint64_t last_used, calls;
  bool timed;
} Choice;

#include "choice_table.h"

// Holds the problem's plan for the caller, if it has one. `offered` is taken over, and replaces one if it is `final`.
static DnnPlan* recall(const Problem* problem, DnnPlan* offered, bool final) {
  bool found;
  pthread_mutex_lock(&choosing);
  Choice* choice = place_of(problem, &found);
  if (offered && (final || !found)) {
    DnnPlan* replaced = choice->plan;
    *choice = (Choice){*problem, offered, .timed = final};
    offered = replaced, found = true;
  }
  if (found) choice->last_used = ++now;
  DnnPlan* plan = found ? hold_plan(choice->plan) : NULL;
  pthread_mutex_unlock(&choosing);
  release_plan(offered);
  return plan;
}

static int64_t end_of_range(int64_t size) {
  const int64_t step = ((int64_t)1 << (63 - __builtin_clzll(size))) / RANGES_AN_OCTAVE;
  return step ? (size + step - 1) / step * step : size;
}

// The largest problem of its range. It is the same whichever came first, so that results are too.
static Problem representative(const Problem* problem) {
  Problem largest = *problem;
  Convolution* c = &largest.convolution;
  c->may_time = false;  // What a timing finds is right for one size only.
  c->workspace_bytes = UINT32_MAX;  // The real one grows with the sizes.
  c->batch = end_of_range(c->batch);
  for (Window* each = c->windows; each < c->windows + c->axes; ++each) {
    const int64_t margin = (each->taps - 1) * each->dilation + 1 - each->before - each->after;
    each->size = end_of_range(each->size);
    each->count = c->transposed ? (each->size - 1) * each->stride + margin : (each->size - margin) / each->stride + 1;
  }
  return largest;
}

static DnnPlan* choose(Dnn* dnn, const Problem* problem) {
  DnnPlan *plan = recall(problem, NULL, false), *like = NULL;
  if (plan) return plan;
  const Problem largest = representative(problem);
  if (memcmp(&largest, problem, sizeof largest) && (like = choose(dnn, &largest))) {
    plan = plan_of(dnn, &problem->convolution, recipe_of(like));
    release_plan(like);
  }
  return plan || suggest_plans(dnn, &problem->convolution, &plan, 1) ? recall(problem, plan, false) : NULL;
}

typedef struct {
  Dnn* dnn;
  DnnPlan* plans[1 + RIVALS];  // The first is the one in use.
  int64_t addresses[ROLES];
} Contest;

static int queue_candidate(void* context, int candidate, void* stream) {
  const Contest* contest = context;
  return convolve(contest->dnn, contest->plans[candidate], contest->addresses, stream);
}

// Gives the tensors offsets in one buffer, and returns its size.
static size_t lay_out(const Convolution* c, int64_t* addresses, double* operations) {
  int64_t pixels = c->batch, windows = c->batch, weights = c->channels / c->groups * c->filters;
  for (const Window* each = c->windows; each < c->windows + c->axes; ++each) {
    pixels *= each->size, windows *= each->count, weights *= each->taps;
  }
  *operations = 2.0 * (c->transposed ? pixels : windows) * weights;
  const int64_t results = windows * c->filters, counts[] = {pixels * c->channels, weights, results, c->has_residual * results, c->filters};
  size_t end = 0;
  for (int role = 0; role < ROLES; ++role) {
    addresses[role] = (end + BUFFER_ALIGNMENT - 1) / BUFFER_ALIGNMENT * BUFFER_ALIGNMENT;
    end = addresses[role] + (role == WORKSPACE ? c->workspace_bytes : counts[role] * (c->type == 1 ? 4 : 2));
  }
  return end;
}

static void hold_contest(Bench* bench, const void* item) {
  const Problem* problem = item;
  Contest contest = {dnn_of(problem->gpu, true), {recall(problem, NULL, false)}};
  double operations;
  const size_t size_bytes = lay_out(&problem->convolution, contest.addresses, &operations);
  const int64_t memory = contest.dnn && contest.plans[0] ? (int64_t)bench_memory(bench, size_bytes) : 0;
  const int count = 1 + (memory ? suggest_plans(contest.dnn, &problem->convolution, contest.plans + 1, RIVALS) : 0);
  for (int role = 0; role < ROLES; ++role) contest.addresses[role] += memory;
  const int winner = fastest(bench, count, operations, queue_candidate, &contest);
  if (winner) {
    release_plan(recall(problem, hold_plan(contest.plans[winner]), true));
    atomic_fetch_add(&routine_edition, 1);
  }
  for (int n = 0; n < count; ++n) release_plan(contest.plans[n]);
}

static void count_call(const Problem* problem, void* stream) {
  bool found;
  pthread_mutex_lock(&choosing);
  Choice* choice = place_of(problem, &found);
  if (found && !choice->timed && recurs(problem->gpu, ++choice->calls, stream)) {
    choice->timed = time_later(problem->gpu, hold_contest, problem, sizeof(Problem));
  }
  pthread_mutex_unlock(&choosing);
}

static bool is_size(int64_t size, int64_t least) { return size >= least && size <= INT32_MAX; }

static bool is_valid(const Convolution* c) {
  bool valid = (c->type == 1 || c->type == 10 || c->type == 16) && (c->axes == 2 || c->axes == 3) && is_size(c->batch, 1) &&
               is_size(c->channels, 1) && is_size(c->filters, 1) && is_size(c->groups, 1) && c->workspace_bytes >= 0;
  for (const Window* each = c->windows; valid && each < c->windows + c->axes; ++each) {
    valid = is_size(each->size, 1) && is_size(each->count, 1) && is_size(each->taps, 1) && is_size(each->stride, 1) &&
            is_size(each->dilation, 1) && is_size(each->before, 0) && is_size(each->after, 1 - each->stride);
  }
  return valid;
}

int run_convolution(Gpu* gpu, const int64_t* words, size_t count, void* stream) {
  Problem problem = {gpu};
  if (count != sizeof(Convolution) / sizeof *words + ROLES) return STATUS_BAD_PARAM;
  memcpy(&problem.convolution, words, sizeof(Convolution));
  if (!problem.convolution.batch) return 0;
  if (!is_valid(&problem.convolution)) return STATUS_BAD_PARAM;
  Dnn* dnn = dnn_of(gpu, false);
  DnnPlan* plan = dnn ? choose(dnn, &problem) : NULL;
  const int status = plan ? convolve(dnn, plan, words + count - ROLES, stream) : STATUS_NOT_SUPPORTED;
  release_plan(plan);
  if (!status && problem.convolution.may_time) count_call(&problem, stream);
  return status;
}

// Remembers an algorithm for each product: the heuristics' first, and then the fastest by timing.
//
// cuBLASLt takes 3 to 5 ms to load an algorithm's kernel at its first use, and most ranges of rows get another one. So a
// call that is the first of its range borrows the algorithm of a range that has run, while the thread loads its own.

#include <pthread.h>
#include <string.h>

#include "products.h"
#include "timing.h"

enum { SETS = 512 };
// From this many rows on, one answer of the heuristics, which take 180 µs, serves an eighth of an octave.
enum { FEWEST_SHARING_ROWS = 32, RANGES_AN_OCTAVE = 8, MOST_LENDING_ROWS = 1 << 24 };

// An algorithm replaces one of an earlier origin.
typedef enum { NONE, BORROWED, SUGGESTED, FASTEST } Origin;

typedef struct {
  Problem problem;
  Algorithm algorithm;
  Origin origin;
  uint64_t last_used, calls;
  bool timed;
} Choice;

#include "choice_table.h"

// Offers `algorithm`, unless its `origin` is NONE. Leaves the problem's algorithm there, and returns the origin of that.
static Origin exchange(const Problem* problem, Algorithm* algorithm, Origin origin) {
  bool found;
  pthread_mutex_lock(&choosing);
  Choice* choice = place_of(problem, &found);
  if (origin > (found ? choice->origin : NONE)) *choice = (Choice){*problem, *algorithm, origin}, found = true;
  if (found) choice->last_used = ++now, *algorithm = choice->algorithm, origin = choice->origin;
  pthread_mutex_unlock(&choosing);
  return origin;
}

static Origin recall(const Problem* problem, Algorithm* algorithm) { return exchange(problem, algorithm, NONE); }

void adopt(const Problem* problem, Algorithm algorithm) {
  exchange(problem, &algorithm, FASTEST);
  atomic_fetch_add(&routine_edition, 1);
}

// Whether the rows can change while the layouts stay as they are.
static bool has_ranges(const Form* form) { return form->batch == 1 && !form->layouts[LEFT].transposed; }

static int64_t end_of_range(int64_t rows) {
  const int64_t step = rows < FEWEST_SHARING_ROWS ? 1 : ((int64_t)1 << (63 - __builtin_clzll(rows))) / RANGES_AN_OCTAVE;
  return (rows + step - 1) / step * step;
}

// The problem with the most rows of its range. It is the same whichever came first, so that results are too.
static Problem representative(const Problem* problem) {
  Problem widest = *problem;
  widest.form.may_time = false;  // What a loan or a timing gives is for one size only.
  if (has_ranges(&problem->form)) widest.form.rows = end_of_range(problem->form.rows);
  return widest;
}

// From the nearest range above, which cannot take longer than it does there. One within an octave below beats a far one.
static bool borrow(const Problem* problem, Algorithm* algorithm) {
  const int64_t rows = problem->form.rows;
  Problem lender = representative(problem);
  bool found = false;
  for (int64_t next = rows / 2 < FEWEST_SHARING_ROWS ? FEWEST_SHARING_ROWS : rows / 2; next <= (found ? 2 * rows : MOST_LENDING_ROWS);) {
    Algorithm offered;
    lender.form.rows = end_of_range(next);
    next = lender.form.rows + 1;
    if (!recall(&lender, &offered) || !suits(problem, &offered)) continue;
    *algorithm = offered, found = true;
    if (next > rows) break;
  }
  return found;
}

static void load_range(Bench* bench, const void* item) {
  const Problem* widest = item;
  Suggestion first;
  if (recall(widest, &first.algorithm) || suggest(widest, &first, &(int){1})) return;
  load_kernel(bench, widest, &first.algorithm);
  exchange(widest, &first.algorithm, SUGGESTED);
}

int choose_algorithm(const Problem* problem, void* stream, Algorithm* algorithm) {
  const Origin origin = recall(problem, algorithm);
  if (origin > BORROWED) return 0;
  const Problem widest = representative(problem);
  Suggestion first;
  // A CUDA graph would keep a borrowed algorithm for good.
  if (problem->form.may_time && has_ranges(&problem->form) && !recall(&widest, &first.algorithm) && !recurs(problem->gpu, 0, stream)) {
    if (origin == BORROWED) return 0;
    if (borrow(problem, algorithm) && time_later(problem->gpu, load_range, &widest, sizeof widest)) {
      exchange(problem, algorithm, BORROWED);
      return 0;
    }
  }
  const bool is_own = !memcmp(&widest, problem, sizeof widest);
  if (is_own || choose_algorithm(&widest, stream, &first.algorithm) ||
      (widest.form.rows != problem->form.rows && !suits(problem, &first.algorithm))) {
    const int status = suggest(problem, &first, &(int){1});
    if (status) return status;
  }
  *algorithm = first.algorithm;
  exchange(problem, algorithm, SUGGESTED);
  return 0;
}

void count_product(const Problem* problem, void* stream) {
  bool found;
  pthread_mutex_lock(&choosing);
  Choice* choice = place_of(problem, &found);
  if (found && choice->origin == SUGGESTED && !choice->timed && recurs(problem->gpu, ++choice->calls, stream)) {
    choice->timed = queue_timing(problem, &choice->algorithm);
  }
  pthread_mutex_unlock(&choosing);
}

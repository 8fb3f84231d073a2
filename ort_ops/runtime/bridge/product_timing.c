// Runs a product's algorithms on memory of their own: to load one, or to find which of the heuristics' is the fastest.

#include "products.h"

enum { RIVALS = 8, BUFFER_ALIGNMENT = 256, ROWS_TO_LOAD = 256 };

typedef struct {
  Problem problem;
  Operands operands;
  Suggestion candidates[1 + RIVALS];  // The first is the one in use.
} Contest;

// Places the operands in the bench's memory, aligned as the real ones are. False if they would take too much.
static bool lay_out(Bench* bench, const Problem* problem, Operands* operands) {
  const Form* form = &problem->form;
  *operands = (Operands){.bias = form->workspace_bytes, .alpha = 1, .beta = 1};
  size_t end = operands->bias + form->columns * element_bytes(form);
  for (int matrix = 0; matrix < MATRICES; ++matrix) {
    if (matrix == ADDEND && !form->has_addend) continue;
    const Layout* layout = &form->layouts[matrix];
    int64_t rows, columns;
    stored_sizes(form, matrix, &rows, &columns);
    operands->matrices[matrix] = (end / BUFFER_ALIGNMENT + 1) * BUFFER_ALIGNMENT + problem->alignments[matrix] % 16;
    end = operands->matrices[matrix] + ((form->batch - 1) * layout->batch_stride + (rows - 1) * layout->leading + columns) * element_bytes(form);
  }
  if (!form->has_addend) operands->matrices[ADDEND] = operands->matrices[OUTPUT_MATRIX];
  const int64_t memory = (int64_t)bench_memory(bench, end);
  for (int matrix = 0; matrix < MATRICES; ++matrix) operands->matrices[matrix] += memory;
  operands->bias += memory, operands->workspace = memory;
  return memory;
}

void load_kernel(Bench* bench, const Problem* problem, const Algorithm* algorithm) {
  Problem shorter = *problem;
  Operands operands;
  if (shorter.form.rows > ROWS_TO_LOAD) shorter.form.rows = ROWS_TO_LOAD;
  if (suits(&shorter, algorithm) && lay_out(bench, &shorter, &operands)) multiply(&shorter, &operands, algorithm, bench_stream(bench));
}

static int queue_candidate(void* context, int candidate, void* stream) {
  const Contest* contest = context;
  return multiply(&contest->problem, &contest->operands, &contest->candidates[candidate].algorithm, stream);
}

static void hold(Bench* bench, const void* item) {
  Contest contest = *(const Contest*)item;
  const Form* form = &contest.problem.form;
  int rivals = RIVALS;
  if (suggest(&contest.problem, contest.candidates + 1, &rivals) || !lay_out(bench, &contest.problem, &contest.operands)) return;
  const double operations = 2.0 * form->batch * form->rows * form->columns * form->inner;
  const int winner = fastest(bench, 1 + rivals, operations, queue_candidate, &contest);
  if (winner) adopt(&contest.problem, contest.candidates[winner].algorithm);
}

bool queue_timing(const Problem* problem, const Algorithm* current) {
  const Contest contest = {*problem, .candidates = {{*current}}};
  return time_later(problem->gpu, hold, &contest, sizeof contest);
}

// Finds by timing which of the heuristics' algorithms is the fastest for a product.

#include "products.h"
#include "timing.h"

enum { RIVALS = 8, BUFFER_ALIGNMENT = 256 };

typedef struct {
  Problem problem;
  Operands operands;
  Suggestion candidates[1 + RIVALS];  // The first is the one in use.
} Contest;

// Gives the operands offsets in one buffer, aligned as the real ones are. Returns its size.
static size_t lay_out(const Problem* problem, Operands* operands) {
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
  return end;
}

static int queue_candidate(void* context, int candidate, void* stream) {
  const Contest* contest = context;
  return multiply(&contest->problem, &contest->operands, &contest->candidates[candidate].algorithm, stream);
}

static void hold(Bench* bench, const void* item) {
  Contest contest = *(const Contest*)item;
  const Form* form = &contest.problem.form;
  Operands* operands = &contest.operands;
  int rivals = RIVALS;
  if (suggest(&contest.problem, contest.candidates + 1, &rivals)) return;
  const int64_t memory = (int64_t)bench_memory(bench, lay_out(&contest.problem, operands));
  if (!memory) return;
  for (int matrix = 0; matrix < MATRICES; ++matrix) operands->matrices[matrix] += memory;
  operands->bias += memory, operands->workspace = memory;
  const double operations = 2.0 * form->batch * form->rows * form->columns * form->inner;
  const int winner = fastest(bench, 1 + rivals, operations, queue_candidate, &contest);
  if (winner) adopt(&contest.problem, &contest.candidates[winner].algorithm);
}

bool queue_timing(const Problem* problem, const Algorithm* current) {
  const Contest contest = {*problem, .candidates = {{*current}}};
  return time_later(problem->gpu, hold, &contest, sizeof contest);
}

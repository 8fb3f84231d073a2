// Matrix products through cuBLASLt. products.c runs them, product_choices.c remembers their algorithms, and
// product_timing.c tries algorithms off the requests' path.

#pragma once

#include "cublaslt.h"
#include "timing.h"

// output = alpha * left * right + beta * addend + bias, for each of a batch, and then maybe the tanh form of GELU.
enum { LEFT, RIGHT, ADDEND, OUTPUT_MATRIX, MATRICES };

enum { FLOAT32 = 1, FLOAT16 = 10, BFLOAT16 = 16 };  // ONNX's codes.

// In elements. `leading` is the step from row to row, or from column to column if the matrix is `transposed`.
typedef struct {
  int64_t transposed, leading, batch_stride;
} Layout;

typedef struct {
  int64_t type;
  int64_t tf32, gelu, has_bias, has_addend;
  int64_t may_time;  // Whether the algorithm, and so the rounding, may change while the process runs.
  int64_t batch, rows, columns, inner;
  Layout layouts[MATRICES];
  int64_t workspace_bytes;
} Form;

typedef struct {
  int64_t matrices[MATRICES], bias, workspace;  // Addresses. Those of the last two are multiples of 16 and 256.
  double alpha, beta;
} Operands;

// The words of a call, as codegen/products.py writes them, are a Form and then the Operands.
// A problem is all that an algorithm depends on.
typedef struct {
  Gpu* gpu;
  Form form;
  int64_t alignments[MATRICES];  // In bytes, up to 16.
} Problem;

static inline int64_t element_bytes(const Form* form) { return form->type == FLOAT32 ? 4 : 2; }

// The rows and columns of a matrix as it lies in memory, row by row.
void stored_sizes(const Form* form, int matrix, int64_t* rows, int64_t* columns);

// These return cuBLASLt's status. `suggest` gives up to `*count` algorithms, the most promising first.
int suggest(const Problem* problem, Suggestion* suggestions, int* count);
int multiply(const Problem* problem, const Operands* operands, const Algorithm* algorithm, void* stream);
bool suits(const Problem* problem, const Algorithm* algorithm);

// For a call on `stream`. Returns cuBLASLt's status. Calls that were made are counted, so that those which recur are timed.
int choose_algorithm(const Problem* problem, void* stream, Algorithm* algorithm);
void count_product(const Problem* problem, void* stream);
void adopt(const Problem* problem, Algorithm algorithm);

// Has a thread time the problem's algorithms, which calls `adopt` if one beats `current`. False if too many wait.
bool queue_timing(const Problem* problem, const Algorithm* current);
// For a job of that thread: runs the algorithm once, on a few rows.
void load_kernel(Bench* bench, const Problem* problem, const Algorithm* algorithm);

// Starts the library and its heuristics, which the first product would otherwise wait 0.2 s for.
EXPORT void bridge_prepare_products(Gpu* gpu);

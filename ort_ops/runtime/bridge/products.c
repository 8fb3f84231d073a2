// Runs matrix products in cuBLASLt.

#include "products.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

enum { MOST_DEVICES = 64, WIDEST_ALIGNMENT = 16 };

static struct {
#define LT_DECLARE(name, parameters) int(*name) parameters;
  LT_ENTRIES(LT_DECLARE)
  Gpu* gpu;
  void* _Atomic handle;
} libraries[MOST_DEVICES];

static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

typedef __typeof__(libraries[0]) Library;

// Null until the device's library is open.
static Library* library_of(const Gpu* gpu) {
  for (Library* each = libraries; each < libraries + MOST_DEVICES && each->handle; ++each) {
    if (each->gpu == gpu) return each;
  }
  return NULL;
}

static int open_library(Library* lt, Gpu* gpu) {
  static const char* const names[] = {"libcublasLt.so.13", "libcublasLt.so.12", NULL};
  void *file = cuda_library(gpu, names, "cublasLtMatmul"), *handle, *popped;
#define LT_LOAD(name, parameters) \
  if (!file || !(lt->name = dlsym(file, "cublasLt" #name))) return LT_NOT_SUPPORTED;
  LT_ENTRIES(LT_LOAD)
  if (gpu->cuCtxPushCurrent(gpu->context)) return LT_INVALID_VALUE;
  int mode = RELAXED_CAPTURE;  // It allocates, and the caller may be capturing.
  gpu->cuThreadExchangeStreamCaptureMode(&mode);
  const int status = lt->Create(&handle);
  gpu->cuThreadExchangeStreamCaptureMode(&mode);
  gpu->cuCtxPopCurrent(&popped);
  if (!status) lt->gpu = gpu, lt->handle = handle;
  return status;
}

static int ensure_open(Gpu* gpu) {
  if (library_of(gpu)) return 0;
  pthread_mutex_lock(&opening);
  Library* unused = libraries;
  while (unused < libraries + MOST_DEVICES && unused->handle) ++unused;
  const int status = library_of(gpu) ? 0 : unused < libraries + MOST_DEVICES ? open_library(unused, gpu) : LT_NOT_SUPPORTED;
  pthread_mutex_unlock(&opening);
  return status;
}

void stored_sizes(const Form* form, int matrix, int64_t* rows, int64_t* columns) {
  const bool transposed = form->layouts[matrix].transposed;
  *(transposed ? columns : rows) = matrix == RIGHT ? form->inner : form->rows;
  *(transposed ? rows : columns) = matrix == LEFT ? form->inner : form->columns;
}

// A row-major product is the column-major one of its factors in the other order: A is the right one, and B the left.
typedef struct {
  const Library* lt;
  void *operation, *layouts[MATRICES];
} Description;

#define SET(function, object, name, type, value) (lt->function##SetAttribute(object, name, &(type){value}, sizeof(type)))
#define LAYOUTS(d) (d).layouts[RIGHT], (d).layouts[LEFT], (d).layouts[ADDEND], (d).layouts[OUTPUT_MATRIX]

static int describe(Description* description, const Problem* problem, int64_t bias) {
  const Form* form = &problem->form;
  const Library* lt = library_of(problem->gpu);
  *description = (Description){lt};
  const int type = form->type == FLOAT32 ? LT_FLOAT32 : form->type == FLOAT16 ? LT_FLOAT16 : LT_BFLOAT16;
  const int compute = type == LT_FLOAT32 && form->tf32 ? LT_COMPUTE_TF32 : LT_COMPUTE_FLOAT32;
  const uint32_t epilogue = (form->has_bias ? LT_BIAS : 0) | (form->gelu ? LT_GELU : 0);
  if (lt->MatmulDescCreate(&description->operation, compute, LT_FLOAT32)) return LT_INVALID_VALUE;
  void* operation = description->operation;
  bool failed = SET(MatmulDesc, operation, LT_TRANSPOSE_A, int32_t, form->layouts[RIGHT].transposed) ||
                SET(MatmulDesc, operation, LT_TRANSPOSE_B, int32_t, form->layouts[LEFT].transposed) ||
                SET(MatmulDesc, operation, LT_EPILOGUE, uint32_t, epilogue ? epilogue : LT_PLAIN) ||
                (form->has_bias && SET(MatmulDesc, operation, LT_BIAS_POINTER, int64_t, bias));
  for (int matrix = 0; matrix < MATRICES && !failed; ++matrix) {
    int64_t rows, columns;
    stored_sizes(form, matrix, &rows, &columns);
    const Layout* given = &form->layouts[matrix];
    void** layout = &description->layouts[matrix];
    failed = lt->MatrixLayoutCreate(layout, type, columns, rows, given->leading) ||
             (form->batch > 1 && (SET(MatrixLayout, *layout, LT_LAYOUT_BATCH_COUNT, int32_t, form->batch) ||
                                  SET(MatrixLayout, *layout, LT_LAYOUT_BATCH_STRIDE, int64_t, given->batch_stride)));
  }
  return failed ? LT_INVALID_VALUE : 0;
}

static void discard(Description* description) {
  if (description->operation) description->lt->MatmulDescDestroy(description->operation);
  for (int matrix = 0; matrix < MATRICES; ++matrix) {
    if (description->layouts[matrix]) description->lt->MatrixLayoutDestroy(description->layouts[matrix]);
  }
}

int suggest(const Problem* problem, Suggestion* suggestions, int* count) {
  Description d;
  void* preference = NULL;
  int status = describe(&d, problem, WIDEST_ALIGNMENT);  // The heuristics look at the alignment of the bias.
  const Library* lt = d.lt;
  status = status ?: lt->MatmulPreferenceCreate(&preference);
  status = status ?: SET(MatmulPreference, preference, LT_MOST_WORKSPACE, uint64_t, problem->form.workspace_bytes);
  // Any other way to split the inner axis rounds the partial sums to the output's type.
  status = status ?: SET(MatmulPreference, preference, LT_REDUCTION_SCHEMES, uint32_t, LT_REDUCE_IN_COMPUTE_TYPE);
  static const int order[] = {RIGHT, LEFT, ADDEND, OUTPUT_MATRIX};
  for (int n = 0; n < MATRICES; ++n) {
    status = status ?: SET(MatmulPreference, preference, LT_ALIGNMENT_A + n, uint32_t, problem->alignments[order[n]]);
  }
  status = status ?: lt->MatmulAlgoGetHeuristic(lt->handle, d.operation, LAYOUTS(d), preference, *count, suggestions, count);
  if (preference) lt->MatmulPreferenceDestroy(preference);
  discard(&d);
  return status ?: *count ? 0 : LT_NOT_SUPPORTED;
}

bool suits(const Problem* problem, const Algorithm* algorithm) {
  Description d;
  Suggestion needs;
  const bool runs = !describe(&d, problem, WIDEST_ALIGNMENT) &&
                    !d.lt->MatmulAlgoCheck(d.lt->handle, d.operation, LAYOUTS(d), algorithm, &needs);
  discard(&d);
  return runs && needs.workspace_bytes <= (size_t)problem->form.workspace_bytes;
}

int multiply(const Problem* problem, const Operands* operands, const Algorithm* algorithm, void* stream) {
  Description d;
  const float alpha = operands->alpha, beta = problem->form.has_addend ? operands->beta : 0;
#define MATRIX(name) operands->matrices[name], d.layouts[name]
  const int status = describe(&d, problem, operands->bias)
                         ?: d.lt->Matmul(d.lt->handle, d.operation, &alpha, MATRIX(RIGHT), MATRIX(LEFT), &beta, MATRIX(ADDEND),
                                         MATRIX(OUTPUT_MATRIX), algorithm, operands->workspace, problem->form.workspace_bytes, stream);
  discard(&d);
  return status;
}

EXPORT void bridge_prepare_products(Gpu* gpu) {
  enum { SIZE = 256 };
  Problem problem = {gpu, {FLOAT16, .batch = 1, .rows = SIZE, .columns = SIZE, .inner = SIZE}};
  for (int matrix = 0; matrix < MATRICES; ++matrix) problem.form.layouts[matrix].leading = SIZE, problem.alignments[matrix] = WIDEST_ALIGNMENT;
  if (ensure_open(gpu) || gpu->cuCtxPushCurrent(gpu->context)) return;
  suggest(&problem, &(Suggestion){0}, &(int){1});
  gpu->cuCtxPopCurrent(&(void*){NULL});
}

static bool is_valid(const Form* form) {
  const int64_t sizes[] = {form->batch, form->rows, form->columns, form->inner};
  bool valid = (form->type == FLOAT32 || form->type == FLOAT16 || form->type == BFLOAT16) && form->workspace_bytes >= 0;
  for (int n = 0; n < 4; ++n) valid &= sizes[n] >= 0 && sizes[n] <= INT32_MAX;
  return valid && (form->inner || !(form->has_bias || form->has_addend));
}

int run_product(Gpu* gpu, const int64_t* words, size_t count, void* stream) {
  Problem problem = {gpu};
  Operands operands;
  Form* form = &problem.form;
  if (count * sizeof *words != sizeof(Form) + sizeof operands) return LT_INVALID_VALUE;
  memcpy(form, words, sizeof(Form));
  memcpy(&operands, (const char*)words + sizeof(Form), sizeof operands);
  if (!form->batch || !form->rows || !form->columns) return 0;
  if (!is_valid(form)) return LT_INVALID_VALUE;
  if (!form->inner) {
    const size_t size_bytes = form->batch * form->rows * form->columns * element_bytes(form);
    return gpu->cuMemsetD8Async((void*)operands.matrices[OUTPUT_MATRIX], 0, size_bytes, stream);
  }
  for (int matrix = 0; matrix < MATRICES; ++matrix) {
    Layout* layout = &form->layouts[matrix];
    if (form->batch == 1) layout->batch_stride = 0;
    const uint64_t steps = (uint64_t)(layout->leading | layout->batch_stride) * element_bytes(form);
    problem.alignments[matrix] = 1 << __builtin_ctzll(operands.matrices[matrix] | steps | WIDEST_ALIGNMENT);
  }
  Algorithm algorithm;
  const int status = ensure_open(gpu) ?: choose_algorithm(&problem, stream, &algorithm) ?: multiply(&problem, &operands, &algorithm, stream);
  if (!status && form->may_time) count_product(&problem, stream);
  return status;
}

// A stand-in for cuBLASLt, which refuses what the library's manual forbids. It is part of driver.cpp.

#include <cmath>

extern "C" {
// For tests to read and set. An algorithm is its number among the heuristics' answers, and the rows that they were for.
struct {
  std::atomic_long calls, heuristics, last_algorithm, last_epilogue, last_compute_type, slow_algorithms;
  std::atomic_long last_rows, last_background_rows, rigid_rows;  // An algorithm for `rigid_rows` takes no others.
} emulator_products;
}

namespace lt {

enum { FLOAT32 = 0, FLOAT16 = 2, BFLOAT16 = 14, PLAIN = 1, RELU = 2, BIAS = 4, GELU = 32, TF32 = 77 };
enum { INVALID = 7, NOT_SUPPORTED = 15, ALGORITHMS = 3 };

struct Operation { int32_t compute, transposed[2]; uint32_t epilogue; char* bias; };
struct Layout { int type; int64_t rows, columns, leading; int32_t batch; int64_t stride; };
struct Preference { uint64_t workspace; uint32_t reductions, alignments[4]; };
struct Algorithm { uint64_t number, workspace, alignments[4], rows, unused; };
struct Suggestion { Algorithm algorithm; size_t workspace; int status; float waves; int reserved[4]; };

template <class T> int set(T& to, const void* from, size_t size) { return size == sizeof to ? memcpy(&to, from, size), 0 : INVALID; }

int64_t bytes(const Layout& layout) { return layout.type == FLOAT32 ? 4 : 2; }

bool in_bounds(char* address, size_t size) {
  if (!size || address < arena || address >= arena + ARENA_BYTES) return address || !size;
  const auto after = allocations.upper_bound(address);
  return after != allocations.begin() && address + size <= std::prev(after)->first + std::prev(after)->second;
}

bool fits(const Operation& operation, const Layout* const* all) {
  const auto size = [&](int n, bool columns) { return columns != (n < 2 && operation.transposed[n]) ? all[n]->columns : all[n]->rows; };
  for (int n = 0; n < 4; ++n) {
    const Layout& each = *all[n];
    if (each.rows < 1 || each.columns < 1 || each.leading < each.rows || each.stride < 0) return false;
    if (each.type != all[0]->type || each.batch != all[0]->batch) return false;
    if (n >= 2 && (each.rows != size(0, false) || each.columns != size(1, true))) return false;
  }
  const bool biased = !(operation.epilogue & BIAS) || (operation.bias && (size_t)operation.bias % 16 == 0);
  return size(0, true) == size(1, false) && biased && (operation.compute != TF32 || all[0]->type == FLOAT32);
}

float read(const Layout& layout, const char* address) {
  if (layout.type == FLOAT32) return *(const float*)address;
  const unsigned bits = *(const uint16_t*)address;
  return layout.type == FLOAT16 ? from_float16(bits) : pun<float>(bits << 16);
}

void write(const Layout& layout, char* address, float value) {
  const unsigned bits = pun<unsigned>(value);
  if (layout.type == FLOAT32) *(float*)address = value;
  else if (layout.type == FLOAT16) *(_Float16*)address = value;
  else *(uint16_t*)address = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

struct Matrix {
  char* address;
  Layout layout;
  bool transposed;

  char* at(int64_t batch, int64_t row, int64_t column) const {
    if (transposed) std::swap(row, column);
    return address + (batch * layout.stride + column * layout.leading + row) * bytes(layout);
  }
  char* end() const { return address + ((layout.batch - 1) * layout.stride + (layout.columns - 1) * layout.leading + layout.rows) * bytes(layout); }
  bool overlaps(const Matrix& other) const { return address < other.end() && other.address < end(); }

  // One of the batch, as `outer` lines of `inner` numbers: its rows, or else its columns.
  std::vector<float> lines(int64_t batch, int64_t outer, int64_t inner, bool rows, bool tf32) const {
    std::vector<float> all(outer * inner);
    for (int64_t n = 0; n < outer * inner; ++n) {
      const float value = read(layout, rows ? at(batch, n / inner, n % inner) : at(batch, n % inner, n / inner));
      all[n] = tf32 && std::isfinite(value) ? pun<float>((pun<unsigned>(value) + 0x1000) & 0xffffe000) : value;
    }
    return all;
  }
};

void multiply(const Operation& operation, float alpha, float beta, const Matrix& a, const Matrix& b, const Matrix& c, const Matrix& d) {
  const int64_t inner = a.transposed ? a.layout.rows : a.layout.columns, rows = d.layout.rows, columns = d.layout.columns;
  for (int64_t batch = 0; batch < d.layout.batch; ++batch) {
    const bool tf32 = operation.compute == TF32;
    const auto left = a.lines(batch, rows, inner, true, tf32), right = b.lines(batch, columns, inner, false, tf32);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        double sum = 0;
        for (int64_t n = 0; n < inner; ++n) sum += left[row * inner + n] * right[column * inner + n];
        float x = alpha * (float)sum + (beta ? beta * read(c.layout, c.at(batch, row, column)) : 0);
        if (operation.epilogue & BIAS) x += read(d.layout, operation.bias + row * bytes(d.layout));
        if (operation.epilogue & RELU) x = x > 0 ? x : 0;  // As some of its kernels do.
        if (operation.epilogue & GELU) x *= (1 + std::tanh(0.7978845608 * (x + 0.044715 * x * x * x))) / 2;
        write(d.layout, d.at(batch, row, column), x);
      }
    }
  }
}

extern "C" {

int cublasLtCreate(void** handle) { return *handle = new char, 0; }
int cublasLtMatmulDescCreate(Operation** made, int compute, int scale) {
  return (compute == 68 || compute == TF32) && scale == FLOAT32 ? *made = new Operation{compute, {}, PLAIN}, 0 : INVALID;
}
int cublasLtMatrixLayoutCreate(Layout** made, int type, int64_t rows, int64_t columns, int64_t leading) {
  return type == FLOAT32 || type == FLOAT16 || type == BFLOAT16 ? *made = new Layout{type, rows, columns, leading, 1}, 0 : INVALID;
}
int cublasLtMatmulPreferenceCreate(Preference** made) { return *made = new Preference{0, 7, {256, 256, 256, 256}}, 0; }
int cublasLtMatmulDescDestroy(Operation* made) { return delete made, 0; }
int cublasLtMatrixLayoutDestroy(Layout* made) { return delete made, 0; }
int cublasLtMatmulPreferenceDestroy(Preference* made) { return delete made, 0; }

int cublasLtMatmulDescSetAttribute(Operation* to, int name, const void* value, size_t size) {
  if (name == 3 || name == 4) return set(to->transposed[name - 3], value, size);
  return name == 7 ? set(to->epilogue, value, size) : name == 8 ? set(to->bias, value, size) : INVALID;
}
int cublasLtMatrixLayoutSetAttribute(Layout* to, int name, const void* value, size_t size) {
  return name == 5 ? set(to->batch, value, size) : name == 6 ? set(to->stride, value, size) : INVALID;
}
int cublasLtMatmulPreferenceSetAttribute(Preference* to, int name, const void* value, size_t size) {
  if (name >= 5 && name <= 8) return set(to->alignments[name - 5], value, size);
  return name == 1 ? set(to->workspace, value, size) : name == 3 ? set(to->reductions, value, size) : INVALID;
}

// Each answer needs all the workspace and the alignment that it was promised.
int cublasLtMatmulAlgoGetHeuristic(void* handle, Operation* operation, Layout* a, Layout* b, Layout* c, Layout* d,
                                   Preference* preference, int wanted, Suggestion* answers, int* count) {
  const Layout* all[] = {a, b, c, d};
  if (!handle || wanted < 1 || !fits(*operation, all) || preference->reductions != 2) return INVALID;
  emulator_products.heuristics += !is_background;
  const uint32_t* each = preference->alignments;
  for (*count = 0; *count < std::min<int>(wanted, ALGORITHMS); ++*count) {
    answers[*count] = {{(uint64_t)*count, preference->workspace, {each[0], each[1], each[2], each[3]}, (uint64_t)d->columns}, preference->workspace};
  }
  return 0;
}

int cublasLtMatmulAlgoCheck(void* handle, Operation* operation, Layout* a, Layout* b, Layout* c, Layout* d,
                            const Algorithm* algorithm, Suggestion* needs) {
  const Layout* all[] = {a, b, c, d};
  if (!handle || !fits(*operation, all)) return INVALID;
  for (int n = 0; n < 4; ++n) {
    if ((all[n]->leading | all[n]->stride) * bytes(*a) % algorithm->alignments[n]) return NOT_SUPPORTED;
  }
  if ((long)algorithm->rows == emulator_products.rigid_rows && d->columns != emulator_products.rigid_rows) return NOT_SUPPORTED;
  return needs->workspace = algorithm->workspace, 0;
}

int cublasLtMatmul(void* handle, Operation* given, const float* alpha, char* at_a, Layout* of_a, char* at_b, Layout* of_b,
                   const float* beta, char* at_c, Layout* of_c, char* at_d, Layout* of_d, const Algorithm* algorithm,
                   char* workspace, size_t workspace_bytes, void* stream) {
  Suggestion needs;
  if (const int status = cublasLtMatmulAlgoCheck(handle, given, of_a, of_b, of_c, of_d, algorithm, &needs)) return status;
  if ((size_t)workspace % 256 || workspace_bytes < needs.workspace) return INVALID;
  const Operation operation = *given;
  const Algorithm chosen = *algorithm;
  const float scales[] = {*alpha, *beta};
  const Matrix all[] = {{at_a, *of_a, operation.transposed[0]}, {at_b, *of_b, operation.transposed[1]}, {at_c, *of_c}, {at_d, *of_d}};
  if (is_background) {
    emulator_products.last_background_rows = chosen.rows;
  } else {
    ++emulator_products.calls;
    emulator_products.last_algorithm = chosen.number, emulator_products.last_rows = chosen.rows;
    emulator_products.last_epilogue = operation.epilogue;
    emulator_products.last_compute_type = operation.compute;
  }
  return enqueue(stream, [=]() -> int {
    for (int n = 0; n < 4; ++n) {
      if (!in_bounds(all[n].address, all[n].end() - all[n].address)) return ILLEGAL_ADDRESS;
      if ((size_t)all[n].address % chosen.alignments[n]) return MISALIGNED_ADDRESS;
      if (n < 2 && all[n].overlaps(all[3])) return INVALID;
    }
    if (!in_bounds(workspace, workspace_bytes)) return ILLEGAL_ADDRESS;
    if (operation.epilogue & BIAS && !in_bounds(operation.bias, all[3].layout.rows * bytes(all[3].layout))) return ILLEGAL_ADDRESS;
    if (workspace_bytes) workspace[0] = workspace[workspace_bytes - 1] = 0xa5;
    milliseconds_spent += 1 + (emulator_products.slow_algorithms >> chosen.number & 1);
    return multiply(operation, scales[0], scales[1], all[0], all[1], all[2], all[3]), 0;
  });
}
}

}  // namespace lt

// The bridge between ONNX Runtime and Python. It knows no operator: it lends a call's buffers and stream to Python,
// and replays the plans that Python hands back. The .py files beside it are its Python side.

#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "gpu.h"
#include "ort_api.h"

enum { MAX_HOST_ELEMENTS = 4096, RECENT_SIZES = 64 };

// indexmap/sizes.py has the same list.
enum Code {
  CONSTANT, WORD, ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, MINIMUM, MAXIMUM, LOG2_CEILING, POWER_OF_TWO, RECIPROCAL,
  EXPECT_EQUAL, EXPECT_UNEQUAL, EXPECT_LESS, EXPECT_NOT_LESS, OUTPUT, SCRATCH, MAILBOX, LAUNCH, WAIT, MAIL, CALL,
};

typedef struct {
  size_t length, registers;
  int64_t words[];
} Plan;

typedef struct Operator Operator;
typedef struct Shelf Shelf;

typedef struct Node {
  const Operator* operator;
  int64_t handle;  // Python's number for this node.
  Gpu* gpu;        // Null where Python computes on the host.
  OrtAllocator* allocator;
  Shelf* shelf;  // Null where every call is Python's.
  atomic_size_t general_runs;
  _Atomic uint64_t recent[RECENT_SIZES], last_specialised;  // Hints of shelf.c: for known sizes, and for new ones.
  struct Node* next_destroyed;
  size_t output_count;
  uint8_t output_types[];
} Node;

typedef struct {
  size_t place;  // Of an input's address in the signature.
  size_t size_bytes;
} Extent;

typedef struct {
  int64_t address;
  size_t size_bytes;
  int64_t output;  // The address of the output that it stands in for, or 0.
} Scratch;

// One run of a node, or its creation.
typedef struct {
  Node* node;
  OrtKernelContext* context;
  void* stream;
  int64_t* words;  // The signature, as plan/signature.py describes it.
  size_t length, capacity;
  Extent* inputs;
  size_t input_count;
  Scratch* scratch;
  size_t scratch_count;
  bool finished;
  OrtStatus* status;
} Call;

extern OrtEntries ort;
extern const OrtApiBase* ort_base;

// Whether an ORT call worked. It releases the status.
static inline bool ok(OrtStatus* status) {
  if (status) ort.ReleaseStatus(status);
  return !status;
}

// Bytes by ONNX type, negative for the signed integers. 0 for a type that Python refuses.
static inline int element_size(int type) {
  static const int8_t sizes[] = {0, 4, 1, -1, 2, -2, -4, -8, 0, 1, 2, 8, 4, 8, 0, 0, 2, 1, 1, 1, 1};
  return type < (int)sizeof sizes ? sizes[type] : 0;
}

// These return an address, or -1 if the memory cannot be had.
EXPORT int64_t bridge_output(Call* call, size_t position, const int64_t* sizes, size_t rank);
EXPORT int64_t bridge_scratch(Call* call, size_t size_bytes);

// Puts an aligned copy in the place of a device input that needs one.
bool align_input(Call* call, const Extent* input);
// Ends a call. If it `worked`, what stood in for an output is copied there. Returns false if such a copy failed.
bool return_scratch(Call* call, bool worked);

// Says whether the plan fitted. `slot` is the call's mailbox, which is -1 until a plan opens one.
bool replay(const Plan* plan, Call* call, int* slot);
void close_mailbox(const Call* call, int slot, bool done);

// Runs the call by one of the node's plans. After any failure Python runs it instead, and explains what is wrong.
bool replay_any(Call* call);

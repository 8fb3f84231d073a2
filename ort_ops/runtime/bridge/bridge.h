// The bridge between ONNX Runtime and Python. It knows no operator: it lends a call's buffers and stream to Python,
// and replays the plans that Python hands back. runtime/bridge/__init__.py is its Python side.

#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "ort_api.h"

#define EXPORT __attribute__((visibility("default")))

enum { MAX_PLANS = 32, MAX_HOST_ELEMENTS = 4096, THREADS = 256 };
enum { MAILBOXES = 1024, MAILBOX_BYTES = 64 };

// indexmap/sizes.py has the same list.
enum Code {
  CONSTANT, WORD, ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, MINIMUM, MAXIMUM, LOG2_CEILING, POWER_OF_TWO, RECIPROCAL,
  EXPECT_EQUAL, EXPECT_UNEQUAL, EXPECT_LESS, EXPECT_NOT_LESS, OUTPUT, SCRATCH, MAILBOX, LAUNCH, WAIT, MAIL,
};

// A device, and the CUDA driver's entry points. Python owns it, and keeps it for good.
typedef struct {
  void* context;
  char* mailboxes;
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
  int (*synchronise)(void*);
  int (*is_capturing)(void*, int*);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  atomic_flag mailbox_taken[MAILBOXES];
} Gpu;

typedef struct {
  size_t length, registers;
  int64_t words[];
} Plan;

typedef struct Operator Operator;

typedef struct Node {
  const Operator* operator;
  int64_t handle;  // Python's number for this node.
  Gpu* gpu;        // Null where Python computes on the host.
  OrtAllocator* allocator;
  pthread_rwlock_t lock;  // Guards `plans`. No thread waits for the GIL while it holds this.
  Plan* plans[MAX_PLANS];
  size_t plans_added;
  atomic_size_t last_fit;
  struct Node* next_destroyed;
} Node;

// One run of a node, or its creation.
typedef struct {
  Node* node;
  OrtKernelContext* context;
  void* stream;
  int64_t* words;  // The signature, as cuda/signature.py describes it.
  size_t length, capacity;
  void** scratch;
  size_t scratch_count;
  bool finished;
  OrtStatus* status;
} Call;

extern OrtEntries ort;

// Whether an ORT call worked. It releases the status.
static inline bool ok(OrtStatus* status) {
  if (status) ort.ReleaseStatus(status);
  return !status;
}

// These return an address, or -1 if the memory cannot be had.
EXPORT int64_t bridge_output(Call* call, size_t position, const int64_t* sizes, size_t rank);
EXPORT int64_t bridge_scratch(Call* call, size_t size_bytes);

// Runs the call by one of the node's plans. After any failure Python runs it instead, and explains what is wrong.
bool replay_any(Call* call);

// The bridge between ONNX Runtime and Python. It knows no operator: it lends a call's buffers and stream to Python,
// and replays the plans that Python hands back. The .py files beside it are its Python side.

#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "gpu.h"
#include "ort_api.h"

enum { MAX_HOST_ELEMENTS = 4096, RECENT_SIZES = 64, ALIGNMENT = 16, MAX_OPERANDS = 4096, STACK_WORDS = 256 };
enum { ABSENT, CONTIGUOUS, HOST };  // Layouts, as in plan/signature.py.
enum { ENGINE_HOST_SLOTS = 16 };    // As in ops/engine.py.

// indexmap/sizes.py has the same list.
enum Code {
  CONSTANT, WORD, ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, MINIMUM, MAXIMUM, LOG2_CEILING, POWER_OF_TWO, RECIPROCAL,
  EXPECT_EQUAL, EXPECT_UNEQUAL, EXPECT_LESS, EXPECT_NOT_LESS, OUTPUT, SCRATCH, MAILBOX, LAUNCH, WAIT, MAIL, CALL, REFUSE,
};

typedef struct {
  size_t length, registers;
  int64_t words[];
} Plan;

typedef struct Operator Operator;
typedef struct Shelf Shelf;
typedef struct Engine Engine;
typedef struct Walk Walk;

// One of ORT's nodes, or a stage of one that is an engine.
typedef struct Node {
  const Operator* operator;
  int64_t handle;  // Python's number for this node.
  size_t part;     // For a stage, its number from 1.
  Gpu* gpu;        // Null where Python computes on the host.
  OrtAllocator* allocator;
  Shelf* shelf;  // Null where every call is Python's.
  Engine* engine;
  size_t *read, read_count;  // The positions of the inputs that a call reads. Null for all.
  atomic_size_t general_runs;
  _Atomic uint64_t recent[RECENT_SIZES], last_specialised;  // Hints of shelf.c: for known sizes, and for new ones.
  struct Node* next_destroyed;
  size_t output_count;
  uint8_t output_types[];
} Node;

typedef struct {
  size_t start, place;  // In the signature: of an input, and of its address.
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
  Walk* walk;  // For a stage.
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

static inline uint64_t mixed(uint64_t hash, int64_t word) { return (hash ^ hash >> 32 ^ word) * 0x9e3779b97f4a7c15; }

// What Python calls, and a compiled library in its place.
EXPORT void bridge_start(void* attach, void* create, void* compute);
EXPORT void* bridge_domain(const char* name);
EXPORT Operator* bridge_define(void* domain, int64_t handle, const char* name, const char* provider, const uint8_t* kinds, size_t inputs,
                               const char* types);
EXPORT bool bridge_attach(void* options, void* domain);
EXPORT void bridge_adopt(Call* call, int64_t handle, Gpu* gpu, Shelf* shelf);
EXPORT int64_t bridge_collect(void);
EXPORT Shelf* bridge_shelf(int bell, int64_t number);
EXPORT bool bridge_stock(Shelf* shelf, const int64_t* words, size_t size_bytes, size_t count, size_t specialised);
void start_without_python(void);

EXPORT void bridge_finish(Call* call, const char* error, bool bad_input);
void compute_in_python(Call* call);

// Returns room for `count` more words of the signature, or null.
int64_t* more_words(Call* call, size_t count);
void free_words(Call* call);
bool append_input(Call* call, const OrtValue* value, bool on_host);

// These return an address, or -1 if the memory cannot be had.
EXPORT int64_t bridge_output(Call* call, size_t position, const int64_t* sizes, size_t rank);
EXPORT int64_t bridge_scratch(Call* call, size_t size_bytes);
int64_t allocate(const Call* call, size_t size_bytes);  // The caller gives it back to the node's allocator.

// Puts an aligned copy in the place of a device input that needs one.
bool align_input(Call* call, const Extent* input);
// Ends a call. If it `worked`, what stood in for an output is copied there. Returns false if such a copy failed.
bool return_scratch(Call* call, bool worked);

// One arithmetic instruction or guard. Returns false if it fails.
bool compute(int64_t code, int64_t a, int64_t b, int64_t* result);
// Says whether the plan fitted. `slot` is the call's mailbox, which is -1 until a plan opens one.
bool replay(const Plan* plan, Call* call, int* slot);
void close_mailbox(const Call* call, int slot, bool done);

// Runs the call by one of the node's plans. After any failure Python runs it instead, and explains what is wrong.
bool replay_any(Call* call);
bool is_diverted(const Shelf* shelf);

// Makes the node that is being created an engine, with a shelf for each stage. Returns false if the table is malformed.
EXPORT bool bridge_engine(Call* call, const OrtKernelInfo* info, const int64_t* table, size_t length, Shelf* const* shelves,
                          size_t stage_count, bool with_graphs);
void destroy_engine(Node* node);
void run_engine(Call* call);

// What a stage's plan does. On a tape, a plan that turns out not to fit is rewound.
int64_t stage_output(Call* call, size_t position, const int64_t* sizes, size_t rank);
bool is_taped(const Call* call);
int64_t tape_scratch(Call* call, size_t size_bytes);
bool tape_launch(Call* call, const int64_t* instruction, const int64_t* operands);
void rewind_tape(Call* call);

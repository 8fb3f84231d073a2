// An engine is one node that runs many stages, each by its own plans. ops/engine.py describes its table.
//
// Usually the plans are replayed onto a tape, with every tensor placed in one workspace, and the tape is then launched,
// directly or as a CUDA graph. Where that cannot be done, the stages run one by one, as nodes do.

#pragma once

#include "bridge.h"

enum { PLACEMENT = 256 };  // The alignment of all that lies in a workspace.

typedef struct {
  int64_t* at;
  size_t length, capacity;
} Words;

// Returns whether there was memory for them.
bool append(Words* words, const int64_t* more, size_t count);

// ---- What never changes (engine.c)

typedef struct {
  Node* node;
  bool is_view;  // Its output is the memory of its last operand.
  const int64_t *arithmetic, *operands;
  size_t instruction_count, operand_count, first_output;
} Stage;

typedef struct {
  size_t start, end;  // Of its part of a signature.
} Span;

typedef struct {
  size_t last_stage;  // That reads its memory.
  int64_t output;     // Its position among the engine's outputs, or -1.
} Lifetime;

typedef struct Pool Pool;
typedef struct Tapes Tapes;

struct Engine {
  int64_t* table;
  Stage* stages;
  Lifetime* lifetimes;
  size_t stage_count, tensor_count, register_count, most_operands;
  Words constants;  // The inputs that are the same in every run, as a signature has them.
  Span* spans;      // By tensor: where those lie in it.
  size_t *fed, fed_count;  // The other inputs: their tensors here, and their positions in the node's `read`.
  bool synchronises;
  Pool* pool;
  Tapes* tapes;
};

// ---- All that one run launches (stages.c)

typedef struct {
  Words sizes;      // The call's signature, with zeros for its addresses.
  Words addresses;  // Of the inputs, the outputs and the workspace.
  Words outputs;    // For each: its position, its rank and its sizes.
  Words launches;   // For each: LAUNCH or CALL, the literal, the number of operands, and their values.
  size_t launch_count, workspace_bytes;
  unsigned edition;
} Tape;

// Fills in the outputs and the launches, for a workspace at `workspace`. It launches nothing.
bool record_tape(Call* call, Tape* tape, int64_t workspace);
void run_stage_by_stage(Call* call);

// ---- The workspaces of the sessions that share an allocator (workspace.c)

typedef struct Workspace Workspace;

typedef struct {
  Workspace* kept;
  int64_t address;
  size_t size_bytes;
} Lease;

Pool* join_pool(Node* node);
void leave_pool(Pool* pool, const Node* node);
// Leaves the lease as it is if it has the room. The caller's own capture keeps what it is lent for good.
bool lease_workspace(Call* call, Lease* lease, size_t size_bytes, bool capturing);
void end_lease(Call* call, const Lease* lease, bool capturing);

// ---- CUDA graphs (graphs.c)

typedef struct Graph Graph;

static inline const int64_t* next_launch(const int64_t* launch) { return launch + 3 + launch[2]; }

bool launch_directly(Gpu* gpu, const int64_t* launch, size_t count, void* stream);
// The launches that are `loose` stay outside the graph, so they may change in any way. Returns null if it fails.
Graph* capture(Gpu* gpu, const Tape* tape, const bool* loose);
// Gives the graph of `before` the kernels' arguments of `tape`, which has the same kernels.
bool update(Gpu* gpu, Graph* graph, const Tape* before, const Tape* tape);
bool launch_graph(Gpu* gpu, const Graph* graph, const Tape* tape, void* stream);
void destroy_graph(Gpu* gpu, Graph* graph);

// ---- The tapes that an engine keeps (tapes.c)

Tapes* create_tapes(bool with_graphs);
void destroy_tapes(Gpu* gpu, Tapes* tapes);
// If it fails, the call can still run stage by stage.
bool run_by_tape(Call* call, bool capturing);

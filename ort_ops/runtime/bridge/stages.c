// Walks through an engine's stages for one call: works out each one's operands, and gives its outputs their memory.

#include <stdlib.h>
#include <string.h>

#include "engine.h"

// Memory that is in use. On a tape it is part of the workspace, and otherwise it is borrowed by itself.
typedef struct {
  int64_t address;
  size_t size_bytes, last_stage;
  bool is_new;  // The plan that is being tried asked for it.
} Block;

struct Walk {
  Call* call;  // The engine's.
  const Engine* engine;
  Tape* tape;  // Null if the stages run at once.
  int64_t workspace;
  size_t stage;
  Words described;  // The tensors so far, as a signature has them.
  Span* spans;
  int64_t* registers;
  size_t register_count;
  Block* blocks;  // In the order of their addresses, on a tape.
  size_t block_count, block_capacity;
  size_t launches_before, launch_count_before, bytes_before;  // The tape as it was before this stage.
};

// ---- Memory

// Small sizes move in steps of an eighth, so that a cache which grows by a token seldom moves what lies behind it.
static size_t padded(size_t size_bytes) {
  const size_t eighth = size_bytes >> 24 ? 0 : ((size_t)1 << (63 - __builtin_clzll(size_bytes | 1))) / 8;
  const size_t step = eighth > 4 * PLACEMENT ? eighth : 4 * PLACEMENT;
  return (size_bytes / step + (size_bytes % step || !size_bytes)) * step;
}

// Takes the smallest gap that fits, or else the end.
static int64_t place(Walk* walk, size_t size_bytes, size_t last_stage) {
  if (size_bytes >> 48) return -1;
  if (walk->block_count == walk->block_capacity) {
    Block* grown = realloc(walk->blocks, (2 * walk->block_capacity + 32) * sizeof(Block));
    if (!grown) return -1;
    walk->blocks = grown;
    walk->block_capacity = 2 * walk->block_capacity + 32;
  }
  Block block = {.size_bytes = padded(size_bytes), .last_stage = last_stage, .is_new = true};
  size_t chosen = walk->block_count;
  if (walk->tape) {
    size_t smallest = SIZE_MAX;
    int64_t end = walk->workspace;
    for (size_t n = 0; n < walk->block_count; end = walk->blocks[n].address + walk->blocks[n].size_bytes, ++n) {
      const size_t gap = walk->blocks[n].address - end;
      if (gap >= block.size_bytes && gap < smallest) smallest = gap, chosen = n, block.address = end;
    }
    if (smallest == SIZE_MAX) block.address = end;
    const size_t reach = block.address + block.size_bytes - walk->workspace;
    if (reach >> 48) return -1;
    if (reach > walk->tape->workspace_bytes) walk->tape->workspace_bytes = reach;
  } else if ((block.address = allocate(walk->call, size_bytes ? size_bytes : 1)) == -1) {
    return -1;
  }
  memmove(walk->blocks + chosen + 1, walk->blocks + chosen, (walk->block_count++ - chosen) * sizeof(Block));
  walk->blocks[chosen] = block;
  return block.address;
}

// Gives back what no stage from `first_stage` on reads, and with `and_new` all that the last plan asked for.
static void release(Walk* walk, size_t first_stage, bool and_new) {
  size_t kept = 0;
  for (Block* block = walk->blocks; block < walk->blocks + walk->block_count; ++block) {
    if (block->last_stage >= first_stage && !(and_new && block->is_new)) {
      block->is_new = false;
      walk->blocks[kept++] = *block;
    } else if (!walk->tape) {
      walk->call->node->allocator->Free(walk->call->node->allocator, (void*)block->address);
    }
  }
  walk->block_count = kept;
}

// ---- What a stage's plan asks for

int64_t stage_output(Call* call, size_t position, const int64_t* sizes, size_t rank) {
  Walk* walk = call->walk;
  const Stage* stage = &walk->engine->stages[walk->stage];
  if (position >= stage->node->output_count) return -1;
  const Lifetime* lifetime = &walk->engine->lifetimes[stage->first_output + position];
  Span* span = &walk->spans[stage->first_output + position];
  const int64_t* before = walk->described.at + span->start;
  if (span->end && before[2] == (int64_t)rank && !memcmp(before + 3, sizes, rank * sizeof(int64_t))) return before[3 + rank];

  const int64_t head[] = {CONTIGUOUS, stage->node->output_types[position], rank};
  size_t size_bytes = abs(element_size(head[1]));
  for (size_t axis = 0; axis < rank; ++axis) {
    if (sizes[axis] < 0 || __builtin_mul_overflow(size_bytes, sizes[axis], &size_bytes)) return -1;
  }
  const int64_t address = lifetime->output >= 0 ? bridge_output(walk->call, lifetime->output, sizes, rank)
                          : stage->is_view      ? call->words[call->inputs[call->input_count - 1].place]
                                                : place(walk, size_bytes, lifetime->last_stage);
  const size_t start = walk->described.length;
  if (address == -1 || !append(&walk->described, head, 3) || !append(&walk->described, sizes, rank) || !append(&walk->described, &address, 1)) return -1;
  *span = (Span){start, walk->described.length};
  return address;
}

bool is_taped(const Call* call) { return call->walk && call->walk->tape; }

int64_t tape_scratch(Call* call, size_t size_bytes) { return place(call->walk, size_bytes, call->walk->stage); }

bool tape_launch(Call* call, const int64_t* instruction, const int64_t* operands) {
  Tape* tape = call->walk->tape;
  ++tape->launch_count;
  return append(&tape->launches, instruction, 3) && append(&tape->launches, operands, instruction[2]);
}

void rewind_tape(Call* call) {
  Walk* walk = call->walk;
  const Stage* stage = &walk->engine->stages[walk->stage];
  walk->tape->launches.length = walk->launches_before;
  walk->tape->launch_count = walk->launch_count_before;
  walk->tape->workspace_bytes = walk->bytes_before;
  memset(walk->spans + stage->first_output, 0, stage->node->output_count * sizeof(Span));
  release(walk, walk->stage, true);
}

// ---- A stage's operands

static bool do_arithmetic(Walk* walk, const Stage* stage) {
  for (const int64_t* at = stage->arithmetic; at < stage->arithmetic + 3 * stage->instruction_count; at += 3) {
    int64_t* result = &walk->registers[walk->register_count++];
    if (at[0] == CONSTANT) {
      *result = at[1];
    } else if (at[0] == WORD) {
      const int64_t* tensor = walk->described.at + walk->spans[at[1]].start;
      if (at[2] >= tensor[2]) return false;
      *result = tensor[3 + at[2]];
    } else if (!compute(at[0], walk->registers[at[1]], walk->registers[at[2]], result)) {
      return false;
    }
  }
  return true;
}

static bool write_signature(const Walk* walk, const Stage* stage, Call* call) {
  call->length = call->input_count = 0;
  *more_words(call, 1) = stage->operand_count;
  const int64_t* at = stage->operands;
  for (size_t n = 0; n < stage->operand_count; ++n) {
    const size_t start = call->length;
    const Span span = *at == CONTIGUOUS ? walk->spans[at[1]] : (Span){0, 1};
    size_t count = 1;
    for (int64_t axis = 0; *at == HOST && axis < at[2]; ++axis) count *= at[3 + axis];
    int64_t* words = more_words(call, *at == HOST ? 4 + at[2] + count : span.end - span.start);
    if (!words) return false;
    if (*at == ABSENT) {
      *words = *at++;
      continue;
    }
    if (*at == CONTIGUOUS) {
      memcpy(words, walk->described.at + span.start, (span.end - span.start) * sizeof(int64_t));
      at += 2;
    } else {
      const size_t head = 3 + at[2];
      memcpy(words, at, head * sizeof(int64_t));
      words[head] = 0;
      for (size_t element = 0; element < count; ++element) words[head + 1 + element] = walk->registers[at[head + element]];
      at += head + count;
    }
    call->inputs[call->input_count++] = (Extent){.start = start, .place = start + 3 + words[2]};
  }
  return true;
}

// ---- The walk

static bool describe_inputs(Walk* walk) {
  const Engine* engine = walk->engine;
  const Call* call = walk->call;
  const size_t base = engine->constants.length;
  memcpy(walk->spans, engine->spans, engine->tensor_count * sizeof(Span));
  for (size_t n = 0; n < call->input_count; ++n) {
    const size_t end = n + 1 < call->input_count ? call->inputs[n + 1].start : call->length;
    walk->spans[engine->fed[n]] = (Span){base + call->inputs[n].start, base + end};
  }
  return append(&walk->described, engine->constants.at, base) && append(&walk->described, call->words, call->length);
}

static bool run_stage(Walk* walk, Call* call) {
  const Stage* stage = &walk->engine->stages[walk->stage];
  call->node = stage->node;
  release(walk, walk->stage, false);
  if (!do_arithmetic(walk, stage)) {
    if (!walk->tape) bridge_finish(call, "The model's arithmetic on sizes divides by zero or overflows. Check the inputs' shapes.", true);
    return false;
  }
  if (!write_signature(walk, stage, call)) return false;
  if (walk->tape) {
    walk->launches_before = walk->tape->launches.length;
    walk->launch_count_before = walk->tape->launch_count;
    walk->bytes_before = walk->tape->workspace_bytes;
    if (!replay_any(call)) return false;
  } else {
    if (!(call->finished = replay_any(call))) compute_in_python(call);
    return_scratch(call, false);
    if (!call->finished || call->status) return false;
  }
  for (size_t n = 0; n < stage->node->output_count; ++n) {
    if (!walk->spans[stage->first_output + n].end) return false;
  }
  return true;
}

static bool note_outputs(const Walk* walk) {
  bool noted = true;
  for (size_t tensor = walk->engine->stages[0].first_output; noted && tensor < walk->engine->tensor_count; ++tensor) {
    const int64_t *output = &walk->engine->lifetimes[tensor].output, *words = walk->described.at + walk->spans[tensor].start;
    if (*output >= 0) noted = append(&walk->tape->outputs, output, 1) && append(&walk->tape->outputs, words + 2, 1 + words[2]);
  }
  return noted;
}

static bool walk_stages(Call* call, Tape* tape, int64_t workspace) {
  const Engine* engine = call->node->engine;
  Walk walk = {.call = call, .engine = engine, .tape = tape, .workspace = workspace};
  int64_t words[STACK_WORDS];
  Call stage = {.context = call->context, .stream = call->stream, .words = words, .capacity = STACK_WORDS, .walk = &walk};
  bool done = (walk.spans = malloc(engine->tensor_count * sizeof(Span) + 1)) &&
              (walk.registers = malloc(engine->register_count * sizeof(int64_t) + 1)) &&
              (stage.inputs = malloc(engine->most_operands * sizeof(Extent) + 1)) && describe_inputs(&walk);
  for (; done && walk.stage < engine->stage_count; ++walk.stage) done = run_stage(&walk, &stage);
  done = done && (!tape || note_outputs(&walk));
  call->status = stage.status;
  release(&walk, SIZE_MAX, true);
  free_words(&stage);
  void* const parts[] = {stage.inputs, walk.spans, walk.registers, walk.blocks, walk.described.at};
  for (size_t n = 0; n < sizeof parts / sizeof *parts; ++n) free(parts[n]);
  return done;
}

bool record_tape(Call* call, Tape* tape, int64_t workspace) {
  tape->outputs.length = tape->launches.length = tape->launch_count = tape->workspace_bytes = 0;
  tape->edition = atomic_load(&plan_edition);
  return walk_stages(call, tape, workspace);
}

void run_stage_by_stage(Call* call) { call->finished = walk_stages(call, NULL, 0) || call->status; }

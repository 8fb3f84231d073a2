// Makes an engine from its table, which it checks, and chooses how each call runs.

#include "engine.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_RANK = 32 };

bool append(Words* words, const int64_t* more, size_t count) {
  if (words->length + count > words->capacity) {
    const size_t capacity = 2 * (words->length + count) + 32;
    int64_t* grown = realloc(words->at, capacity * sizeof(int64_t));
    if (!grown) return false;
    words->at = grown;
    words->capacity = capacity;
  }
  if (count) memcpy(words->at + words->length, more, count * sizeof(int64_t));
  words->length += count;
  return true;
}

typedef struct {
  const int64_t *at, *end;
  bool failed;
} Reader;

static int64_t take_any(Reader* reader) {
  reader->failed |= reader->at == reader->end;
  return reader->failed ? 0 : *reader->at++;
}

// A word in [0, bound), or 0 once the reader has failed.
static size_t take(Reader* reader, size_t bound) {
  const size_t word = take_any(reader);
  reader->failed |= word >= bound;
  return reader->failed ? 0 : word;
}

static size_t take_count(Reader* reader) { return take(reader, reader->end - reader->at + 1); }

static size_t take_type(Reader* reader) {
  const size_t type = take(reader, UINT8_MAX);
  reader->failed |= !element_size(type);
  return type;
}

static void read_arithmetic(Engine* engine, Stage* stage, Reader* reader) {
  stage->instruction_count = take_count(reader);
  stage->arithmetic = reader->at;
  for (size_t n = 0; n < stage->instruction_count; ++n, ++engine->register_count) {
    const size_t code = take(reader, MAXIMUM + 1);
    if (code == CONSTANT) take_any(reader), take_any(reader);
    else if (code == WORD) take(reader, engine->tensor_count), take(reader, MOST_RANK);
    else take(reader, engine->register_count), take(reader, engine->register_count);
  }
}

// Returns the tensor that the last operand is, or SIZE_MAX.
static size_t read_operands(Engine* engine, Stage* stage, const size_t* roots, Reader* reader) {
  size_t tensor = SIZE_MAX;
  stage->operand_count = take_count(reader);
  stage->operands = reader->at;
  if (stage->operand_count > engine->most_operands) engine->most_operands = stage->operand_count;
  for (size_t n = 0; n < stage->operand_count && !reader->failed; ++n) {
    const size_t layout = take(reader, HOST + 1);
    tensor = layout == CONTIGUOUS ? take(reader, engine->tensor_count) : SIZE_MAX;
    if (tensor != SIZE_MAX && !reader->failed) engine->lifetimes[roots[tensor]].last_stage = stage - engine->stages;
    if (layout != HOST) continue;
    take_type(reader);
    size_t count = 1;
    for (size_t rank = take(reader, MOST_RANK + 1); rank--;) {
      count *= take(reader, MAX_HOST_ELEMENTS + 1);
      reader->failed |= count > MAX_HOST_ELEMENTS;
    }
    while (!reader->failed && count--) take(reader, engine->register_count);
  }
  return tensor;
}

// `roots` says for each tensor which one owns its memory.
static bool read_stage(Engine* engine, Stage* stage, size_t* roots, Reader* reader) {
  stage->is_view = take(reader, 2);
  read_arithmetic(engine, stage, reader);
  const size_t viewed = read_operands(engine, stage, roots, reader), outputs = take_count(reader);
  if (reader->failed || (stage->is_view && (viewed == SIZE_MAX || outputs != 1))) return false;
  if (!(stage->node = calloc(1, sizeof(Node) + outputs))) return false;
  stage->node->output_count = outputs;
  stage->first_output = engine->tensor_count;
  for (size_t n = 0; n < outputs && !reader->failed; ++n) {
    stage->node->output_types[n] = take_type(reader);
    const int64_t output = take_any(reader);
    const size_t tensor = engine->tensor_count++;
    engine->lifetimes[tensor] = (Lifetime){.last_stage = stage - engine->stages, .output = output};
    roots[tensor] = stage->is_view && output < 0 ? roots[viewed] : tensor;
  }
  return !reader->failed;
}

// Each of the node's outputs must be written once, in the type that the model gives it.
static bool writes_outputs(const Engine* engine, const Node* node) {
  bool* written = calloc(node->output_count + 1, sizeof(bool));
  size_t count = 0;
  bool right = written;
  for (const Stage* stage = engine->stages; stage < engine->stages + engine->stage_count; ++stage) {
    for (size_t n = 0; right && n < stage->node->output_count; ++n) {
      const int64_t output = engine->lifetimes[stage->first_output + n].output;
      if (output < 0) continue;
      right = (size_t)output < node->output_count && !written[output] && node->output_types[output] == stage->node->output_types[n];
      if (right) written[output] = true, ++count;
    }
  }
  free(written);
  return right && count == node->output_count;
}

// Hundreds of weights would take longer to ask for than a small model takes to run, so they are read only here.
static bool read_inputs(Node* node, const OrtKernelInfo* info, size_t host_inputs, size_t device_inputs) {
  Engine* engine = node->engine;
  Extent extent;
  Call reading = {.node = node, .inputs = &extent};
  bool read = true;
  for (size_t tensor = 0; read && tensor < host_inputs + device_inputs; ++tensor) {
    const size_t position = tensor < host_inputs ? tensor : tensor - host_inputs + ENGINE_HOST_SLOTS;
    int is_constant = 0;
    const OrtValue* value = NULL;
    void* data = NULL;
    if (tensor >= host_inputs && ok(ort.KernelInfoGetConstantInput_tensor(info, position, &is_constant, &value)) && is_constant &&
        ok(ort.GetTensorMutableData(value, &data)) && (int64_t)data % ALIGNMENT == 0) {
      reading.input_count = 0;
      engine->spans[tensor].start = reading.length;
      read = append_input(&reading, value, false);
      engine->spans[tensor].end = reading.length;
    } else {
      node->read[engine->fed_count] = position;
      engine->fed[engine->fed_count++] = tensor;
    }
  }
  node->read_count = engine->fed_count;
  read = read && append(&engine->constants, reading.words, reading.length);
  free_words(&reading);
  return read;
}

EXPORT bool bridge_engine(Call* call, const OrtKernelInfo* info, const int64_t* table, size_t length, Shelf* const* shelves,
                          size_t stage_count, bool with_graphs) {
  Node* node = call->node;
  size_t given = 0;
  Engine* engine = node->engine = calloc(1, sizeof(Engine));
  if (!engine || !ok(ort.KernelInfo_GetInputCount(info, &given)) || !(engine->table = malloc(length * sizeof(int64_t) + 1))) return false;
  Reader reader = {memcpy(engine->table, table, length * sizeof(int64_t)), engine->table + length};
  engine->synchronises = take(&reader, 2);
  const size_t host_inputs = take(&reader, ENGINE_HOST_SLOTS + 1), device_inputs = take(&reader, given + 1);
  const size_t inputs = engine->tensor_count = host_inputs + device_inputs, most_tensors = inputs + length + 1;
  if (!stage_count || take_count(&reader) != stage_count || reader.failed) return false;
  if ((device_inputs ? ENGINE_HOST_SLOTS + device_inputs : host_inputs) > given) return false;

  size_t* roots = calloc(most_tensors, sizeof(size_t));
  bool made = roots && (engine->stages = calloc(stage_count, sizeof(Stage))) && (engine->lifetimes = calloc(most_tensors, sizeof(Lifetime)));
  for (size_t tensor = 0; made && tensor < inputs; ++tensor) roots[tensor] = tensor;
  for (; made && engine->stage_count < stage_count; ++engine->stage_count) {
    Stage* stage = &engine->stages[engine->stage_count];
    if (!(made = read_stage(engine, stage, roots, &reader))) continue;
    stage->node->operator = node->operator;
    stage->node->handle = node->handle;
    stage->node->part = 1 + engine->stage_count;
    stage->node->gpu = node->gpu;
    stage->node->allocator = node->allocator;
    stage->node->shelf = shelves[engine->stage_count];
  }
  free(roots);
  return made && reader.at == reader.end && writes_outputs(engine, node) &&
         (engine->spans = calloc(engine->tensor_count + 1, sizeof(Span))) && (engine->fed = calloc(inputs + 1, sizeof(size_t))) &&
         (node->read = calloc(inputs + 1, sizeof(size_t))) && read_inputs(node, info, host_inputs, device_inputs) &&
         (engine->pool = join_pool(node)) && (engine->tapes = create_tapes(with_graphs));
}

void destroy_engine(Node* node) {
  Engine* engine = node->engine;
  void* popped;
  const bool is_current = !node->gpu->cuCtxPushCurrent(node->gpu->context);
  if (engine->tapes) destroy_tapes(node->gpu, engine->tapes);
  if (engine->pool) leave_pool(engine->pool, node);
  if (is_current) node->gpu->cuCtxPopCurrent(&popped);
  for (size_t n = 0; n < engine->stage_count; ++n) free(engine->stages[n].node);
  void* const parts[] = {engine->table, engine->stages, engine->lifetimes, engine->constants.at, engine->spans, engine->fed, node->read, engine};
  for (size_t n = 0; n < sizeof parts / sizeof *parts; ++n) free(parts[n]);
}

void run_engine(Call* call) {
  const Engine* engine = call->node->engine;
  int capturing = 0;
  if (call->input_count != engine->fed_count) return bridge_finish(call, "An input of the Engine node is missing.", true);
  if (!is_diverted(engine->stages[0].node->shelf) && !call->node->gpu->cuStreamIsCapturing(call->stream, &capturing)) {
    // The caller's graph keeps its kernels for good, so Python first waits for the specialised ones.
    if (capturing) compute_in_python(call);
    call->finished = call->status || run_by_tape(call, capturing);
  }
  if (!call->finished) run_stage_by_stage(call);
  if (engine->synchronises && !capturing) call->node->gpu->cuStreamSynchronize(call->stream);
}

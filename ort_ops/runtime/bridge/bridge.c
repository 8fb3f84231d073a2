// Presents operators to ONNX Runtime, and passes the creation and the runs of their nodes to Python.

#include "bridge.h"

#include <stdlib.h>
#include <string.h>

enum { ON_HOST = 4 };  // Added to an input's characteristic.
enum { ATTRIBUTE_INT, ATTRIBUTE_FLOAT, ATTRIBUTE_STRING, ATTRIBUTE_INTS, ATTRIBUTE_FLOATS, NODE_NAME };
enum { STACK_INPUTS = 64 };

struct Operator {
  OrtCustomOp interface;
  int64_t handle;
  const char *name, *provider;
  const char* types;  // The first input's ONNX type, then each output's. If it is empty, the model gives them.
  size_t inputs;
  uint8_t input_kinds[];
};

OrtEntries ort;

// Each of these ends by calling bridge_finish, so that an interrupted one is never taken for a success.
static struct {
  void (*attach)(Call*, void* options);
  void (*create)(Call*, int64_t operator, const OrtKernelInfo*, int device);
  void (*compute)(Call*, int64_t node, size_t part, const int64_t* words, size_t length, void* stream);
} python;

// ORT may destroy a node while the interpreter is shutting down, so Python collects these later.
static Node* destroyed;
static pthread_mutex_t destroyed_lock = PTHREAD_MUTEX_INITIALIZER;

EXPORT void bridge_start(void* attach, void* create, void* compute) {
  python.attach = attach;
  python.create = create;
  python.compute = compute;
}

EXPORT void bridge_finish(Call* call, const char* error, bool bad_input) {
  if (error) call->status = ort.CreateStatus(bad_input ? ORT_INVALID_ARGUMENT : ORT_FAIL, error);
  call->finished = true;
}

static OrtStatus* outcome(const Call* call) {
  return call->finished ? call->status : ort.CreateStatus(ORT_FAIL, "ort_ops was interrupted.");
}

// ---- Running a node

void free_words(Call* call) {
  if (call->capacity > STACK_WORDS) free(call->words);
}

int64_t* more_words(Call* call, size_t count) {
  if (call->length + count > call->capacity) {
    const size_t capacity = STACK_WORDS + 2 * (call->length + count);
    int64_t* words = malloc(capacity * sizeof(int64_t));
    if (!words) return NULL;
    if (call->length) memcpy(words, call->words, call->length * sizeof(int64_t));
    free_words(call);
    call->words = words;
    call->capacity = capacity;
  }
  call->length += count;
  return call->words + call->length - count;
}

static bool append_host_words(Call* call, int type, const void* data, size_t count) {
  const int size = element_size(type), bytes = abs(size), spare_bits = 64 - 8 * bytes;
  if (!size || count > MAX_HOST_ELEMENTS) return true;
  int64_t* words = more_words(call, count);
  for (size_t n = 0; words && n < count; ++n) {
    uint64_t bits = 0;
    memcpy(&bits, (const char*)data + n * bytes, bytes);
    words[n] = size < 0 ? (int64_t)(bits << spare_bits) >> spare_bits : (int64_t)bits;
  }
  return words;
}

bool append_input(Call* call, const OrtValue* value, bool on_host) {
  OrtShape* shape = NULL;
  int type = 0;
  size_t rank = 0, count = 1;
  void* data = NULL;
  if (!ok(ort.GetTensorTypeAndShape(value, &shape))) return false;
  int64_t* words = NULL;
  const bool read = ok(ort.GetTensorElementType(shape, &type)) && ok(ort.GetDimensionsCount(shape, &rank)) &&
                    (words = more_words(call, rank + 4)) && ok(ort.GetDimensions(shape, words + 3, rank)) &&
                    ok(ort.GetTensorMutableData(value, &data));
  ort.ReleaseTensorTypeAndShapeInfo(shape);
  if (!read) return false;
  words[0] = on_host ? HOST : CONTIGUOUS;
  words[1] = type;
  words[2] = rank;
  words[3 + rank] = (int64_t)data;
  for (size_t axis = 0; axis < rank; ++axis) count *= words[3 + axis];
  Extent* input = &call->inputs[call->input_count++];
  *input = (Extent){.start = call->length - 4 - rank, .place = call->length - 1, .size_bytes = count * abs(element_size(type))};
  return on_host ? append_host_words(call, type, data, count) : !call->node->gpu || align_input(call, input);
}

static bool read_signature(Call* call, size_t inputs) {
  const Operator* operator = call->node->operator;
  *more_words(call, 1) = inputs;
  for (size_t n = 0; n < inputs; ++n) {
    const size_t position = call->node->read ? call->node->read[n] : n;
    const OrtValue* value = NULL;
    if (!ok(ort.KernelContext_GetInput(call->context, position, &value))) return false;
    if (value) {
      if (!append_input(call, value, position < operator->inputs && operator->input_kinds[position] & ON_HOST)) return false;
    } else {
      int64_t* word = more_words(call, 1);
      if (!word) return false;
      *word = ABSENT;
    }
  }
  return true;
}

void compute_in_python(Call* call) {
  python.compute(call, call->node->handle, call->node->part, call->words, call->length, call->stream);
}

static OrtStatus* run_node(void* kernel, OrtKernelContext* context) {
  Node* node = kernel;
  int64_t words[STACK_WORDS];
  Extent extents[STACK_INPUTS];
  size_t inputs = node->read_count;
  Call call = {.node = node, .context = context, .words = words, .capacity = STACK_WORDS};
  void* popped;
  if (node->gpu && node->gpu->cuCtxPushCurrent(node->gpu->context)) {
    return ort.CreateStatus(ORT_FAIL, "ort_ops cannot use the session's GPU. An earlier CUDA error may have disabled it.");
  }
  if (ok(ort.KernelContext_GetGPUComputeStream(context, &call.stream)) && (node->read || ok(ort.KernelContext_GetInputCount(context, &inputs))) &&
      (call.inputs = inputs > STACK_INPUTS ? malloc(inputs * sizeof(Extent)) : extents) && read_signature(&call, inputs)) {
    if (node->engine) run_engine(&call);
    else if (!(call.finished = node->shelf && replay_any(&call))) compute_in_python(&call);
  } else {
    bridge_finish(&call, "ort_ops cannot read the node's inputs: each must be a tensor, and one that is not aligned to 16 bytes needs room for a copy.", true);
  }
  if (!return_scratch(&call, call.finished && !call.status)) bridge_finish(&call, "ort_ops cannot copy a result to its bound output.", false);
  if (node->gpu) node->gpu->cuCtxPopCurrent(&popped);
  if (call.inputs != extents) free(call.inputs);
  free_words(&call);
  return outcome(&call);
}

// ---- Creating and destroying a node

// Copies an attribute into `out`, or with a null `out` only measures it. Returns its length, or -1 if it is not there.
EXPORT int64_t bridge_attribute(const OrtKernelInfo* info, const char* name, int kind, void* out, size_t length) {
  int64_t ignored;
  switch (kind) {
    case ATTRIBUTE_INT: return ok(ort.KernelInfoGetAttribute_int64(info, name, out ? out : &ignored)) ? 1 : -1;
    case ATTRIBUTE_FLOAT: return ok(ort.KernelInfoGetAttribute_float(info, name, out ? out : &ignored)) ? 1 : -1;
    case ATTRIBUTE_STRING: return ok(ort.KernelInfoGetAttribute_string(info, name, out, &length)) ? (int64_t)length : -1;
    case ATTRIBUTE_INTS: return ok(ort.KernelInfoGetAttributeArray_int64(info, name, out, &length)) ? (int64_t)length : -1;
    case ATTRIBUTE_FLOATS: return ok(ort.KernelInfoGetAttributeArray_float(info, name, out, &length)) ? (int64_t)length : -1;
    case NODE_NAME: return ok(ort.KernelInfo_GetNodeName(info, out, &length)) ? (int64_t)length : -1;
  }
  return -1;
}

EXPORT bool bridge_attribute_is_tensor(const OrtKernelInfo* info, const char* name) {
  OrtAllocator* on_host = NULL;
  OrtValue* tensor = NULL;
  if (!ok(ort.GetAllocatorWithDefaultOptions(&on_host))) return false;
  if (!ok(ort.KernelInfoGetAttribute_tensor(info, name, on_host, &tensor))) return false;
  ort.ReleaseValue(tensor);
  return true;
}

// The ONNX type that the model gives an output: 0 if it gives none, and -1 past the last output.
EXPORT int bridge_output_type(const OrtKernelInfo* info, size_t position) {
  size_t count = 0;
  void* type_info = NULL;
  const OrtShape* shape = NULL;
  int type = 0;
  if (!ok(ort.KernelInfo_GetOutputCount(info, &count)) || position >= count) return -1;
  if (!ok(ort.KernelInfo_GetOutputTypeInfo(info, position, &type_info))) return 0;
  if (ok(ort.CastTypeInfoToTensorInfo(type_info, &shape)) && shape) ok(ort.GetTensorElementType(shape, &type));
  ort.ReleaseTypeInfo(type_info);
  return type;
}

EXPORT void bridge_adopt(Call* call, int64_t handle, Gpu* gpu, Shelf* shelf) {
  call->node->handle = handle;
  call->node->gpu = gpu;
  call->node->shelf = shelf;
}

static void destroy_node(void* kernel) {
  Node* node = kernel;
  if (!node) return;
  if (node->engine) destroy_engine(node);
  if (node->allocator) ort.ReleaseAllocator(node->allocator);
  pthread_mutex_lock(&destroyed_lock);
  node->next_destroyed = destroyed;
  destroyed = node;
  pthread_mutex_unlock(&destroyed_lock);
}

// The handle of a node that ORT has destroyed, or -1 if there is no more.
EXPORT int64_t bridge_collect(void) {
  pthread_mutex_lock(&destroyed_lock);
  Node* node = destroyed;
  if (node) destroyed = node->next_destroyed;
  pthread_mutex_unlock(&destroyed_lock);
  const int64_t handle = node ? node->handle : -1;
  free(node);
  return handle;
}

static OrtStatus* create_node(const OrtCustomOp* interface, const void* api, const OrtKernelInfo* info, void** kernel) {
  size_t outputs = 0;
  ok(ort.KernelInfo_GetOutputCount(info, &outputs));
  Node* node = calloc(1, sizeof(Node) + outputs);
  if (!node) return ort.CreateStatus(ORT_FAIL, "ort_ops is out of memory.");
  for (; node->output_count < outputs; ++node->output_count) node->output_types[node->output_count] = bridge_output_type(info, node->output_count);
  node->operator = (const Operator*)interface;
  int device = 0;
  OrtStatus* status = ort.KernelInfoGetAllocator(info, ORT_MEMORY_DEFAULT, &node->allocator);
  if (!status) status = ort.MemoryInfoGetId(node->allocator->Info(node->allocator), &device);
  if (!status) {
    Call call = {.node = node};
    python.create(&call, node->operator->handle, info, device);
    status = outcome(&call);
  }
  if (status) destroy_node(node);
  *kernel = status ? NULL : node;
  return status;
}

// ---- Defining operators

#define OPERATOR(interface) ((const Operator*)(interface))
static const char* name_of(const OrtCustomOp* op) { return OPERATOR(op)->name; }
static const char* provider_of(const OrtCustomOp* op) { return OPERATOR(op)->provider; }
static size_t input_count(const OrtCustomOp* op) { return OPERATOR(op)->inputs; }
static int input_kind(const OrtCustomOp* op, size_t n) { return OPERATOR(op)->input_kinds[n] & ~ON_HOST; }
static int input_memory(const OrtCustomOp* op, size_t n) {
  return OPERATOR(op)->input_kinds[n] & ON_HOST ? ORT_MEMORY_HOST_INPUT : ORT_MEMORY_DEFAULT;
}
static bool is_typed(const OrtCustomOp* op) { return OPERATOR(op)->types[0]; }
static int input_type(const OrtCustomOp* op, size_t n) { return n ? 0 : OPERATOR(op)->types[0]; }
static size_t output_count(const OrtCustomOp* op) { return is_typed(op) ? strlen(OPERATOR(op)->types) - 1 : 1; }
static int output_kind(const OrtCustomOp* op, size_t n) { return is_typed(op) ? ORT_OPTIONAL : ORT_VARIADIC; }
static int output_type(const OrtCustomOp* op, size_t n) { return is_typed(op) ? OPERATOR(op)->types[1 + n] : 0; }
static int zero(const OrtCustomOp* op) { return 0; }
static int one(const OrtCustomOp* op) { return 1; }

// Domains and operators are never freed: any options object or session may still point at them.
EXPORT void* bridge_domain(const char* name) {
  void* domain = NULL;
  return ok(ort.CreateCustomOpDomain(name, &domain)) ? domain : NULL;
}

EXPORT Operator* bridge_define(void* domain, int64_t handle, const char* name, const char* provider,
                               const uint8_t* kinds, size_t inputs, const char* types) {
  Operator* operator = calloc(1, sizeof(Operator) + inputs);
  if (!operator) return NULL;
  operator->interface = (OrtCustomOp){
      .version = ORT_VERSION_NEEDED,
      .GetName = name_of,
      .GetExecutionProviderType = provider_of,
      .GetInputType = input_type,
      .GetInputTypeCount = input_count,
      .GetOutputType = output_type,
      .GetOutputTypeCount = output_count,
      .KernelDestroy = destroy_node,
      .GetInputCharacteristic = input_kind,
      .GetOutputCharacteristic = output_kind,
      .GetInputMemoryType = input_memory,
      .GetVariadicInputMinArity = zero,
      .GetVariadicInputHomogeneity = zero,
      .GetVariadicOutputMinArity = one,
      .GetVariadicOutputHomogeneity = zero,
      .CreateKernelV2 = create_node,
      .KernelComputeV2 = run_node,
  };
  operator->handle = handle;
  operator->name = strdup(name);
  operator->provider = strdup(provider);
  operator->types = strdup(types);
  operator->inputs = inputs;
  memcpy(operator->input_kinds, kinds, inputs);
  const bool copied = operator->name && operator->provider && operator->types;
  return copied && ok(ort.CustomOpDomain_Add(domain, &operator->interface)) ? operator : NULL;
}

// A domain cannot lose an operator, so one that is replaced takes a name that no model uses.
EXPORT void bridge_rename(Operator* operator, const char* name) {
  const char* copy = strdup(name);
  if (copy) operator->name = copy;
}

EXPORT bool bridge_attach(void* options, void* domain) { return ok(ort.AddCustomOpDomain(options, domain)); }

// ORT calls this from `register_custom_ops_library`.
EXPORT OrtStatus* RegisterCustomOps(void* options, const OrtApiBase* base) {
  void* const* table = base->GetApi(ORT_VERSION_NEEDED);
  if (!table) {
    OrtStatus* (*const* oldest)(int, const char*) = base->GetApi(1);
    return oldest[0](ORT_FAIL, "ort_ops needs a newer ONNX Runtime.");
  }
#define ORT_LOAD(position, result, name, parameters) ort.name = table[position];
  if (!ort.CreateStatus) {
    ort_base = base;
    ORT_ENTRIES(ORT_LOAD)
  }
  if (!python.attach) start_without_python();
  Call call = {0};
  python.attach(&call, options);
  return outcome(&call);
}

// Describes a convolution to cuDNN, and makes and runs its execution plans.

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "convolutions.h"

enum { MOST_HANDLES = 128, MOST_DESCRIPTORS = 72, MOST_NOTES = 16, ALIGNMENT = 16 };
// Each answer of the heuristics takes them about 0.4 ms. Those without tensor cores come last, after dozens.
enum { FEW_ANSWERS = 3, MOST_ANSWERS = 48 };

struct Dnn {
#define DNN_DECLARE(name, parameters) int(*name) parameters;
  DNN_ENTRIES(DNN_DECLARE)
  Gpu* gpu;
  bool for_timing;
  pthread_mutex_t in_use;  // A handle has one stream at a time.
  void* _Atomic handle;
};

// Descriptors that are destroyed together. After a failure, nothing more is done to them.
typedef struct {
  Dnn* dnn;
  int status, count;
  void* all[MOST_DESCRIPTORS];
} Descriptors;

struct DnnPlan {
  Descriptors descriptors;
  void* plan;
  Recipe recipe;
  bool has[WORKSPACE];
  atomic_int holders;
};

static Dnn handles[MOST_HANDLES];
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

// The library allocates and loads kernels as it likes, which would end a capture that the caller has under way.
static int enter(Dnn* dnn) {
  int mode = RELAXED_CAPTURE;
  pthread_mutex_lock(&dnn->in_use);
  dnn->gpu->cuThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

static void leave(Dnn* dnn, int mode) {
  dnn->gpu->cuThreadExchangeStreamCaptureMode(&mode);
  pthread_mutex_unlock(&dnn->in_use);
}

static bool open_handle(Dnn* dnn, Gpu* gpu, bool for_timing) {
  static const char* const names[] = {"libcudnn.so.9", NULL};
  void *file = cuda_library(gpu, names, "cudnnBackendExecute"), *handle;
#define DNN_LOAD(name, parameters) \
  if (!file || !(dnn->name = dlsym(file, "cudnn" #name))) return false;
  DNN_ENTRIES(DNN_LOAD)
  if (gpu->cuCtxPushCurrent(gpu->context)) return false;
  dnn->gpu = gpu, dnn->for_timing = for_timing, dnn->in_use = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  const int mode = enter(dnn);
  if (!dnn->Create(&handle)) dnn->handle = handle;
  leave(dnn, mode);
  gpu->cuCtxPopCurrent(&(void*){NULL});
  return dnn->handle;
}

// The handle, or else the first unused one.
static Dnn* find_handle(const Gpu* gpu, bool for_timing, bool* found) {
  Dnn* each = handles;
  while (each < handles + MOST_HANDLES && (*found = each->handle) && (each->gpu != gpu || each->for_timing != for_timing)) ++each;
  return each < handles + MOST_HANDLES ? each : NULL;
}

Dnn* dnn_of(Gpu* gpu, bool for_timing) {
  bool found;
  Dnn* dnn = find_handle(gpu, for_timing, &found);
  if (found) return dnn;
  pthread_mutex_lock(&opening);
  dnn = find_handle(gpu, for_timing, &found);
  if (!found && !open_handle(dnn, gpu, for_timing)) dnn = NULL;
  pthread_mutex_unlock(&opening);
  return dnn;
}

static void* make(Descriptors* d, int kind) {
  if (!d->status) d->status = d->count < MOST_DESCRIPTORS ? d->dnn->BackendCreateDescriptor(kind, d->all + d->count) : STATUS_BAD_PARAM;
  return d->status ? NULL : d->all[d->count++];
}

static void set(Descriptors* d, void* object, int name, int type, int64_t count, const void* values) {
  if (!d->status) d->status = d->dnn->BackendSetAttribute(object, name, type, count, values);
}

// Returns how many it gave.
static int64_t get(Descriptors* d, void* object, int name, int type, int64_t most, void* values) {
  int64_t count = 0;
  if (!d->status) d->status = d->dnn->BackendGetAttribute(object, name, type, most, &count, values);
  return d->status ? 0 : count;
}

static void* finished(Descriptors* d, void* object) {
  if (!d->status) d->status = d->dnn->BackendFinalize(object);
  return object;
}

static void destroy(Descriptors* d) {
  while (d->count) d->dnn->BackendDestroyDescriptor(d->all[--d->count]);
}

#define SET(object, name, type, c_type, value) set(d, object, ATTR_##name, TYPE_##type, 1, &(c_type){value})
#define LINK(object, name, other) SET(object, name, BACKEND_DESCRIPTOR, void*, other)

// Sizes are in cuDNN's order, with the channels second. A tensor that has no `Role` is never stored.
static void* tensor(Descriptors* d, const Convolution* c, int64_t role, int64_t outer, int64_t channels, const int64_t* spatial) {
  int64_t sizes[2 + MOST_AXES] = {outer, channels}, strides[2 + MOST_AXES] = {channels, 1};
  for (int axis = c->axes - 1; axis >= 0; --axis) {
    sizes[2 + axis] = spatial[axis], strides[2 + axis] = strides[0];
    strides[0] *= spatial[axis];
  }
  void* made = make(d, BACKEND_TENSOR_DESCRIPTOR);
  SET(made, TENSOR_DATA_TYPE, DATA_TYPE, int, role >= ROLES || c->type == 1 ? DATA_FLOAT : c->type == 10 ? DATA_HALF : DATA_BFLOAT16);
  set(d, made, ATTR_TENSOR_DIMENSIONS, TYPE_INT64, 2 + c->axes, sizes);
  set(d, made, ATTR_TENSOR_STRIDES, TYPE_INT64, 2 + c->axes, strides);
  SET(made, TENSOR_UNIQUE_ID, INT64, int64_t, 1 + role);
  SET(made, TENSOR_BYTE_ALIGNMENT, INT64, int64_t, ALIGNMENT);
  SET(made, TENSOR_IS_VIRTUAL, BOOLEAN, bool, role >= ROLES);
  return finished(d, made);
}

#define EACH_AXIS(field) ((const int64_t[]){c->windows[0].field, c->windows[1].field, c->windows[2].field})

static void* sliding(Descriptors* d, const Convolution* c) {
  // Any padding at the end will do that makes as many windows. More engines take one that is even.
  int64_t after[MOST_AXES];
  for (int axis = 0; axis < c->axes; ++axis) {
    const Window* w = c->windows + axis;
    const int64_t room = (c->transposed ? w->count : w->size) + 2 * w->before - (w->taps - 1) * w->dilation - 1;
    after[axis] = room >= 0 && room / w->stride + 1 == (c->transposed ? w->size : w->count) ? w->before : w->after < 0 ? 0 : w->after;
  }
  void* made = make(d, BACKEND_CONVOLUTION_DESCRIPTOR);
  SET(made, CONVOLUTION_COMP_TYPE, DATA_TYPE, int, DATA_FLOAT);
  SET(made, CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, int, CROSS_CORRELATION);
  SET(made, CONVOLUTION_SPATIAL_DIMS, INT64, int64_t, c->axes);
  set(d, made, ATTR_CONVOLUTION_DILATIONS, TYPE_INT64, c->axes, EACH_AXIS(dilation));
  set(d, made, ATTR_CONVOLUTION_FILTER_STRIDES, TYPE_INT64, c->axes, EACH_AXIS(stride));
  set(d, made, ATTR_CONVOLUTION_PRE_PADDINGS, TYPE_INT64, c->axes, EACH_AXIS(before));
  set(d, made, ATTR_CONVOLUTION_POST_PADDINGS, TYPE_INT64, c->axes, after);
  return finished(d, made);
}

// A transposed convolution is the gradient of a plain one with respect to its image.
static void* summing(Descriptors* d, const Convolution* c, void* sums) {
  void *image = tensor(d, c, IMAGE, c->batch, c->channels, EACH_AXIS(size)), *windows = sliding(d, c), *made;
  if (c->transposed) {
    made = make(d, BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR);
    LINK(made, OPERATION_CONVOLUTION_BWD_DATA_DY, image);
    LINK(made, OPERATION_CONVOLUTION_BWD_DATA_W, tensor(d, c, WEIGHT, c->channels, c->filters / c->groups, EACH_AXIS(taps)));
    LINK(made, OPERATION_CONVOLUTION_BWD_DATA_DX, sums);
    LINK(made, OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, windows);
    SET(made, OPERATION_CONVOLUTION_BWD_DATA_ALPHA, FLOAT, float, 1);
    SET(made, OPERATION_CONVOLUTION_BWD_DATA_BETA, FLOAT, float, 0);
  } else {
    made = make(d, BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
    LINK(made, OPERATION_CONVOLUTION_FORWARD_X, image);
    LINK(made, OPERATION_CONVOLUTION_FORWARD_W, tensor(d, c, WEIGHT, c->filters, c->channels / c->groups, EACH_AXIS(taps)));
    LINK(made, OPERATION_CONVOLUTION_FORWARD_Y, sums);
    LINK(made, OPERATION_CONVOLUTION_FORWARD_CONV_DESC, windows);
    SET(made, OPERATION_CONVOLUTION_FORWARD_ALPHA, FLOAT, float, 1);
    SET(made, OPERATION_CONVOLUTION_FORWARD_BETA, FLOAT, float, 0);
  }
  return finished(d, made);
}

// A sum, or without an `addend` a ReLU.
static void* pointwise(Descriptors* d, void* operand, void* addend, void* result) {
  void* function = make(d, BACKEND_POINTWISE_DESCRIPTOR);
  SET(function, POINTWISE_MODE, POINTWISE_MODE, int, addend ? POINTWISE_ADD : POINTWISE_RELU_FWD);
  SET(function, POINTWISE_MATH_PREC, DATA_TYPE, int, DATA_FLOAT);
  if (!addend) SET(function, POINTWISE_NAN_PROPAGATION, NAN_PROPOGATION, int, PROPAGATE_NAN);
  void* made = make(d, BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  LINK(made, OPERATION_POINTWISE_PW_DESCRIPTOR, finished(d, function));
  LINK(made, OPERATION_POINTWISE_XDESC, operand);
  if (addend) LINK(made, OPERATION_POINTWISE_BDESC, addend);
  LINK(made, OPERATION_POINTWISE_YDESC, result);
  return finished(d, made);
}

// The steps are in the one order for which the library has compiled kernels.
static void* graph_of(Descriptors* d, const Convolution* c) {
  void *addends[3], *values[4], *operations[4];
  int steps = 0;
  if (c->has_residual) addends[steps++] = tensor(d, c, RESIDUAL, c->batch, c->filters, EACH_AXIS(count));
  if (c->has_bias) addends[steps++] = tensor(d, c, BIAS, 1, c->filters, (const int64_t[]){1, 1, 1});
  if (c->has_relu) addends[steps++] = NULL;
  for (int n = 0; n <= steps; ++n) {
    values[n] = tensor(d, c, n < steps ? ROLES + n : RESULT, c->batch, c->filters, EACH_AXIS(count));
    operations[n] = n ? pointwise(d, values[n - 1], addends[n - 1], values[n]) : summing(d, c, values[n]);
  }
  void* made = make(d, BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  set(d, made, ATTR_OPERATIONGRAPH_OPS, TYPE_BACKEND_DESCRIPTOR, 1 + steps, operations);
  SET(made, OPERATIONGRAPH_HANDLE, HANDLE, void*, d->dnn->handle);
  return finished(d, made);
}

static unsigned notes_of(Descriptors* d, void* engine, int name, int type) {
  int notes[MOST_NOTES];
  unsigned bits = 0;
  for (int64_t n = get(d, engine, name, type, MOST_NOTES, notes); n--;) bits |= 1u << notes[n] % 32;
  return bits;
}

static bool is_allowed(Descriptors* d, const Convolution* c, void* engine) {
  unsigned refused = 1 << NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION | 1 << NUMERICAL_NOTE_FFT |
                     1 << NUMERICAL_NOTE_NONDETERMINISTIC | 1 << NUMERICAL_NOTE_WINOGRAD | 1 << NUMERICAL_NOTE_DOWN_CONVERT_INPUTS;
  if (c->type == 1 && !c->tf32) refused |= 1 << NUMERICAL_NOTE_TENSOR_CORE;
  return !(notes_of(d, engine, ATTR_ENGINE_BEHAVIOR_NOTE, TYPE_BEHAVIOR_NOTE) & 1 << BEHAVIOR_NOTE_RUNTIME_COMPILATION) &&
         !(notes_of(d, engine, ATTR_ENGINE_NUMERICAL_NOTE, TYPE_NUMERICAL_NOTE) & refused) && !d->status;
}

static DnnPlan* build(Dnn* dnn, const Convolution* c, const Recipe* recipe) {
  DnnPlan* made = malloc(sizeof(DnnPlan));
  if (!made) return NULL;
  *made = (DnnPlan){{dnn}, .recipe = *recipe, .has = {true, true, true, c->has_residual, c->has_bias}, .holders = 1};
  Descriptors* d = &made->descriptors;
  void *graph = graph_of(d, c), *engine = make(d, BACKEND_ENGINE_DESCRIPTOR), *knobs[MOST_KNOBS];
  LINK(engine, ENGINE_OPERATION_GRAPH, graph);
  SET(engine, ENGINE_GLOBAL_INDEX, INT64, int64_t, recipe->engine);
  // An engine's number counts within one kind of graph, and other sizes may make the graph of another kind.
  if (!is_allowed(d, c, finished(d, engine))) d->status = STATUS_NOT_SUPPORTED;
  for (int n = 0; n < recipe->knob_count; ++n) {
    knobs[n] = make(d, BACKEND_KNOB_CHOICE_DESCRIPTOR);
    SET(knobs[n], KNOB_CHOICE_KNOB_TYPE, KNOB_TYPE, int, recipe->knob_types[n]);
    SET(knobs[n], KNOB_CHOICE_KNOB_VALUE, INT64, int64_t, recipe->knob_values[n]);
    finished(d, knobs[n]);
  }
  void* settings = make(d, BACKEND_ENGINECFG_DESCRIPTOR);
  LINK(settings, ENGINECFG_ENGINE, engine);
  if (recipe->knob_count) set(d, settings, ATTR_ENGINECFG_KNOB_CHOICES, TYPE_BACKEND_DESCRIPTOR, recipe->knob_count, knobs);
  made->plan = make(d, BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  SET(made->plan, EXECUTION_PLAN_HANDLE, HANDLE, void*, dnn->handle);
  LINK(made->plan, EXECUTION_PLAN_ENGINE_CONFIG, finished(d, settings));
  int64_t workspace_bytes;
  if (get(d, finished(d, made->plan), ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, TYPE_INT64, 1, &workspace_bytes) &&
      workspace_bytes <= c->workspace_bytes) {
    return made;
  }
  release_plan(made);
  return NULL;
}

// False for an engine that is not allowed.
static bool read_recipe(Dnn* dnn, const Convolution* c, void* settings, Recipe* recipe) {
  Descriptors* d = &(Descriptors){dnn};
  void *engine = make(d, BACKEND_ENGINE_DESCRIPTOR), *knobs[MOST_KNOBS];
  *recipe = (Recipe){0};
  get(d, settings, ATTR_ENGINECFG_ENGINE, TYPE_BACKEND_DESCRIPTOR, 1, &engine);
  get(d, engine, ATTR_ENGINE_GLOBAL_INDEX, TYPE_INT64, 1, &recipe->engine);
  if (!is_allowed(d, c, engine)) d->status = STATUS_NOT_SUPPORTED;
  for (int n = 0; n < MOST_KNOBS; ++n) knobs[n] = make(d, BACKEND_KNOB_CHOICE_DESCRIPTOR);
  recipe->knob_count = get(d, settings, ATTR_ENGINECFG_KNOB_CHOICES, TYPE_BACKEND_DESCRIPTOR, MOST_KNOBS, knobs);
  for (int n = 0; n < recipe->knob_count && n < MOST_KNOBS; ++n) {
    get(d, knobs[n], ATTR_KNOB_CHOICE_KNOB_TYPE, TYPE_KNOB_TYPE, 1, recipe->knob_types + n);
    get(d, knobs[n], ATTR_KNOB_CHOICE_KNOB_VALUE, TYPE_INT64, 1, recipe->knob_values + n);
  }
  destroy(d);
  return !d->status && recipe->knob_count <= MOST_KNOBS;
}

static int ask_heuristics(Dnn* dnn, const Convolution* c, int mode, int asked, DnnPlan** plans, int most) {
  Descriptors* d = &(Descriptors){dnn};
  void *graph = graph_of(d, c), *heuristics = make(d, BACKEND_ENGINEHEUR_DESCRIPTOR), *answers[MOST_ANSWERS];
  LINK(heuristics, ENGINEHEUR_OPERATION_GRAPH, graph);
  SET(heuristics, ENGINEHEUR_MODE, HEUR_MODE, int, mode);
  for (int n = 0; n < asked; ++n) answers[n] = make(d, BACKEND_ENGINECFG_DESCRIPTOR);
  const int64_t count = get(d, finished(d, heuristics), ATTR_ENGINEHEUR_RESULTS, TYPE_BACKEND_DESCRIPTOR, asked, answers);
  int found = 0;
  for (int n = 0; n < count && n < asked && found < most; ++n) {
    Recipe recipe;
    if (read_recipe(dnn, c, answers[n], &recipe) && (plans[found] = build(dnn, c, &recipe))) ++found;
  }
  destroy(d);
  return found;
}

int suggest_plans(Dnn* dnn, const Convolution* convolution, DnnPlan** plans, int most) {
  const int mode = enter(dnn);
  int found = most == 1 ? ask_heuristics(dnn, convolution, HEUR_MODE_INSTANT, FEW_ANSWERS, plans, most) : 0;
  found = found ?: ask_heuristics(dnn, convolution, HEUR_MODE_INSTANT, MOST_ANSWERS, plans, most);
  found = found ?: ask_heuristics(dnn, convolution, HEUR_MODE_FALLBACK, MOST_ANSWERS, plans, most);
  leave(dnn, mode);
  return found;
}

DnnPlan* plan_of(Dnn* dnn, const Convolution* convolution, const Recipe* recipe) {
  const int mode = enter(dnn);
  DnnPlan* plan = build(dnn, convolution, recipe);
  leave(dnn, mode);
  return plan;
}

const Recipe* recipe_of(const DnnPlan* plan) { return &plan->recipe; }

DnnPlan* hold_plan(DnnPlan* plan) {
  ++plan->holders;
  return plan;
}

void release_plan(DnnPlan* plan) {
  if (!plan || --plan->holders) return;
  destroy(&plan->descriptors);
  free(plan);
}

int convolve(Dnn* dnn, const DnnPlan* plan, const int64_t* addresses, void* stream) {
  Descriptors* d = &(Descriptors){dnn};
  int64_t names[WORKSPACE], pointers[WORKSPACE], count = 0;
  for (int role = 0; role < WORKSPACE; ++role) {
    if (plan->has[role]) names[count] = 1 + role, pointers[count++] = addresses[role];
  }
  void* operands = make(d, BACKEND_VARIANT_PACK_DESCRIPTOR);
  set(d, operands, ATTR_VARIANT_PACK_UNIQUE_IDS, TYPE_INT64, count, names);
  set(d, operands, ATTR_VARIANT_PACK_DATA_POINTERS, TYPE_VOID_PTR, count, pointers);
  set(d, operands, ATTR_VARIANT_PACK_WORKSPACE, TYPE_VOID_PTR, 1, addresses + WORKSPACE);
  finished(d, operands);
  const int mode = enter(dnn);
  const int status = d->status ?: dnn->SetStream(dnn->handle, stream) ?: dnn->BackendExecute(dnn->handle, plan->plan, operands);
  leave(dnn, mode);
  destroy(d);
  return status;
}

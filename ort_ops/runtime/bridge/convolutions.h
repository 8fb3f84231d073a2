// Channels-last convolutions through cuDNN: cudnn_plans.c speaks to the library, and convolutions.c chooses its plans.

#pragma once

#include "cudnn.h"
#include "gpu.h"

enum { MOST_AXES = 3, MOST_KNOBS = 16 };

// `Window` of ops/convolution.py.
typedef struct {
  int64_t size, count, taps, stride, dilation, before, after;
} Window;

// output = relu(image * weight + residual + bias). The words of a call are this, and then an address for each `Role`.
typedef struct {
  int64_t type;  // ONNX's code.
  int64_t tf32, transposed, has_residual, has_bias, has_relu;
  int64_t may_time;  // Whether the algorithm, and so the rounding, may change while the process runs.
  int64_t workspace_bytes, batch, channels, filters, groups;
  int64_t axes;  // cuDNN takes 2 or 3.
  Window windows[MOST_AXES];
} Convolution;

// The addresses are multiples of 16.
enum Role { IMAGE, WEIGHT, RESULT, RESIDUAL, BIAS, WORKSPACE, ROLES };

// One of cuDNN's engines with its settings, which suits other sizes too as a rule.
typedef struct {
  int64_t engine, knob_count, knob_values[MOST_KNOBS];
  int32_t knob_types[MOST_KNOBS];
} Recipe;

// One of the library's handles. Any thread may use it.
typedef struct Dnn Dnn;

// A recipe that is ready for one convolution. It lasts until each who holds it has released it.
typedef struct DnnPlan DnnPlan;

// Each device has one for requests, and one `for_timing`. Null if the library cannot be opened.
Dnn* dnn_of(Gpu* gpu, bool for_timing);

// Gives up to `most` plans that keep the precision and need no compiling, the most promising first. Returns how many.
int suggest_plans(Dnn* dnn, const Convolution* convolution, DnnPlan** plans, int most);
// Null if the recipe does not suit.
DnnPlan* plan_of(Dnn* dnn, const Convolution* convolution, const Recipe* recipe);
const Recipe* recipe_of(const DnnPlan* plan);
DnnPlan* hold_plan(DnnPlan* plan);
void release_plan(DnnPlan* plan);

// Returns cuDNN's status.
int convolve(Dnn* dnn, const DnnPlan* plan, const int64_t* addresses, void* stream);

// Launches a tape: directly, or as CUDA graphs with the loose launches between them.

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine.h"

enum { FEWEST_LAUNCHES = 3 };  // Fewer are as quick to launch one by one.

// Launches in a row. Without an `executable` they run directly.
typedef struct {
  size_t count;
  void *graph, *executable;
} Segment;

struct Graph {
  Segment* segments;
  size_t segment_count;
  void** nodes;  // By launch, for the kernels that are captured.
};

// While any stream is captured, CUDA refuses another thread's call to synchronise the whole device. Python's threads
// cannot start one while we hold the GIL, and a pause lets in those that have just let go of it.
enum { PAUSE_US = 200 };
static int (*take_gil)(void);
static void (*release_gil)(int);

EXPORT void bridge_lend_gil(void* take, void* release) {
  release_gil = release;
  take_gil = take;
}

static bool ends_in_kernel(const int64_t* launch) { return launch[0] == LAUNCH || launch[1] != COPY; }

static bool launch_one(Gpu* gpu, const int64_t* launch, const int64_t* before, void* stream) {
  if (launch[0] == CALL) return !bridge_call(gpu, launch[1], launch + 3, launch[2], stream);
  return !launch_kernel(gpu, (void*)launch[1], launch + 3, stream, before && ends_in_kernel(before));
}

bool launch_directly(Gpu* gpu, const int64_t* launch, size_t count, void* stream) {
  for (const int64_t* before = NULL; count--; before = launch, launch = next_launch(launch)) {
    if (!launch_one(gpu, launch, before, stream)) return false;
  }
  return true;
}

static bool capture_launches(Gpu* gpu, Segment* segment, const int64_t* launch, void** nodes, void* stream) {
  if (gpu->cuStreamBeginCapture(stream, RELAXED_CAPTURE)) return false;
  bool captured = true;
  const int64_t* before = NULL;
  for (size_t n = 0; captured && n < segment->count; ++n, before = launch, launch = next_launch(launch)) {
    if (!(captured = launch_one(gpu, launch, before, stream)) || launch[0] != LAUNCH) continue;
    int state;
    void** last;
    const void* edges;
    size_t count;
    captured = !gpu->cuStreamGetCaptureInfo(stream, &state, NULL, NULL, &last, &edges, &count) && count == 1;
    if (captured) nodes[n] = last[0];
  }
  if (gpu->cuStreamEndCapture(stream, &segment->graph)) return segment->graph = NULL, false;
  return captured;
}

static bool capture_segment(Gpu* gpu, Segment* segment, const int64_t* launch, void** nodes, void* stream) {
  int (*const take)(void) = take_gil;
  const int state = take ? take() : 0;
  if (take) usleep(PAUSE_US);
  const bool captured = capture_launches(gpu, segment, launch, nodes, stream);
  if (take) release_gil(state);
  return captured && !gpu->cuGraphInstantiateWithFlags(&segment->executable, segment->graph, 0);
}

// On a stream of its own, since other threads may be queueing work on the call's.
Graph* capture(Gpu* gpu, const Tape* tape, const bool* loose) {
  Graph* graph = calloc(1, sizeof(Graph));
  void* stream = NULL;
  bool captured = graph && (graph->segments = calloc(tape->launch_count + 1, sizeof(Segment))) &&
                  (graph->nodes = calloc(tape->launch_count + 1, sizeof(void*))) && !gpu->cuStreamCreate(&stream, STREAM_NON_BLOCKING);
  const int64_t* launch = tape->launches.at;
  for (size_t first = 0; captured && first < tape->launch_count;) {
    Segment* segment = &graph->segments[graph->segment_count++];
    while (first + segment->count < tape->launch_count && loose[first + segment->count] == loose[first]) ++segment->count;
    if (!loose[first] && segment->count >= FEWEST_LAUNCHES) captured = capture_segment(gpu, segment, launch, graph->nodes + first, stream);
    for (size_t n = 0; n < segment->count; ++n, ++first) launch = next_launch(launch);
  }
  if (stream) gpu->cuStreamDestroy(stream);
  if (!captured) destroy_graph(gpu, graph);
  return captured ? graph : NULL;
}

bool update(Gpu* gpu, Graph* graph, const Tape* before, const Tape* tape) {
  const int64_t *old = before->launches.at, *launch = tape->launches.at;
  void** node = graph->nodes;
  for (const Segment* segment = graph->segments; segment < graph->segments + graph->segment_count; ++segment) {
    for (size_t n = 0; n < segment->count; ++n, ++node, old = next_launch(old), launch = next_launch(launch)) {
      if (!*node || !memcmp(old + 3, launch + 3, launch[2] * sizeof(int64_t))) continue;
      void* arguments = (void*)(launch + 6);
      const KernelNode kernel = {(void*)launch[1], {launch[3], 1, 1}, {launch[4], 1, 1}, launch[5], &arguments};
      if (gpu->cuGraphExecKernelNodeSetParams(segment->executable, *node, &kernel)) return false;
    }
  }
  return true;
}

bool launch_graph(Gpu* gpu, const Graph* graph, const Tape* tape, void* stream) {
  const int64_t* launch = tape->launches.at;
  for (const Segment* segment = graph->segments; segment < graph->segments + graph->segment_count; ++segment) {
    if (segment->executable ? gpu->cuGraphLaunch(segment->executable, stream) : !launch_directly(gpu, launch, segment->count, stream)) return false;
    for (size_t n = 0; n < segment->count; ++n) launch = next_launch(launch);
  }
  return true;
}

// The driver lets a launch that is in flight finish first.
void destroy_graph(Gpu* gpu, Graph* graph) {
  if (!graph) return;
  for (size_t n = 0; n < graph->segment_count; ++n) {
    if (graph->segments[n].executable) gpu->cuGraphExecDestroy(graph->segments[n].executable);
    if (graph->segments[n].graph) gpu->cuGraphDestroy(graph->segments[n].graph);
  }
  free(graph->segments);
  free(graph->nodes);
  free(graph);
}

// The driver's streams, events and graphs. Work runs as it is queued, unless its stream is being captured.

#include <atomic>
#include <functional>
#include <vector>

typedef std::function<int()> Work;  // Returns a status.
typedef std::vector<Work> Graph;    // A node is its place in this, plus one.
typedef double Event;

namespace {

thread_local void* captured_stream;
thread_local Graph* captured;
thread_local size_t last_node;
// What events read. Only the stand-ins for NVIDIA's libraries take any time.
thread_local double milliseconds_spent;
// The bridge's own thread, whose work comes at any time and so is not counted. It alone makes blocking events.
thread_local bool is_background;

}  // namespace

extern "C" {

// For tests to read.
struct {
  std::atomic_long direct, captures, updates, replays, graphs;
} emulator_counts;

// Set by a test: so many timings to come are too long, each by another amount.
std::atomic_long disturbed_timings;

// Set by a test: the caller's own capture, under which work still runs.
int capturing;

// Stand-ins for NVIDIA's libraries queue their work through this too.
int enqueue(void* stream, const Work& work) {
  if (!captured || stream != captured_stream) return emulator_counts.direct += !is_background, work();
  captured->push_back(work);
  return 0;
}

int cuStreamCreate(char** stream, unsigned) { return *stream = new char, 0; }
int cuStreamDestroy_v2(char* stream) { return delete stream, 0; }
int cuStreamWaitEvent(void*, Event* event, unsigned) { return !event; }
int cuStreamIsCapturing(void* stream, int* state) { return *state = capturing || (captured && stream == captured_stream), 0; }

int cuStreamBeginCapture_v2(void* stream, int) {
  if (captured || !stream) return 1;
  ++emulator_counts.captures;
  captured_stream = stream;
  captured = new Graph;
  return 0;
}

int cuStreamGetCaptureInfo_v3(void*, int* state, void*, void*, size_t** nodes, void*, size_t* count) {
  *state = captured != nullptr;
  last_node = captured ? captured->size() : 0;
  *nodes = &last_node;
  *count = last_node != 0;
  return 0;
}

int cuStreamEndCapture(void*, Graph** graph) {
  *graph = captured;
  captured = nullptr;
  return !*graph;
}

int cuGraphInstantiateWithFlags(Graph** copy, Graph* graph, unsigned long long) { return ++emulator_counts.graphs, *copy = new Graph(*graph), 0; }
int cuGraphDestroy(Graph* graph) { return delete graph, 0; }
int cuGraphExecDestroy(Graph* graph) { return --emulator_counts.graphs, delete graph, 0; }

int cuGraphLaunch(Graph* graph, void*) {
  ++emulator_counts.replays;
  for (const Work& work : *graph) {
    if (const int status = work()) return status;
  }
  return 0;
}

int cuLaunchHostFunc(void* stream, void (*function)(void*), void* item) { return enqueue(stream, [=] { return function(item), 0; }); }

int cuEventCreate(Event** event, unsigned flags) { return is_background |= flags & 1, *event = new Event, 0; }
int cuEventDestroy_v2(Event* event) { return delete event, 0; }
int cuEventRecord(Event* event, void* stream) {
  const Work work = [=] { return *event = milliseconds_spent, 0; };
  return captured && stream == captured_stream ? enqueue(stream, work) : work();
}
int cuEventQuery(Event* event) { return !event; }
int cuEventSynchronize(Event* event) { return !event; }
int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return *milliseconds = *end - *start + (disturbed_timings ? 100 * disturbed_timings-- : 0), 0;
}
}

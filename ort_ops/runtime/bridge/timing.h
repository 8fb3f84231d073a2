// Times the algorithms of NVIDIA's libraries for calls that recur, on a thread, a stream and memory of its own.

#pragma once

#include "gpu.h"

enum { MOST_CANDIDATES = 16 };

typedef struct Bench Bench;

// Whether a call that has been made so many times, now on `stream`, is worth timing.
bool recurs(const Gpu* gpu, uint64_t calls, void* stream);

// Has the thread call `job` on a copy of `item`, with the device's context current. False if too many jobs wait.
// A job whose timings other work disturbed is called again later.
bool time_later(const Gpu* gpu, void (*job)(Bench*, const void* item), const void* item, size_t size_bytes);

// For a job, once: device memory that lasts until it returns, and holds small floats. Null if that is too much to take.
void* bench_memory(Bench* bench, size_t size_bytes);
void* bench_stream(const Bench* bench);

// For a job: the candidate that is clearly the fastest, or else 0. `queue` puts one of them, which does so many
// `operations`, on a stream, and returns 0 if it could.
int fastest(Bench* bench, int count, double operations, int (*queue)(void* context, int candidate, void* stream), void* context);

// From a call with `true` to one with `false`, every call recurs. The latter waits until each job has been tried.
EXPORT void bridge_warm_libraries(bool begins);

// Ends the thread, for good.
EXPORT void bridge_stop_timing(void);

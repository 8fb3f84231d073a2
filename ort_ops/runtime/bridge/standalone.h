// A compiled library is this runtime, followed by an archive. It answers the bridge's calls in the place of Python.

#pragma once

#include "archive.h"

enum { MESSAGE_BYTES = 2048 };

typedef struct {
  size_t length;
  char text[MESSAGE_BYTES];
} Message;

// Appends as much as fits. Returns false, for a failure to return in turn.
__attribute__((format(printf, 2, 3))) bool say(Message* message, const char* format, ...);

// ---- An archive's code on one device (loading.c). It stays loaded for good.

typedef struct {
  Shelf* shelf;
  Plans plans, refusals;  // With their kernels' handles.
  const Texts* messages;
} LoadedStage;

typedef struct Loaded {
  const Archive* archive;
  Gpu* gpu;
  LoadedStage* stages;
  struct Loaded* next;
} Loaded;

// The CUDA driver, or null if there is no GPU.
void* find_driver(void);
const Loaded* load_on(const Archive* archive, int device, Message* why_not);

// ---- A call that no plan has run (refusals.c)

void run_or_explain(Call* call, const Loaded* loaded, size_t stage, const char* label);

// The plans and kernels of a compiled model, which follow the runtime in its library. docs/format.md gives the layout,
// and compiled/archive.py writes it. All that the reader accepts is safe to interpret.

#pragma once

#include "bridge.h"

enum { ARCHIVE_VERSION = 1 };

// The last bytes of the file. The size is the archive's, and the checksum covers the runtime too.
typedef struct {
  uint64_t size_bytes, checksum, version;
  char magic[8];
} Trailer;

// Of a file beside the library. A large one is only sampled, since reading it all would slow every start.
enum { SAMPLES = 256, SAMPLE_BYTES = 64 << 10 };
typedef struct {
  uint64_t size_bytes, checksum;
} Fingerprint;

typedef struct {
  size_t count;
  const int64_t* words;
} Numbers;

// A run of plans, which lie one after another.
typedef struct {
  size_t count, size_bytes;
  const Plan* first;
} Plans;

typedef struct {
  size_t count;
  const char** texts;
} Texts;

typedef struct {
  size_t output_count;
  const char* takes;  // Its inputs, in words.
  Plans as_described;
} StoredStage;

// The operator of one of the model's nodes. Only an engine has a table. Any other has one stage.
typedef struct {
  const char* name;
  Numbers input_kinds, output_types, stages, table;
  Texts labels;  // What a message calls each stage.
} StoredOperator;

typedef struct {
  size_t specialised;
  Plans plans, refusals;
  Texts messages;  // One for each refusal.
} StoredShelf;

// The code for one kind of card. A plan's LAUNCH names a kernel by its place here.
typedef struct {
  int architecture;
  bool is_ptx;
  size_t shared_bytes;
  Texts names, images;
  StoredShelf* shelves;  // One for each stage.
} StoredCard;

typedef struct {
  const char* domain;
  Fingerprint model, weights;
  int cuda_version;
  size_t stage_count, operator_count, card_count;
  StoredStage* stages;
  StoredOperator* operators;
  StoredCard* cards;
  void* blocks;  // All that was allocated.
} Archive;

static inline const Plan* next_plan(const Plan* plan) { return (const Plan*)(plan->words + plan->length); }

// CRC-32, as zlib's. It starts from 0.
uint32_t checksum(uint32_t so_far, const void* data, size_t size_bytes);

// These return null, or else what is wrong. The archive points into `words`, and must be closed in either case.
const char* check_trailer(const Trailer* trailer, size_t file_bytes);
const char* read_archive(Archive* archive, const int64_t* words, size_t count);
void close_archive(Archive* archive);

// Reads an archive, and checks each plan in it.

#include "archive.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_OUTPUTS = 4096, MOST_RANK = 32, MOST_DECLARED_INPUTS = 64, MOST_INPUT_KIND = 6, MOST_TYPE = 255 };

static uint32_t remainders[8][256];

__attribute__((constructor)) static void fill_remainders(void) {
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t rest = byte;
    for (int bit = 0; bit < 64; ++bit) {
      rest = rest >> 1 ^ (rest & 1 ? 0xedb88320 : 0);
      if (bit % 8 == 7) remainders[bit / 8][byte] = rest;
    }
  }
}

uint32_t checksum(uint32_t so_far, const void* data, size_t size_bytes) {
  const uint8_t* bytes = data;
  uint32_t rest = ~so_far;
  for (; size_bytes >= 8; bytes += 8, size_bytes -= 8) {
    uint64_t word;
    memcpy(&word, bytes, 8);
    word ^= rest;
    rest = 0;
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n) rest ^= remainders[7 - n][word >> 8 * n & 0xff];
  }
  while (size_bytes--) rest = rest >> 8 ^ remainders[0][(rest ^ *bytes++) & 0xff];
  return ~rest;
}

const char* check_trailer(const Trailer* trailer, size_t file_bytes) {
  if (memcmp(trailer->magic, "ort_ops", sizeof trailer->magic)) return "it holds no compiled model, so it was cut off or stripped, or works from Python only: call ort_ops.register";
  if (trailer->version > ARCHIVE_VERSION) return "its format is newer than the runtime that this process has loaded";
  if (trailer->version < ARCHIVE_VERSION) return "its format is older than the runtime that this process has loaded";
  const bool fits = trailer->size_bytes % 8 == 0 && trailer->size_bytes <= file_bytes - sizeof(Trailer);
  return fits ? NULL : "it is damaged";
}

// After the first fault, every read gives zero or nothing, so the callers need no checks of their own.
typedef struct {
  const int64_t *at, *end;
  Archive* archive;
  const char* fault;
} Reader;

static bool expect(Reader* reader, bool holds, const char* fault) {
  if (!holds && !reader->fault) reader->fault = fault;
  return !reader->fault;
}

static const int64_t* take(Reader* reader, size_t count) {
  if (!expect(reader, count <= (size_t)(reader->end - reader->at), "it ends early")) return NULL;
  return (reader->at += count) - count;
}

static size_t number(Reader* reader, uint64_t most) {
  const int64_t* word = take(reader, 1);
  return word && expect(reader, (uint64_t)*word <= most, "a number in it is out of range") ? *word : 0;
}

// Of things that each take a word or more.
static size_t count_of(Reader* reader) { return number(reader, reader->end - reader->at); }

static void* zeroed(Reader* reader, size_t* count, size_t size_bytes) {
  void** block = calloc(1, sizeof(void*) + *count * size_bytes);
  if (!block) return *count = expect(reader, false, "there is no memory for it"), NULL;
  *block = reader->archive->blocks;
  reader->archive->blocks = block;
  return block + 1;
}

static const char* text(Reader* reader) {
  const size_t size_bytes = number(reader, INT32_MAX);
  const char* bytes = (const char*)take(reader, size_bytes / 8 + 1);
  return bytes && expect(reader, !bytes[size_bytes], "a text in it has no end") ? bytes : "";
}

static Texts texts(Reader* reader) {
  Texts list = {count_of(reader)};
  list.texts = zeroed(reader, &list.count, sizeof(char*));
  for (size_t n = 0; n < list.count; ++n) list.texts[n] = text(reader);
  return list;
}

static Numbers numbers(Reader* reader, uint64_t most) {
  const size_t count = count_of(reader);
  const int64_t* first = reader->at;
  for (size_t n = 0; n < count; ++n) number(reader, most);
  return (Numbers){reader->fault ? 0 : count, first};
}

static Fingerprint fingerprint(Reader* reader) {
  const uint64_t size_bytes = number(reader, INT64_MAX);
  return (Fingerprint){size_bytes, number(reader, UINT32_MAX)};
}

typedef struct {
  size_t outputs, kernels;
  bool refuses;
} Bounds;

static bool gives_a_value(int64_t code) { return code < EXPECT_EQUAL || code == OUTPUT || code == SCRATCH || code == MAILBOX || code == MAIL; }

// `earlier` are the instructions that set the registers, and the operands are known to be among them.
static bool is_sound(const int64_t* at, const int64_t* const* earlier, Bounds bounds, bool has_mailbox) {
  const uint64_t literal = at[1], count = at[2];
  switch (at[0]) {
    case CONSTANT:
    case WORD:
    case MAILBOX: return count == 0;
    case WAIT: return count == 0 && has_mailbox;
    case LOG2_CEILING:
    case POWER_OF_TWO:
    case SCRATCH: return count == 1;
    case RECIPROCAL: return count == 2 && earlier[at[4]][0] == CONSTANT && (earlier[at[4]][1] == 32 || earlier[at[4]][1] == 64);
    case OUTPUT: return literal < bounds.outputs && count <= MOST_RANK;
    case MAIL: return count == 0 && literal < 2 && has_mailbox;
    case LAUNCH: return literal < bounds.kernels && count > 3;
    case CALL: return literal < ROUTINES && (literal != COPY || count == 3);
    case REFUSE: return bounds.refuses;
  }
  return at[0] >= ADD && at[0] <= EXPECT_NOT_LESS && count == 2;
}

static void check_plan(Reader* reader, Bounds bounds) {
  const size_t length = count_of(reader), registers = number(reader, length / 3);
  const int64_t* at = take(reader, length);
  const int64_t** earlier = malloc(registers * sizeof(int64_t*) + 1);
  bool sound = expect(reader, earlier, "there is no memory for it"), has_mailbox = false;
  size_t done = 0;
  for (; sound && at < reader->at; at += 3 + at[2]) {
    sound = done < registers && reader->at - at >= 3 && (uint64_t)at[2] <= (uint64_t)(reader->at - at - 3) && at[2] <= MAX_OPERANDS;
    for (int64_t n = 0; sound && n < at[2]; ++n) sound = (uint64_t)at[3 + n] < done && gives_a_value(earlier[at[3 + n]][0]);
    if (!(sound = sound && is_sound(at, earlier, bounds, has_mailbox))) break;
    has_mailbox |= at[0] == MAILBOX;
    earlier[done++] = at;
  }
  expect(reader, sound && done == registers, "a plan in it is not valid");
  free(earlier);
}

static Plans plans(Reader* reader, Bounds bounds) {
  const size_t count = count_of(reader);
  const int64_t* first = reader->at;
  for (size_t n = 0; n < count && !reader->fault; ++n) check_plan(reader, bounds);
  return (Plans){count, (reader->at - first) * sizeof(int64_t), (const Plan*)first};
}

static void read_stage(Reader* reader, StoredStage* stage) {
  stage->output_count = number(reader, MOST_OUTPUTS);
  stage->takes = text(reader);
  stage->as_described = plans(reader, (Bounds){0});
  expect(reader, stage->as_described.count == 1, "a stage in it is not valid");
}

static void read_operator(Reader* reader, StoredOperator* operator) {
  const Archive* archive = reader->archive;
  operator->name = text(reader);
  operator->input_kinds = numbers(reader, MOST_INPUT_KIND);
  operator->output_types = numbers(reader, MOST_TYPE);
  operator->stages = numbers(reader, archive->stage_count - 1);
  operator->labels = texts(reader);
  operator->table = numbers(reader, UINT64_MAX);
  const Numbers stages = operator->stages;
  const char* fault = "an operator in it is not valid";
  if (!expect(reader, operator->input_kinds.count - 1 < MOST_DECLARED_INPUTS && archive->stage_count && stages.count == operator->labels.count, fault)) return;
  if (operator->table.count) return;  // The engine checks it.
  expect(reader, stages.count == 1 && archive->stages[stages.words[0]].output_count == operator->output_types.count, fault);
}

static void read_card(Reader* reader, StoredCard* card) {
  const Archive* archive = reader->archive;
  card->architecture = number(reader, INT16_MAX);
  card->is_ptx = number(reader, 1);
  card->shared_bytes = number(reader, INT32_MAX);
  card->names = texts(reader);
  card->images = texts(reader);
  size_t count = expect(reader, card->names.count == card->images.count, "a kernel in it has no code") ? archive->stage_count : 0;
  card->shelves = zeroed(reader, &count, sizeof(StoredShelf));
  for (size_t n = 0; n < count && !reader->fault; ++n) {
    StoredShelf* shelf = &card->shelves[n];
    shelf->plans = plans(reader, (Bounds){archive->stages[n].output_count, card->names.count, false});
    shelf->specialised = number(reader, shelf->plans.count);
    shelf->refusals = plans(reader, (Bounds){archive->stages[n].output_count, card->names.count, true});
    shelf->messages = texts(reader);
    expect(reader, shelf->messages.count == shelf->refusals.count, "a refusal in it has no message");
  }
}

const char* read_archive(Archive* archive, const int64_t* words, size_t count) {
  Reader whole = {words, words + count, archive}, *reader = &whole;
  *archive = (Archive){0};
  archive->domain = text(reader);
  archive->model = fingerprint(reader);
  archive->weights = fingerprint(reader);
  archive->cuda_version = number(reader, INT32_MAX);
#define READ_EACH(list, list_count, read)                                        \
  archive->list_count = count_of(reader);                                        \
  archive->list = zeroed(reader, &archive->list_count, sizeof *archive->list); \
  for (size_t n = 0; n < archive->list_count && !reader->fault; ++n) read(reader, &archive->list[n]);
  READ_EACH(stages, stage_count, read_stage)
  READ_EACH(operators, operator_count, read_operator)
  READ_EACH(cards, card_count, read_card)
  expect(reader, reader->at == reader->end, "it goes on after its end");
  return reader->fault;
}

void close_archive(Archive* archive) {
  for (void **block = archive->blocks, **next; block; block = next) {
    next = *block;
    free(block);
  }
  archive->blocks = NULL;
}

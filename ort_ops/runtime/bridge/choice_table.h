// The table in which a routine keeps its choices. Each file that includes this gets its own. That file first defines
// SETS, Problem, and a Choice that has a `problem` and a `last_used`.

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { WAYS = 8 };

// The size is a multiple of 8.
static inline uint32_t hash_of(const void* problem, size_t size_bytes) {
  uint64_t word, hash = 0;
  for (size_t at = 0; at < size_bytes; at += sizeof word) {
    __builtin_memcpy(&word, (const char*)problem + at, sizeof word);
    hash = (hash ^ hash >> 32 ^ word) * 0x9e3779b97f4a7c15;
  }
  return hash >> 32;
}

static Choice choices[SETS][WAYS];
static uint64_t now;
static pthread_mutex_t choosing = PTHREAD_MUTEX_INITIALIZER;

// The problem's entry, or else the one that it may replace. The caller holds `choosing`.
static Choice* place_of(const Problem* problem, bool* found) {
  Choice *set = choices[hash_of(problem, sizeof(Problem)) % SETS], *oldest = set;
  for (Choice* each = set; each < set + WAYS; ++each) {
    if ((*found = !memcmp(&each->problem, problem, sizeof(Problem)))) return each;
    if (each->last_used < oldest->last_used) oldest = each;
  }
  return oldest;
}

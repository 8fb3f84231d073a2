// Replays a plan, without the GIL.

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "bridge.h"

enum { STACK_REGISTERS = 2048 };

static int64_t log2_ceiling(int64_t count) { return count > 1 ? 64 - __builtin_clzll(count - 1) : 0; }

// As in indexmap/sizes.py, where integers do not overflow: here an overflow fails the plan.
// A new size runs thousands of these before its first launch, and a call would add half to their time.
__attribute__((always_inline)) inline bool compute(int64_t code, int64_t a, int64_t b, int64_t* result) {
  switch (code) {
    case ADD: return !__builtin_add_overflow(a, b, result);
    case SUBTRACT: return !__builtin_sub_overflow(a, b, result);
    case MULTIPLY: return !__builtin_mul_overflow(a, b, result);
    case DIVIDE:
    case MODULO: {
      if (b == 0 || (a == INT64_MIN && b == -1)) return false;
      const int64_t rest = a % b, borrow = rest != 0 && (rest < 0) != (b < 0);
      *result = code == DIVIDE ? a / b - borrow : rest + borrow * b;
      return true;
    }
    case MINIMUM: *result = a < b ? a : b; return true;
    case MAXIMUM: *result = a > b ? a : b; return true;
    case LOG2_CEILING: *result = log2_ceiling(a); return a > 0;
    case POWER_OF_TWO: *result = (int64_t)((uint64_t)1 << (a & 63)); return a >= 0 && a < 63;
    case RECIPROCAL:
      if (a <= 0) return false;
      *result = (int64_t)(uint64_t)((((unsigned __int128)1 << (b - 1 + log2_ceiling(a))) + (a - 1)) / a);
      return true;
    case EXPECT_EQUAL: return a == b;
    case EXPECT_UNEQUAL: return a != b;
    case EXPECT_LESS: return a < b;
    case EXPECT_NOT_LESS: return a >= b;
  }
  return false;
}

static volatile int64_t* mailbox_at(const Gpu* gpu, int slot) { return (int64_t*)(gpu->mailboxes + slot * MAILBOX_BYTES); }

// Returns the mailbox's address, or -1.
static int64_t open_mailbox(const Call* call, int* slot) {
  Gpu* gpu = call->node->gpu;
  for (int candidate = 0; *slot < 0; ++candidate) {
    if (candidate == MAILBOXES) return -1;
    if (!atomic_flag_test_and_set(&gpu->mailbox_taken[candidate])) *slot = candidate;
  }
  mailbox_at(gpu, *slot)[0] = mailbox_at(gpu, *slot)[1] = 0;
  return (int64_t)mailbox_at(gpu, *slot);
}

// Mail is seen some microseconds before the driver sees its kernel end. Long work and faults are left to the driver.
static bool mail_comes(const volatile int64_t* mailbox) {
  enum { PATIENCE_NANOSECONDS = 1000000 };
  struct timespec start, now;
  clock_gettime(CLOCK_MONOTONIC, &start);
  while (!*mailbox) {
    clock_gettime(CLOCK_MONOTONIC, &now);
    if ((now.tv_sec - start.tv_sec) * 1000000000 + now.tv_nsec - start.tv_nsec > PATIENCE_NANOSECONDS) return false;
  }
  return true;
}

// As on a tape, a kernel may overlap the one in front. `follows_kernel` says that this replay queued that one.
static bool act(Call* call, const int64_t* instruction, const int64_t* registers, int64_t* result, int* slot, bool* follows_kernel) {
  Gpu* gpu = call->node->gpu;
  const int64_t literal = instruction[1], count = instruction[2];
  if (count > MAX_OPERANDS) return false;
  int64_t operands[count + 1];
  for (int64_t n = 0; n < count; ++n) operands[n] = registers[instruction[3 + n]];
  switch (instruction[0]) {
    case OUTPUT: return (*result = bridge_output(call, literal, operands, count)) != -1;
    case SCRATCH: return (*result = bridge_scratch(call, operands[0])) != -1;
    case MAILBOX: return !is_taped(call) && (*result = open_mailbox(call, slot)) != -1;
    case WAIT: return !is_taped(call) && ((literal && mail_comes(mailbox_at(gpu, *slot))) || !gpu->cuStreamSynchronize(call->stream));
    case MAIL: *result = mailbox_at(gpu, *slot)[literal]; return true;
    case REFUSE: {
      int64_t* shown = more_words(call, count);
      return shown && memcpy(shown, operands, count * sizeof(int64_t));
    }
    case CALL:
      if (literal == COPY && is_needless_copy(operands)) return true;
      *follows_kernel = false;
      return is_taped(call) ? tape_launch(call, instruction, operands) : !bridge_call(gpu, literal, operands, count, call->stream);
    case LAUNCH: {
      if (operands[0] == 0 || operands[0] > INT32_MAX) return operands[0] == 0;
      const bool overlaps = *follows_kernel;
      *follows_kernel = true;
      return is_taped(call) ? tape_launch(call, instruction, operands) : !launch_kernel(gpu, (void*)literal, operands, call->stream, overlaps);
    }
  }
  return false;
}

bool replay(const Plan* plan, Call* call, int* slot) {
  int64_t on_stack[STACK_REGISTERS];
  int64_t* registers = plan->registers <= STACK_REGISTERS ? on_stack : malloc(plan->registers * sizeof(int64_t));
  int64_t* result = registers;
  bool fits = registers != NULL, follows_kernel = false;
  for (const int64_t* at = plan->words; fits && at < plan->words + plan->length; at += 3 + at[2], ++result) {
    if (at[0] == CONSTANT) *result = at[1];
    else if (at[0] == WORD) *result = (fits = (size_t)at[1] < call->length) ? call->words[at[1]] : 0;
    else if (at[0] < OUTPUT) fits = compute(at[0], registers[at[3]], registers[at[2 + at[2]]], result);
    else fits = act(call, at, registers, result, slot, &follows_kernel);
  }
  if (!fits && is_taped(call)) rewind_tape(call);
  if (registers != on_stack) free(registers);
  return fits;
}

void close_mailbox(const Call* call, int slot, bool done) {
  if (slot < 0) return;
  if (!done) call->node->gpu->cuStreamSynchronize(call->stream);  // A queued kernel may yet write to it.
  atomic_flag_clear(&call->node->gpu->mailbox_taken[slot]);
}

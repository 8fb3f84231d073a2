// Says why no plan ran a call, where there is no Python to ask. plan/complete.py makes the refusals.

#include <inttypes.h>
#include <string.h>

#include "standalone.h"

enum { MOST_SHOWN_WORDS = 8 };
static const char HOLE[] = "\1";

static void say_numbers(Message* message, const int64_t* numbers, size_t count) {
  for (size_t n = 0; n < count; ++n) say(message, "%s%" PRId64, n ? ", " : "", numbers[n]);
}

static void say_inputs(Message* message, const Call* call) {
  static const char* const types[] = {"", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16", "float64",
                                      "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"};
  for (const Extent* input = call->inputs; input < call->inputs + call->input_count; ++input) {
    const int64_t *words = call->words + input->start, type = words[1], rank = words[2];
    say(message, "%s%s[", input == call->inputs ? "" : ", ", (size_t)type < sizeof types / sizeof *types ? types[type] : "unknown");
    say_numbers(message, words + 3, rank);
    say(message, "]");
    const size_t count = rank ? words[3] : 1;
    if (words[0] != HOST || rank > 1 || count > MOST_SHOWN_WORDS || element_size(type) >= 0) continue;
    say(message, " = (");
    say_numbers(message, words + 4 + rank, count);
    say(message, ")");
  }
}

// REFUSE leaves its operands behind the signature.
static bool say_refusal(Message* message, Call* call, const LoadedStage* stage, int* slot) {
  const size_t length = call->length;
  const Plan* plan = stage->refusals.first;
  size_t number = 0;
  for (; number < stage->refusals.count && !replay(plan, call, slot); ++number, plan = next_plan(plan)) call->length = length;
  const char* whole = number < stage->refusals.count ? stage->messages->texts[number] : "";
  size_t place = length;
  for (const char* text = whole; *text;) {
    const size_t plain = strcspn(text, HOLE);
    say(message, "%.*s", (int)plain, text);
    text += plain;
    if (*text && place < call->length) say_numbers(message, call->words + place++, 1);
    text += *text != 0;
  }
  call->length = length;
  return *whole;
}

static bool waits(const Plan* plan) {
  const int64_t *at = plan->words, *end = at + plan->length;
  while (at < end && at[0] != WAIT) at += 3 + at[2];
  return at < end;
}

// Returns whether the input is at fault.
static bool explain(Message* message, Call* call, const Loaded* loaded, size_t number, int* slot) {
  const StoredStage* stored = &loaded->archive->stages[number];
  if (!replay(stored->as_described.first, call, slot)) {
    say(message, "its inputs are ");
    say_inputs(message, call);
    return !say(message, ", but it was compiled for %s.", stored->takes);
  }
  if (say_refusal(message, call, &loaded->stages[number], slot)) return true;
  say(message, "it did not run on ");
  say_inputs(message, call);
  return say(message, ". The GPU is out of memory, an output is bound to a buffer of another shape, or a CUDA call failed.");
}

void run_or_explain(Call* call, const Loaded* loaded, size_t number, const char* label) {
  const Plans plans = loaded->stages[number].plans;
  Message message = {0};
  say(&message, "%s: ", label);
  int slot = -1, capturing = 0;
  loaded->gpu->cuStreamIsCapturing(call->stream, &capturing);
  // The bridge leaves the caller's own capture to Python, which must keep the kernels loaded. Here they all stay.
  const Plan* plan = plans.first;
  for (size_t n = 0; capturing && n < plans.count; ++n, plan = next_plan(plan)) {
    if (waits(plan)) {
      say(&message, "it must wait for the GPU, which cannot be captured in a CUDA graph. Turn enable_cuda_graph off.");
      return bridge_finish(call, message.text, true);
    }
    if (replay(plan, call, &slot)) return bridge_finish(call, NULL, false);
  }
  const bool is_bad_input = explain(&message, call, loaded, number, &slot);
  close_mailbox(call, slot, false);
  bridge_finish(call, message.text, is_bad_input);
}

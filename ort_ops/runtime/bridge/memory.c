// The memory of a call. Kernels may take each tensor to be aligned, and each output to lie apart from the inputs.
// A caller's bindings need not be so, as when a state is updated in place, and then scratch memory stands in.

#include <stdlib.h>
#include <string.h>

#include "bridge.h"

static bool copy(const Call* call, int64_t to, int64_t from, size_t size_bytes) {
  const Gpu* gpu = call->node->gpu;
  return gpu ? !gpu->cuMemcpyAsync(to, from, size_bytes, call->stream) : !!memcpy((void*)to, (void*)from, size_bytes);
}

// Memory that is tied to the stream can be given back as soon as the kernels that use it are queued.
int64_t allocate(const Call* call, size_t size_bytes) {
  OrtAllocator* allocator = call->node->allocator;
  void* data = NULL;
  // Without a stream, older releases of ORT crash in the first.
  OrtStatus* status = call->stream ? ort.KernelContext_GetScratchBuffer(call->context, allocator->Info(allocator), size_bytes, &data)
                                   : ort.AllocatorAlloc(allocator, size_bytes, &data);
  return ok(status) && data ? (int64_t)data : -1;
}

static Scratch* borrow(Call* call, size_t size_bytes) {
  Scratch* grown = realloc(call->scratch, (call->scratch_count + 1) * sizeof(Scratch));
  if (!grown) return NULL;
  call->scratch = grown;
  grown[call->scratch_count] = (Scratch){.address = allocate(call, size_bytes), .size_bytes = size_bytes};
  return grown[call->scratch_count].address == -1 ? NULL : &grown[call->scratch_count++];
}

EXPORT int64_t bridge_scratch(Call* call, size_t size_bytes) {
  if (is_taped(call)) return tape_scratch(call, size_bytes);
  const Scratch* scratch = borrow(call, size_bytes);
  return scratch ? scratch->address : -1;
}

static bool overlaps_input(const Call* call, int64_t address, size_t size_bytes) {
  for (const Extent* input = call->inputs; input < call->inputs + call->input_count; ++input) {
    const int64_t start = call->words[input->place];
    if (input->size_bytes && address < start + (int64_t)input->size_bytes && start < address + (int64_t)size_bytes) return true;
  }
  return false;
}

EXPORT int64_t bridge_output(Call* call, size_t position, const int64_t* sizes, size_t rank) {
  if (call->walk) return stage_output(call, position, sizes, rank);
  OrtValue* value = NULL;
  void* data = NULL;
  if (!ok(ort.KernelContext_GetOutput(call->context, position, sizes, rank, &value)) || !value) return -1;
  if (!ok(ort.GetTensorMutableData(value, &data))) return -1;
  const int64_t address = (int64_t)data, skew = call->node->gpu ? address % ALIGNMENT : 0;
  size_t size_bytes = position < call->node->output_count ? abs(element_size(call->node->output_types[position])) : 0;
  for (size_t axis = 0; axis < rank; ++axis) size_bytes *= sizes[axis];
  if (!size_bytes || !(skew || overlaps_input(call, address, size_bytes))) return address - skew;
  // A plan that does not fit may have asked for this output already.
  for (size_t n = 0; n < call->scratch_count; ++n) {
    if (call->scratch[n].output == address && call->scratch[n].size_bytes == size_bytes) return call->scratch[n].address;
  }
  Scratch* stand_in = borrow(call, size_bytes);
  if (!stand_in) return -1;
  stand_in->output = address;
  return stand_in->address;
}

bool align_input(Call* call, const Extent* input) {
  const int64_t address = call->words[input->place];
  if (address % ALIGNMENT == 0) return true;
  call->words[input->place] = input->size_bytes ? bridge_scratch(call, input->size_bytes) : 0;
  return !input->size_bytes || (call->words[input->place] != -1 && copy(call, call->words[input->place], address, input->size_bytes));
}

bool return_scratch(Call* call, bool worked) {
  bool copied = true;
  for (const Scratch* each = call->scratch; each < call->scratch + call->scratch_count; ++each) {
    if (worked && each->output) copied &= copy(call, each->output, each->address, each->size_bytes);
    call->node->allocator->Free(call->node->allocator, (void*)each->address);
  }
  free(call->scratch);
  call->scratch = NULL;
  call->scratch_count = 0;
  return copied;
}

// Damages an archive in many ways. Each one that the reader accepts is loaded and run, on an ONNX Runtime and a driver
// that do nothing. Usage: fuzz CONTENT FIRST_SEED END_SEED. Every input is float32[rows, 8].

#include "standalone.c"

enum { FLOAT32 = 1, MOST_OPERATORS = 64 };

static uint64_t state;
static uint64_t below(uint64_t bound) { return (state = mixed(state, 1) + 1, state >> 20) % bound; }

// ---- The driver

static int succeed(void) { return 0; }
static int fail(void) { return 1; }
static int give_one(int* value) { return *value = 1, 0; }
static int give_version(int* value) { return *value = 99000, 0; }
static int give_attribute(int* value, int attribute) { return *value = attribute == 75 ? 9 : attribute == 76 ? 0 : 227 << 10, 0; }
static int give_mailboxes(void** address) {
  static char mailboxes[MAILBOXES * MAILBOX_BYTES];
  return *address = mailboxes, 0;
}

void* fake_dlopen(const char* name, int mode) { return strstr(name, "libcuda.") ? &state : NULL; }
void* fake_dlsym(void* handle, const char* name) {
  if (!strncmp(name, "cublas", 6) || !strncmp(name, "cudnn", 5)) return NULL;
  if (!strcmp(name, "cuDeviceGetCount") || !strcmp(name, "cuFuncGetAttribute")) return give_one;
  if (!strcmp(name, "cuDriverGetVersion")) return give_version;
  if (!strcmp(name, "cuDeviceGetAttribute")) return give_attribute;
  if (!strcmp(name, "cuMemHostAlloc")) return give_mailboxes;
  return strncmp(name, "cuStreamBeginCapture", 20) ? (void*)succeed : fail;
}

// ---- ONNX Runtime. Its model is the undamaged one: a node's info and its context are that operator.

static const OrtCustomOp* defined[MOST_OPERATORS];
static size_t defined_count;
static struct Tensor { int64_t type, rows; _Alignas(16) float elements[8 * 8]; } tensors[32];

static const void* describe(const OrtAllocator* allocator) { return allocator; }
static OrtAllocator allocator = {.version = 99, .Free = (void*)succeed, .Info = describe};

static size_t inputs_of(const StoredOperator* node) { return node->input_kinds.count - 1 + (node->table.count ? node->table.words[2] : 1); }
static void* make_status(int code, const char* text) { return (void*)(1 + strlen(text)); }
static void* make_domain(const char* name, void** domain) { return *domain = defined, defined_count = 0, NULL; }
static void* add(void* domain, const OrtCustomOp* op) {
  if (op->GetExecutionProviderType(op)[1] == 'U' && defined_count < MOST_OPERATORS) defined[defined_count++] = op;
  return NULL;
}
static void* count_inputs(const StoredOperator* node, size_t* count) { return *count = inputs_of(node), NULL; }
static void* count_outputs(const StoredOperator* node, size_t* count) { return *count = node->output_types.count, NULL; }
static void* output_type_info(const StoredOperator* node, size_t n, const int64_t** type) { return *type = node->output_types.words + n, NULL; }
static void* same(void* given, void** result) { return *result = given, NULL; }
static void* type_of(const int64_t* tensor, int* type) { return *type = *tensor, NULL; }
static void* rank_of(const void* tensor, size_t* rank) { return *rank = 2, NULL; }
static void* sizes_of(const struct Tensor* tensor, int64_t* sizes) { return sizes[0] = tensor->rows, sizes[1] = 8, NULL; }
static void* address_of(const struct Tensor* tensor, int64_t* address) { return *address = (int64_t)tensor->elements, NULL; }
static void* get_allocator(const void* info, int kind, OrtAllocator** result) { return *result = &allocator, NULL; }
static void* get_scratch(const void* context, const void* info, size_t size_bytes, int64_t* address) { return *address = (int64_t)1 << 40, NULL; }
static void* get_stream(const void* context, void** stream) { return *stream = &state, NULL; }
static void* get_input(const StoredOperator* node, size_t n, struct Tensor** tensor) {
  if (n >= inputs_of(node)) return &state;
  return *tensor = n + 1 < node->input_kinds.count ? NULL : &tensors[n], NULL;
}
static void* get_output(const StoredOperator* node, size_t n, const int64_t* sizes, size_t rank, struct Tensor** tensor) {
  size_t count = 1;
  for (size_t axis = 0; axis < rank; ++axis) {
    if (sizes[axis] < 0 || __builtin_mul_overflow(count, sizes[axis], &count) || count >> 40) return &state;
  }
  return *tensor = n < node->output_types.count ? &tensors[24 + n] : NULL, NULL;
}

static void pretend_to_be_ort(void) {
  for (size_t n = 0; n < sizeof ort / sizeof(void*); ++n) ((void**)&ort)[n] = succeed;
#define FAKE(entry, function) ort.entry = (void*)function;
  FAKE(CreateStatus, make_status) FAKE(CreateCustomOpDomain, make_domain) FAKE(CustomOpDomain_Add, add)
  FAKE(KernelInfo_GetInputCount, count_inputs) FAKE(KernelContext_GetInputCount, count_inputs) FAKE(KernelInfo_GetOutputCount, count_outputs)
  FAKE(KernelInfo_GetOutputTypeInfo, output_type_info) FAKE(CastTypeInfoToTensorInfo, same) FAKE(GetTensorTypeAndShape, same)
  FAKE(GetTensorElementType, type_of) FAKE(GetDimensionsCount, rank_of) FAKE(GetDimensions, sizes_of) FAKE(GetTensorMutableData, address_of)
  FAKE(KernelInfoGetAllocator, get_allocator) FAKE(KernelContext_GetScratchBuffer, get_scratch)
  FAKE(KernelContext_GetGPUComputeStream, get_stream) FAKE(KernelContext_GetInput, get_input) FAKE(KernelContext_GetOutput, get_output)
}

// ---- The damage

static size_t worked, failed;

static void run(Compiled* compiled, const Archive* original) {
  if (!define(compiled)) return;
  for (size_t n = 0; n < defined_count && n < original->operator_count; ++n) {
    void *node = &original->operators[n], *kernel;
    if (defined[n]->CreateKernelV2(defined[n], NULL, node, &kernel)) continue;
    for (int call = 0; call < 6; ++call) {
      for (size_t input = 0; input < 24; ++input) tensors[input] = (struct Tensor){FLOAT32, call < 3 || below(2) ? 8 : below(4)};
      ++*(defined[n]->KernelComputeV2(kernel, node) ? &failed : &worked);
    }
    defined[n]->KernelDestroy(kernel);
  }
}

// Most words are machine code, which only the driver reads. So the images are emptied.
static size_t without_images(int64_t* words, size_t count) {
  for (;;) {
    Archive archive;
    if (read_archive(&archive, words, count)) exit(2);
    int64_t* image = NULL;
    for (const StoredCard* card = archive.cards; card < archive.cards + archive.card_count; ++card) {
      for (size_t n = 0; n < card->images.count; ++n) image = card->images.texts[n][0] ? (int64_t*)card->images.texts[n] : image;
    }
    close_archive(&archive);
    if (!image) return count;
    const size_t dropped = image[-1] / 8;
    memmove(image, image + dropped, (words + count - image - dropped) * 8);
    image[-1] = image[0] = 0;
    count -= dropped;
  }
}

int main(int argument_count, char** arguments) {
  static int64_t words[1 << 22];
  const size_t count = without_images(words, fread(words, 8, sizeof words / 8, fopen(arguments[1], "rb")));
  static const int64_t extremes[] = {-1, 0, 1, 4096, INT32_MAX, (int64_t)1 << 32, (int64_t)1 << 61, INT64_MAX, INT64_MIN};
  Archive original;
  read_archive(&original, words, count);
  const size_t head = (const int64_t*)original.cards[0].shelves[0].plans.first - words, first_card = original.card_count > 1 ? (const int64_t*)original.cards[1].names.texts[0] - words : count;
  pretend_to_be_ort();
  start_without_python();
  find_driver();
  size_t refused = 0;
  for (long seed = atol(arguments[2]); seed < atol(arguments[3]); ++seed) {
    state = seed;
    const size_t kept = below(16) ? count : below(count) + 1;
    Compiled* compiled = calloc(1, sizeof(Compiled) + kept * 8);
    memcpy(compiled->words, words, kept * 8);
    // The engines' tables lie in the head, and only the first card runs.
    for (int changes = 1 + below(3); changes--;) {
      int64_t* word = compiled->words + below((size_t[]){head, head, first_card, count}[below(4)]) % kept;
      switch (below(5)) {
        case 0: *word = extremes[below(sizeof extremes / 8)]; break;
        case 1: *word ^= (uint64_t)1 << below(64); break;
        case 2: *word = words[below(count)]; break;
        case 3: *word = below(REFUSE + 2); break;
        default: *word += below(5) - 2;
      }
    }
    if (read_archive(&compiled->archive, compiled->words, kept)) ++refused, close_archive(&compiled->archive), free(compiled);
    else run(compiled, &original);
  }
  printf("%zu %zu %zu\n", refused, worked, failed);
}

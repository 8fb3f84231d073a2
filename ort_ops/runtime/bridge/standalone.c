// Reads the archive at the end of this library's own file, and presents its operators to ONNX Runtime.

#define _GNU_SOURCE
#include "standalone.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char ON_GPU[] = "CUDAExecutionProvider", ON_CPU[] = "CPUExecutionProvider";

typedef struct Compiled Compiled;

// An operator's handle. For a provider that cannot run it, there is one too, so as to say why.
typedef struct {
  const Archive* archive;
  const StoredOperator* operator;
} Definition;

// A node's handle.
typedef struct {
  const Loaded* loaded;
  const StoredOperator* operator;
} Bound;

// Asked for a path that it has loaded before, the loader gives the same library, even if the file there is now another,
// or has moved. So a library may meet several archives, and it presents them all.
struct Compiled {
  Trailer trailer;
  Archive archive;
  void* domain;
  Compiled* next;
  int64_t words[];
};

static Compiled* met;
static pthread_mutex_t meeting = PTHREAD_MUTEX_INITIALIZER;

bool say(Message* message, const char* format, ...) {
  va_list values;
  va_start(values, format);
  const size_t room = MESSAGE_BYTES - message->length, wanted = vsnprintf(message->text + message->length, room, format, values);
  va_end(values);
  message->length += wanted < room ? wanted : room - 1;
  return false;
}

static uint32_t checksum_of_part(uint32_t sum, FILE* file, off_t start, size_t size_bytes) {
  char chunk[1 << 14];
  if (fseeko(file, start, SEEK_SET)) return sum;
  for (size_t got; (got = fread(chunk, 1, size_bytes < sizeof chunk ? size_bytes : sizeof chunk, file)); size_bytes -= got) sum = checksum(sum, chunk, got);
  return sum;
}

static const char* read_file(FILE* file, const Archive** found) {
  Trailer trailer = {0};
  if (fseeko(file, -(off_t)sizeof trailer, SEEK_END) || !fread(&trailer, sizeof trailer, 1, file)) return "it cannot be read";
  const off_t file_bytes = ftello(file);
  const char* fault = check_trailer(&trailer, file_bytes);
  if (fault) return fault;
  for (const Compiled* each = met; each; each = each->next) {
    if (!memcmp(&each->trailer, &trailer, sizeof trailer)) return *found = &each->archive, NULL;
  }
  Compiled* compiled = calloc(1, sizeof(Compiled) + trailer.size_bytes);
  if (!compiled) return "there is no memory for it";
  const uint32_t of_runtime = checksum_of_part(0, file, 0, file_bytes - sizeof trailer - trailer.size_bytes);
  const bool is_whole = fread(compiled->words, 1, trailer.size_bytes, file) == trailer.size_bytes &&
                        checksum(of_runtime, compiled->words, trailer.size_bytes) == trailer.checksum;
  if ((fault = is_whole ? read_archive(&compiled->archive, compiled->words, trailer.size_bytes / 8) : "it is damaged")) {
    close_archive(&compiled->archive);
    free(compiled);
    return fault;
  }
  compiled->trailer = trailer;
  compiled->next = met;
  *found = &(met = compiled)->archive;
  return NULL;
}

// A file that is not there passes: a server may keep its libraries apart from its models.
static bool is_as_compiled(const char* library, const char* name, Fingerprint expected) {
  const char* end = strrchr(library, '/');
  char path[strlen(library) + strlen(name) + 1];
  snprintf(path, sizeof path, "%.*s%s", end ? (int)(end + 1 - library) : 0, library, name);
  FILE* file = expected.size_bytes ? fopen(path, "rbe") : NULL;
  if (!file) return true;
  const bool has_size = !fseeko(file, 0, SEEK_END) && (uint64_t)ftello(file) == expected.size_bytes;
  const uint64_t spread = (expected.size_bytes + SAMPLES - 1) / SAMPLES, step = spread > SAMPLE_BYTES ? spread : SAMPLE_BYTES;
  uint32_t sum = 0;
  for (uint64_t start = 0; has_size && start < expected.size_bytes; start += step) sum = checksum_of_part(sum, file, start, SAMPLE_BYTES);
  fclose(file);
  return has_size && sum == expected.checksum;
}

// Another model names another domain, so ONNX Runtime would run its bodies, slowly and without a word.
static const char* check_files_beside(const char* library, const Archive* archive) {
  if (!is_as_compiled(library, "model.onnx", archive->model)) return "the model.onnx beside it is damaged, or is not the one that it was compiled with";
  return is_as_compiled(library, "model.onnx.data", archive->weights) ? NULL : "the weights beside it are damaged, or are another model's";
}

static bool read_own_file(Message* why_not) {
  Dl_info self;
  if (!dladdr(&met, &self)) return say(why_not, "ort_ops cannot find its library's file.");
  const Archive* archive = NULL;
  FILE* file = fopen(self.dli_fname, "rbe");
  const char* fault = file ? read_file(file, &archive) : met ? NULL : "it cannot be read";
  if (file) fclose(file);
  // ONNX Runtime unloads a library with the last options that hold it, but our threads and kernels live on.
  if (archive) dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
  if (archive) fault = check_files_beside(self.dli_fname, archive);
  return !fault || say(why_not, "ort_ops cannot use '%s': %s. Run `ort-ops compile` again, and copy the folder whole.", self.dli_fname, fault);
}

static bool define(Compiled* compiled) {
  const Archive* archive = &compiled->archive;
  Definition* definitions = calloc(archive->operator_count + 1, sizeof(Definition));
  void* domain = definitions ? bridge_domain(archive->domain) : NULL;
  for (size_t n = 0; domain && n < archive->operator_count; ++n) {
    const StoredOperator* operator = &archive->operators[n];
    const size_t inputs = operator->input_kinds.count;
    uint8_t kinds[inputs];
    for (size_t input = 0; input < inputs; ++input) kinds[input] = operator->input_kinds.words[input];
    definitions[n] = (Definition){archive, operator};
    if (!bridge_define(domain, (int64_t)&definitions[n], operator->name, ON_GPU, kinds, inputs, "") ||
        !bridge_define(domain, 0, operator->name, ON_CPU, kinds, inputs, "")) {
      domain = NULL;
    }
  }
  return (compiled->domain = domain);
}

// With no GPU it presents nothing, so that each node runs as its body.
static void attach(Call* call, void* options) {
  Message why_not = {0};
  pthread_mutex_lock(&meeting);
  bool done = read_own_file(&why_not);
  for (Compiled* each = done && find_driver() ? met : NULL; done && each; each = each->next) {
    done = ((each->domain || define(each)) && bridge_attach(options, each->domain)) || say(&why_not, "ONNX Runtime refused the operators of a compiled model.");
  }
  pthread_mutex_unlock(&meeting);
  bridge_finish(call, done ? NULL : why_not.text, false);
}

static bool bind_node(Call* call, const Definition* definition, const OrtKernelInfo* info, int device, Message* why_not) {
  if (!definition) {
    return say(why_not, "This model was compiled for CUDA, but ONNX Runtime gave one of its nodes to the CPU. Put the CUDA execution "
                        "provider first, or load the model without libort_ops.so.");
  }
  const StoredOperator* operator = definition->operator;
  bool fits = call->node->output_count == operator->output_types.count;
  for (size_t n = 0; fits && n < operator->output_types.count; ++n) fits = call->node->output_types[n] == operator->output_types.words[n];
  const Loaded* loaded = load_on(definition->archive, device, why_not);
  if (!loaded) return false;
  Bound* bound = malloc(sizeof(Bound));
  Shelf** shelves = malloc(operator->stages.count * sizeof(Shelf*) + 1);
  if (!bound || !shelves) return free(bound), free(shelves), say(why_not, "ort_ops is out of memory.");
  *bound = (Bound){loaded, operator};
  for (size_t n = 0; n < operator->stages.count; ++n) shelves[n] = loaded->stages[operator->stages.words[n]].shelf;
  const char* graphs = getenv("ORT_OPS_CUDA_GRAPHS");
  const Numbers table = operator->table;
  bridge_adopt(call, (int64_t)bound, loaded->gpu, table.count ? NULL : shelves[0]);
  fits = fits && (!table.count || bridge_engine(call, info, table.words, table.count, shelves, operator->stages.count, !graphs || strcmp(graphs, "0")));
  free(shelves);
  return fits || say(why_not, "The model's %s node is not the one that libort_ops.so was compiled for. Run `ort-ops compile` again.", operator->name);
}

static void create(Call* call, int64_t definition, const OrtKernelInfo* info, int device) {
  for (int64_t destroyed; (destroyed = bridge_collect()) >= 0;) free((Bound*)destroyed);
  Message why_not = {0};
  bridge_finish(call, bind_node(call, (const Definition*)definition, info, device, &why_not) ? NULL : why_not.text, false);
}

static void compute_without_python(Call* call, int64_t handle, size_t part, const int64_t* words, size_t length, void* stream) {
  const Bound* bound = (const Bound*)handle;
  if (call->node->engine) return bridge_finish(call, NULL, false);  // Before a capture, there is no plan to wait for.
  const size_t number = part ? part - 1 : 0;
  run_or_explain(call, bound->loaded, bound->operator->stages.words[number], bound->operator->labels.texts[number]);
}

void start_without_python(void) { bridge_start(attach, create, compute_without_python); }

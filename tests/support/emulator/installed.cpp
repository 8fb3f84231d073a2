// The emulator as a compiled library finds a driver: it takes real cubins and PTX, and runs the same kernels' host builds.
// It is linked against driver.cpp's library, which gives all the other entries.

#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

#include <string>

namespace {

struct Kernel {
  void* built;  // driver.cpp's handle. It is made at the first launch, since most kernels never run.
  std::string name;
  uint64_t hash;
};

template <class... Given> int emulator(const char* entry, Given... given) {
  return ((int (*)(Given...))dlsym(RTLD_NEXT, entry))(given...);
}

}  // namespace

extern "C" {

// For tests to set, and to read.
struct {
  int devices = 1, architecture = 90, shared_bytes = 227 << 10, version = 13990, cubins, ptxs, overlapping;
  void (*build)(uint64_t hash);
} installed;

int cuInit(unsigned) { return 0; }
int cuDeviceGetCount(int* count) { return *count = installed.devices, 0; }
int cuDriverGetVersion(int* version) { return *version = installed.version, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == 75 ? installed.architecture / 10 : attribute == 76 ? installed.architecture % 10 : attribute == 97 ? installed.shared_bytes : 132;
  return 0;
}

// In an archive, an image's size stands in front of it.
int cuModuleLoadData(uint64_t* hash, const uint8_t* image) {
  ++(image[0] == 0x7f ? installed.cubins : installed.ptxs);
  *hash = 0;
  for (uint64_t n = 0; n < ((const uint64_t*)image)[-1]; ++n) *hash += (n + 1) * image[n];
  return 0;
}
int cuModuleGetFunction(Kernel** kernel, uint64_t hash, const char* name) { return *kernel = new Kernel{nullptr, name, hash}, 0; }

int cuLaunchKernelEx(const unsigned* config, Kernel* kernel, void** parameters, void** extra) {
  if (!kernel->built) {
    if (installed.build) installed.build(kernel->hash);
    void* module;
    const std::string path = getenv("EMULATED_KERNELS") + ("/" + std::to_string(kernel->hash));
    if (emulator("cuModuleLoadData", &module, path.c_str()) || emulator("cuModuleGetFunction", &kernel->built, module, kernel->name.c_str())) return 1;
  }
  installed.overlapping += config[12];  // The number of attributes.
  return emulator("cuLaunchKernelEx", config, kernel->built, parameters, extra);
}

struct KernelNode { void *function, *rest[7]; };
int cuGraphExecKernelNodeSetParams_v2(void* graph, void* node, const KernelNode* launch) {
  KernelNode built = *launch;
  built.function = ((Kernel*)launch->function)->built;
  return emulator("cuGraphExecKernelNodeSetParams_v2", graph, node, &built);
}
}

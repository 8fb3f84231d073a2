// A stand-in for cuDNN's graph API, which refuses what the library's manual forbids. It is part of driver.cpp.

#include <algorithm>
#include <set>

extern "C" {
// For tests to read and set. `slow_engines` has a bit for each.
struct {
  std::atomic_long calls, heuristics, plans, descriptors, last_engine, last_steps, slow_engines;
} emulator_convolutions;
}

namespace dnn {

enum { BAD_PARAM = 2000, NOT_SUPPORTED = 3000, FLOAT32 = 0, FLOAT16 = 2, BFLOAT16 = 9, ADD = 0, RELU = 100, KNOB = 14 };
enum Type { HANDLE, DATA_TYPE, BOOLEAN, INT64, FLOAT, POINTER = 6, MODE, HEURISTIC, KNOB_TYPE, NANS, NUMERICAL, FUNCTION = 14, DESCRIPTOR, BEHAVIOUR = 19 };
enum Kind { POINTWISE, SLIDING, ENGINE, SETTINGS, HEURISTICS, PLAN, CHOICE = 7, FORWARD = 10, BACKWARD = 12, STEP, GRAPH = 15, PACK, TENSOR };
// The heuristics answer in this order. The caller must pass over the first three, and the next one too without TF32.
enum Engine { COMPILED, WINOGRAD, GREEDY, TENSOR_CORES, PLAIN, OTHER, ENGINES };

typedef std::vector<int64_t> Words;

// The type of each attribute that a kind of descriptor needs.
const std::map<int, std::map<int, Type>> SCHEMAS = {
    {POINTWISE, {{0, FUNCTION}, {1, DATA_TYPE}, {2, NANS}}},
    {SLIDING, {{100, DATA_TYPE}, {101, MODE}, {102, INT64}, {103, INT64}, {104, INT64}, {105, INT64}, {106, INT64}}},
    {ENGINE, {{1300, DESCRIPTOR}, {1301, INT64}}},
    {SETTINGS, {{300, DESCRIPTOR}, {302, DESCRIPTOR}}},
    {HEURISTICS, {{200, HEURISTIC}, {201, DESCRIPTOR}}},
    {PLAN, {{400, HANDLE}, {401, DESCRIPTOR}}},
    {CHOICE, {{600, KNOB_TYPE}, {601, INT64}}},
    {FORWARD, {{700, FLOAT}, {701, FLOAT}, {702, DESCRIPTOR}, {703, DESCRIPTOR}, {704, DESCRIPTOR}, {705, DESCRIPTOR}}},
    {BACKWARD, {{706, FLOAT}, {707, FLOAT}, {708, DESCRIPTOR}, {709, DESCRIPTOR}, {710, DESCRIPTOR}, {711, DESCRIPTOR}}},
    {STEP, {{750, DESCRIPTOR}, {751, DESCRIPTOR}, {752, DESCRIPTOR}, {753, DESCRIPTOR}}},
    {GRAPH, {{800, HANDLE}, {801, DESCRIPTOR}}},
    {PACK, {{1000, INT64}, {1001, POINTER}, {1003, POINTER}}},
    {TENSOR, {{900, INT64}, {901, DATA_TYPE}, {902, INT64}, {903, INT64}, {906, INT64}, {907, BOOLEAN}}},
};
const std::set<int> OPTIONAL = {2, 752};

// It keeps copies of the descriptors that it is given.
struct Descriptor {
  int kind;
  bool is_final;
  std::map<int, Words> numbers;
  std::map<int, std::vector<Descriptor>> parts;

  int64_t operator[](int name) const { return numbers.at(name).at(0); }
  const Descriptor& operator()(int name) const { return parts.at(name).at(0); }
  const Words& sizes() const { return numbers.at(902); }
};

struct Handle { void* stream; };

size_t width(int type) { return type == BOOLEAN ? 1 : type == HANDLE || type == INT64 || type == POINTER ? 8 : 4; }

// `wide` is the image of the plain convolution, and `narrow` its result.
struct Sum { const Descriptor &sliding, &weight, &wide, &narrow; };
Sum sum_of(const Descriptor& d) { return d.kind == FORWARD ? Sum{d(702), d(703), d(704), d(705)} : Sum{d(708), d(709), d(710), d(711)}; }
const Descriptor& result_of(const Descriptor& d) { return d(d.kind == STEP ? 753 : d.kind == FORWARD ? 705 : 710); }

bool is_channels_last(const Descriptor& tensor) {
  const Words &sizes = tensor.sizes(), &strides = tensor.numbers.at(903);
  if (sizes.size() < 4 || sizes.size() > 5 || strides.size() != sizes.size() || strides[1] != 1) return false;
  int64_t step = sizes[1];
  for (size_t axis = sizes.size() - 1; axis >= 2; step *= sizes[axis--]) {
    if (strides[axis] != step) return false;
  }
  return strides[0] == step && *std::min_element(sizes.begin(), sizes.end()) > 0;
}

bool fits(const Sum& sum) {
  const Words &wide = sum.wide.sizes(), &narrow = sum.narrow.sizes(), &weight = sum.weight.sizes();
  const size_t axes = sum.sliding[106];
  if (wide.size() != axes + 2 || narrow.size() != axes + 2 || weight.size() != axes + 2) return false;
  for (size_t axis = 0; axis < axes; ++axis) {
    const auto given = [&](int name) { return sum.sliding.numbers.at(name).at(axis); };
    const int64_t room = wide[2 + axis] + given(104) + given(105) - (weight[2 + axis] - 1) * given(102) - 1;
    if (std::min({room, given(104), given(105), given(102) - 1, given(103) - 1}) < 0) return false;
    if (narrow[2 + axis] != room / given(103) + 1) return false;
  }
  return wide[0] == narrow[0] && narrow[1] == weight[0] && wide[1] % weight[1] == 0 && weight[0] % (wide[1] / weight[1]) == 0 &&
         sum.sliding[100] == FLOAT32 && sum.sliding[101] == 1;
}

// Each step reads the one before it, and only the last result is stored.
bool is_chain(const std::vector<Descriptor>& steps) {
  for (size_t n = 0; n < steps.size(); ++n) {
    const Descriptor &step = steps[n], &result = result_of(step);
    if ((step.kind == STEP) != (n > 0) || result[907] != (n + 1 < steps.size())) return false;
    if (n && (step(751)[906] != result_of(steps[n - 1])[906] || result.sizes() != step(751).sizes())) return false;
    if (n && step.parts.count(752) != (step(750)[0] == ADD)) return false;
  }
  return !steps.empty();
}

int64_t workspace_of(const Descriptor& plan) { return plan(401)(300)[1301] == GREEDY ? int64_t(1) << 40 : 1024; }

int check(const Descriptor& d) {
  for (const auto& [name, type] : SCHEMAS.at(d.kind)) {
    if (!d.numbers.count(name) && !d.parts.count(name) && !OPTIONAL.count(name)) return BAD_PARAM;
  }
  switch (d.kind) {
    case TENSOR: return is_channels_last(d) ? 0 : BAD_PARAM;
    case FORWARD: return fits(sum_of(d)) && d[700] == pun<int>(1.f) && !d[701] ? 0 : BAD_PARAM;
    case BACKWARD: return fits(sum_of(d)) && d[706] == pun<int>(1.f) && !d[707] ? 0 : BAD_PARAM;
    case GRAPH: return is_chain(d.parts.at(801)) ? 0 : NOT_SUPPORTED;
    case ENGINE: return d[1301] >= 0 && d[1301] < ENGINES ? 0 : NOT_SUPPORTED;
    case SETTINGS: return d(302)[600] == KNOB && d(302)[601] == 2 + d(300)[1301] ? 0 : NOT_SUPPORTED;
    case HEURISTICS: return ++emulator_convolutions.heuristics, 0;
    case PLAN: return ++emulator_convolutions.plans, 0;
    case PACK: return d.numbers.at(1000).size() == d.numbers.at(1001).size() ? 0 : BAD_PARAM;
  }
  return 0;
}

struct Memory {
  const Descriptor& pack;
  int fault = 0;

  static lt::Layout layout(const Descriptor& tensor) { return {tensor[901] == BFLOAT16 ? lt::BFLOAT16 : (int)tensor[901]}; }
  static int64_t count(const Descriptor& tensor) { return tensor.sizes()[0] * tensor.numbers.at(903)[0]; }

  char* at(const Descriptor& tensor) {
    const Words& names = pack.numbers.at(1000);
    const size_t place = std::find(names.begin(), names.end(), tensor[906]) - names.begin();
    char* address = place < names.size() ? (char*)pack.numbers.at(1001)[place] : nullptr;
    if (!lt::in_bounds(address, count(tensor) * lt::bytes(layout(tensor)))) fault = ILLEGAL_ADDRESS;
    if ((size_t)address % tensor[900]) fault = MISALIGNED_ADDRESS;
    return fault ? nullptr : address;
  }

  std::vector<float> read(const Descriptor& tensor, bool tf32 = false) {
    std::vector<float> all(count(tensor));
    const lt::Layout type = layout(tensor);
    if (const char* address = at(tensor)) {
      for (size_t n = 0; n < all.size(); ++n) all[n] = lt::read(type, address + n * lt::bytes(type));
    }
    for (float& x : all) x = tf32 && std::isfinite(x) ? pun<float>((pun<unsigned>(x) + 0x1000) & 0xffffe000) : x;
    return all;
  }
};

std::vector<float> summed(const Descriptor& operation, Memory& memory, bool tf32) {
  const Sum sum = sum_of(operation);
  const bool forward = operation.kind == FORWARD;
  const Words &wide = sum.wide.sizes(), &narrow = sum.narrow.sizes(), &kernel = sum.weight.sizes();
  const auto given = memory.read(forward ? sum.wide : sum.narrow, tf32), weight = memory.read(sum.weight, tf32);
  const auto &dilations = sum.sliding.numbers.at(102), &strides = sum.sliding.numbers.at(103), &pads = sum.sliding.numbers.at(105);
  std::vector<float> sums(Memory::count(result_of(operation)));
  const int64_t depth = kernel[1], filters = kernel[0], taps = weight.size() / filters / depth, together = filters / (wide[1] / depth);
  for (int64_t window = 0; window < Memory::count(sum.narrow) / filters; ++window) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      int64_t pixel = 0, step = 1, w = window, t = tap;
      bool inside = true;
      for (size_t axis = wide.size() - 1; axis >= 2; w /= narrow[axis], t /= kernel[axis], step *= wide[axis--]) {
        const int64_t place = w % narrow[axis] * strides[axis - 2] + t % kernel[axis] * dilations[axis - 2] - pads[axis - 2];
        inside &= place >= 0 && place < wide[axis];
        pixel += place * step;
      }
      for (int64_t filter = 0; inside && filter < filters; ++filter) {
        const int64_t first = (pixel + w * step) * wide[1] + filter / together * depth, other = window * filters + filter;
        const float* factors = &weight[(filter * taps + tap) * depth];
        for (int64_t n = 0; n < depth; ++n) sums[forward ? other : first + n] += given[forward ? first + n : other] * factors[n];
      }
    }
  }
  return sums;
}

int run(const Descriptor& plan, const Descriptor& pack) {
  const int64_t engine = plan(401)(300)[1301];
  const auto& steps = plan(401)(300)(1300).parts.at(801);
  Memory memory{pack};
  auto sums = summed(steps[0], memory, engine == TENSOR_CORES && sum_of(steps[0]).weight[901] == FLOAT32);
  for (auto step = steps.begin() + 1; step < steps.end(); ++step) {
    const auto addend = step->parts.count(752) ? memory.read((*step)(752)) : std::vector<float>();
    for (size_t n = 0; n < sums.size(); ++n) sums[n] = addend.empty() ? (sums[n] < 0 ? 0 : sums[n]) : sums[n] + addend[n % addend.size()];
  }
  const lt::Layout type = Memory::layout(result_of(steps.back()));
  char *result = memory.at(result_of(steps.back())), *workspace = (char*)pack[1003];
  if (memory.fault || !lt::in_bounds(workspace, workspace_of(plan))) return memory.fault ?: ILLEGAL_ADDRESS;
  memset(workspace, 0xa5, workspace_of(plan));
  for (size_t n = 0; n < sums.size(); ++n) lt::write(type, result + n * lt::bytes(type), sums[n]);
  milliseconds_spent += 1 + (emulator_convolutions.slow_engines >> engine & 1);
  return 0;
}

extern "C" {

int cudnnCreate(Handle** handle) { return *handle = new Handle{}, 0; }
int cudnnSetStream(Handle* handle, void* stream) { return handle->stream = stream, 0; }
int cudnnBackendCreateDescriptor(int kind, Descriptor** made) {
  return SCHEMAS.count(kind) ? ++emulator_convolutions.descriptors, *made = new Descriptor{kind}, 0 : NOT_SUPPORTED;
}
int cudnnBackendDestroyDescriptor(Descriptor* made) { return --emulator_convolutions.descriptors, delete made, 0; }

int cudnnBackendFinalize(Descriptor* d) {
  const int status = d->is_final ? BAD_PARAM : check(*d);
  return d->is_final = !status, status;
}

int cudnnBackendSetAttribute(Descriptor* d, int name, int type, int64_t count, const char* values) {
  const auto& schema = SCHEMAS.at(d->kind);
  if (d->is_final || count < 1 || !schema.count(name) || schema.at(name) != type) return BAD_PARAM;
  for (int64_t n = 0; n < count; ++n) {
    if (type != DESCRIPTOR) memcpy(&d->numbers[name].emplace_back(), values + n * width(type), width(type));
    else if (!d->parts[name].emplace_back(*((Descriptor**)values)[n]).is_final) return BAD_PARAM;
  }
  return 0;
}

int cudnnBackendGetAttribute(Descriptor* d, int name, int type, int64_t most, int64_t* count, char* values) {
  Words numbers;
  std::vector<Descriptor> parts;
  if (!d->is_final) return BAD_PARAM;
  if (d->kind == HEURISTICS && name == 202 && type == DESCRIPTOR) {
    for (int64_t n = 0; n < ENGINES; ++n) {
      const Descriptor engine{ENGINE, true, {{1301, {n}}}, {{1300, {(*d)(201)}}}}, knob{CHOICE, true, {{600, {KNOB}}, {601, {2 + n}}}};
      parts.push_back({SETTINGS, true, {}, {{300, {engine}}, {302, {knob}}}});
    }
  } else if (d->kind == ENGINE && name == 1305 && type == BEHAVIOUR) {
    numbers = (*d)[1301] == COMPILED ? Words{3, 0} : Words{3};
  } else if (d->kind == ENGINE && name == 1303 && type == NUMERICAL) {
    numbers = (*d)[1301] == WINOGRAD ? Words{9, 5} : (*d)[1301] == TENSOR_CORES ? Words{9, 0} : Words{9};
  } else if (d->kind == PLAN && name == 402 && type == INT64) {
    numbers = {workspace_of(*d)};
  } else if (SCHEMAS.at(d->kind).count(name) && SCHEMAS.at(d->kind).at(name) == type) {
    type == DESCRIPTOR ? void(parts = d->parts.at(name)) : void(numbers = d->numbers.at(name));
  } else {
    return BAD_PARAM;
  }
  *count = std::min<int64_t>(most, numbers.size() + parts.size());
  for (int64_t n = 0; n < *count; ++n) {
    if (type != DESCRIPTOR) memcpy(values + n * width(type), &numbers[n], width(type));
    else if (((Descriptor**)values)[n]->kind != parts[n].kind) return BAD_PARAM;
    else *((Descriptor**)values)[n] = parts[n];
  }
  return 0;
}

int cudnnBackendExecute(Handle* handle, Descriptor* plan, Descriptor* pack) {
  if (plan->kind != PLAN || pack->kind != PACK || !plan->is_final || !pack->is_final) return BAD_PARAM;
  ++emulator_convolutions.calls;
  emulator_convolutions.last_engine = (*plan)(401)(300)[1301];
  emulator_convolutions.last_steps = (*plan)(401)(300)(1300).parts.at(801).size();
  return enqueue(handle->stream, [plan = *plan, pack = *pack] { return run(plan, pack); });
}
}

}  // namespace dnn

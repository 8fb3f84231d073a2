// Tensor-core instructions and asynchronous copies. It is the end of driver.cpp, whose barriers and checks it uses.

#include <vector>

namespace {


// What a lane shows its warp. A lane is never two instructions ahead of another, so two of these and one barrier do.
struct Offer { float a[4][2], b[2][2]; unsigned row[4]; };
Offer offers[2][MOST_THREADS];

Offer& own_offer() { return offers[warp_barriers[threadIdx.x / 32].round % 2][threadIdx.x]; }

const Offer* offers_of_warp() {
  const Offer* all = &own_offer() - threadIdx.x % 32;
  wait(warp_barriers[threadIdx.x / 32], 32);
  return all;
}

float from_float16(unsigned bits) {
  const float magnitude = (bits & 0x7c00) == 0x7c00 ? bits & 0x3ff ? NAN : INFINITY : pun<float>((bits & 0x7fff) << 13) * 0x1p112f;
  return bits & 0x8000 ? -magnitude : magnitude;
}

void decode(MmaType type, unsigned bits, float* pair) {
  pair[0] = type == FLOAT16 ? from_float16(bits) : pun<float>(type == BFLOAT16 ? bits << 16 : bits & 0xffffe000);
  pair[1] = type == FLOAT16 ? from_float16(bits >> 16) : type == BFLOAT16 ? pun<float>(bits & 0xffff0000) : 0;
}

struct Copy { int bytes; void* to; char content[16]; unsigned long group; };
struct Copies { std::vector<Copy> waiting; unsigned long groups, block; } copies[MOST_THREADS];

// A thread may end with copies in flight.
Copies& own_copies() {
  Copies& own = copies[threadIdx.x];
  if (own.block != blocks_run) own = {{}, 0, blocks_run};
  return own;
}

}  // namespace

void emulated_mma(MmaType type, float* sums, const unsigned* a, unsigned b0, unsigned b1) {
  Offer& own = own_offer();
  for (int n = 0; n < 4; ++n) decode(type, a[n], own.a[n]);
  decode(type, b0, own.b[0]), decode(type, b1, own.b[1]);
  const Offer* all = offers_of_warp();
  const unsigned lane = threadIdx.x % 32;
  for (int n = 0; n < 4; ++n) {
    const Offer *row = all + lane / 4 * 4, *column = all + (lane % 4 * 2 + n % 2) * 4;
    double sum = sums[n];
    for (int t = 0; t < 4; ++t)
      for (int half = 0; half < 2; ++half)
        for (int k = 0; k < 2; ++k) sum += (double)row[t].a[2 * half + n / 2][k] * column[t].b[half][k];
    sums[n] = sum;
  }
}

void emulated_load_matrices(int count, bool transposed, unsigned* to, const void* row) {
  const unsigned lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  if (lane < 8 * count) check((char*)row, 16), memcpy(own_offer().row, row, 16);
  const Offer* all = offers_of_warp();
  for (int m = 0; m < count; ++m) {
    const auto element = [&](unsigned r) { return all[8 * m + r].row[g / 2] >> 16 * (g % 2) & 0xffff; };
    to[m] = transposed ? element(2 * t) | element(2 * t + 1) << 16 : all[8 * m + g].row[t];
  }
}

// The target holds NaNs from now until the wait, so a copy that starts too early shows, as does a read that does.
void emulated_copy(int bytes, void* to, const void* from, bool when) {
  Copy copy{bytes, to, {}, own_copies().groups};
  check((char*)to, bytes);
  if (when) check((char*)from, bytes), memcpy(copy.content, from, bytes);
  memset(to, 0xff, bytes);
  own_copies().waiting.push_back(copy);
}

void commit_copies() { ++own_copies().groups; }

void emulated_await_copies(int pending) {
  Copies& own = own_copies();
  auto copy = own.waiting.begin();
  for (; copy != own.waiting.end() && copy->group + pending < own.groups; ++copy) memcpy(copy->to, copy->content, copy->bytes);
  own.waiting.erase(own.waiting.begin(), copy);
}

unsigned shared_address(const void* address) { return (const char*)address - (const char*)shared_memory; }

namespace {

// Sixteen bits of an operand in shared memory, as PTX lays out those with a swizzle of 128 bytes.
unsigned panel_element(uint64_t panel, bool transposed, unsigned across, unsigned depth) {
  const unsigned start = (panel & 0x3fff) * 16, leading = (panel >> 16 & 0x3fff) * 16, stride = (panel >> 32 & 0x3fff) * 16;
  const unsigned row = transposed ? depth : across;
  unsigned address = start + row / 8 * stride + row % 8 * 128 + (transposed ? across / 64 * leading + across % 64 * 2 : depth * 2);
  address ^= (address >> 7 & 7) << 4;
  return *(const uint16_t*)((const char*)shared_memory + address);
}

// Element `k` of 16 along the depth. Float32 has only 8, and the others count as zeros.
float panel_number(MmaType type, uint64_t panel, bool transposed, unsigned across, unsigned k) {
  float pair[2];
  if (type != TF32) decode(type, panel_element(panel, transposed, across, k), pair);
  else decode(type, k < 8 ? panel_element(panel, false, across, 2 * k) | panel_element(panel, false, across, 2 * k + 1) << 16 : 0, pair);
  return pair[0];
}

void multiply_in_group(MmaType type, int columns, bool transposed, float* sums, const float (&a)[2][16], uint64_t b, bool adds) {
  for (int n = 0; n < columns / 4; ++n) {
    double sum[2];
    for (int r = 0; r < 2; ++r) sum[r] = adds ? sums[n / 2 * 4 + 2 * r + n % 2] : 0;
    for (int k = 0; k < 16; ++k) {
      const double factor = panel_number(type, b, transposed, n / 2 * 8 + threadIdx.x % 4 * 2 + n % 2, k);
      for (int r = 0; r < 2; ++r) sum[r] += a[r][k] * factor;
    }
    for (int r = 0; r < 2; ++r) sums[n / 2 * 4 + 2 * r + n % 2] = sum[r];
  }
}

}  // namespace

void emulated_group_mma(MmaType type, int columns, bool transposed, float* sums, const unsigned* a, unsigned long long b, bool adds) {
  for (int n = 0; n < 4; ++n) decode(type, a[n], own_offer().a[n]);
  const Offer* row = offers_of_warp() + threadIdx.x % 32 / 4 * 4;
  float rows[2][16];
  for (int r = 0; r < 2; ++r)
    for (int k = 0; k < 16; ++k) rows[r][k] = row[k % 8 / 2].a[k / 8 * 2 + r][k % 2];
  multiply_in_group(type, columns, transposed, sums, rows, b, adds);
}

void emulated_group_mma(MmaType type, int columns, bool transposed, float* sums, unsigned long long a, unsigned long long b, bool adds) {
  float rows[2][16];
  for (int r = 0; r < 2; ++r)
    for (int k = 0; k < 16; ++k)
      rows[r][k] = panel_number(type, a, false, threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * r, k);
  multiply_in_group(type, columns, transposed, sums, rows, b, adds);
}

// All four warps must take part in a product.
void emulated_await_group_mma() {
  static Barrier barriers[MOST_THREADS / 128];
  static unsigned long block;
  if (block != blocks_run) memset(barriers, 0, sizeof barriers), block = blocks_run;
  wait(barriers[threadIdx.x / 128], 128);
}

bool __syncthreads_or(bool own) {
  static bool votes[2][MOST_THREADS];
  bool* const all = votes[block_barrier.round % 2];
  all[threadIdx.x] = own;
  __syncthreads();
  return memchr(all, true, thread_count);
}

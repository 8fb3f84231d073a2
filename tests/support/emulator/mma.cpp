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

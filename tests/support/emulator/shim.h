// What a generated kernel needs from CUDA, so that a host compiler can build it. driver.cpp has the other half.

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <limits>

#define __device__
#define __global__
#define __shared__ static
#define __forceinline__ inline
#define __grid_constant__
#define __cluster_dims__(blocks)
#define __builtin_assume(fact)
#define __launch_bounds__(...)

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Coordinate { unsigned x; };

extern Coordinate threadIdx, blockIdx, blockDim, gridDim;
extern uint4* shared_memory;
void __syncthreads();
// For a thread that polls: it lets the others run, and says when it has got on.
void emulated_yield();
void emulated_progress();
void sync_cluster();
void* emulated_in_block(void* own, unsigned rank);
// Gives each thread of the warp the values of all 32.
void exchange(uint64_t own, uint64_t* all);

template <class To, class From> To pun(From from) { return __builtin_bit_cast(To, from); }
inline unsigned __float_as_uint(float x) { return pun<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return pun<float>(x); }
inline long long __double_as_longlong(double x) { return pun<long long>(x); }
inline double __longlong_as_double(long long x) { return pun<double>(x); }
// PTX's `cvt.rzi`. It saturates, and a NaN gives the top bit alone if either type has 64 bits.
template <class To, class From> To cvt_rzi(From x) {
  typedef std::numeric_limits<To> limits;
  if (x != x) return sizeof(To) == 8 || sizeof(From) == 8 ? (To)(1ull << (8 * sizeof(To) - 1)) : 0;
  return x <= (From)limits::min() ? limits::min() : x >= (From)limits::max() ? limits::max() : (To)x;
}
#define TRUNCATIONS(name, To)                                          \
  inline To __float2##name##_rz(float x) { return cvt_rzi<To>(x); }    \
  inline To __double2##name##_rz(double x) { return cvt_rzi<To>(x); }
TRUNCATIONS(int, int) TRUNCATIONS(uint, unsigned) TRUNCATIONS(ll, long long) TRUNCATIONS(ull, unsigned long long)
inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return ((uint64_t)high << 32 | low) >> by % 32; }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) {
  return ((uint64_t)high << 32 | low) << (by < 32 ? by : 32) >> 32;
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(uint64_t x) { return __builtin_popcountll(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
template <class T> void __stcs(T* to, T value) { *to = value; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned result = 0;
  for (int n = 0; n < 4; ++n) result |= (((uint64_t)high << 32 | low) >> 8 * (choice >> 4 * n & 7) & 0xff) << 8 * n;
  return result;
}
template <class T> T __ldg(const T* from) { return *from; }

template <class T> T from_lane(T own, unsigned lane) {
  uint64_t bits = 0, all[32];
  memcpy(&bits, &own, sizeof own);
  exchange(bits, all);
  if (lane < 32) memcpy(&own, all + lane, sizeof own);
  return own;
}
template <class T> T __shfl_xor_sync(unsigned, T own, unsigned mask) { return from_lane(own, threadIdx.x % 32 ^ mask); }
template <class T> T __shfl_up_sync(unsigned, T own, unsigned by) { return from_lane(own, threadIdx.x % 32 - by); }
inline unsigned __ballot_sync(unsigned, bool own) {
  uint64_t all[32];
  exchange(own, all);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= all[lane] << lane;
  return votes;
}
template <class T> T __shfl_sync(unsigned, T own, unsigned lane) { return from_lane(own, lane % 32); }
inline bool __any_sync(unsigned mask, bool own) { return __ballot_sync(mask, own); }
inline bool __all_sync(unsigned mask, bool own) { return !__ballot_sync(mask, !own); }
inline void __syncwarp() { __ballot_sync(0, false); }

#include "mma.h"

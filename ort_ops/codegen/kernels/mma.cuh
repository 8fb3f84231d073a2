// Tensor-core products of one warp, and the copies that feed them, for sm_80 and later.
//
// `mma` adds A (16 rows) times B (8 columns) to float32 sums. The depth is 8 registers: 16 elements of 16 bits, or 8 of
// float32, which count as tf32. With g = lane / 4 and t = lane % 4, a lane holds:
//   a[0], a[1]    register t of the depth, in rows g and g + 8;  a[2], a[3]    register t + 4 of the same
//   b0, b1        registers t and t + 4 of the depth, in column g
//   sums[0], [1]  columns 2t and 2t + 1 of row g;                sums[2], [3]  the same of row g + 8

template <class T> constexpr u32 MMA_DEPTH = 32 / sizeof(T);

#ifdef __CUDA_ARCH__

DEVICE u32 shared_address(const void* address) { return (u32)__cvta_generic_to_shared(address); }

template <class T> DEVICE void mma(f32* sums, const u32* a, u32 b0, u32 b1) {
#define MMA(shape, type)                                                                               \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                                  \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (same<T, f16>) MMA("m16n8k16", "f16");
  else if constexpr (same<T, bf16>) MMA("m16n8k16", "bf16");
  else MMA("m16n8k8", "tf32");
#undef MMA
}

// Loads 2 or 4 matrices of 8 rows of 16 bytes from shared memory. Lane 8m + r names row r of matrix m, and `to[m]` gets
// register t of row g. Transposed, it gets 16-bit element g of rows 2t and 2t + 1.
template <int COUNT, bool TRANSPOSED = false> DEVICE void load_matrices(u32* to, const void* row) {
#define LOAD(kind)                                                                                               \
  if constexpr (COUNT == 4)                                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 {%0, %1, %2, %3}, [%4];"                      \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");    \
  else                                                                                                           \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" kind ".shared.b16 {%0, %1}, [%2];"                              \
                 : "=r"(to[0]), "=r"(to[1]) : "r"(shared_address(row)) : "memory")
  if constexpr (TRANSPOSED) { LOAD(".trans"); } else { LOAD(""); }
#undef LOAD
}

// Starts to copy 4, 8 or 16 aligned bytes to shared memory. Writes zeros, and reads nothing, unless `when` holds.
template <int BYTES> DEVICE void copy_async(void* to, const void* from, bool when) {
  if constexpr (BYTES == 16)
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                 ::"r"(shared_address(to)), "l"(from), "r"((u32)when) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 ::"r"(shared_address(to)), "l"(from), "n"(BYTES), "r"(when ? BYTES : 0) : "memory");
}

// Makes a group of the copies that this thread has started since the last one.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last PENDING groups. Other threads see the bytes after a barrier.
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

#else

template <class T> void mma(f32* sums, const u32* a, u32 b0, u32 b1) {
  emulated_mma(same<T, f16> ? FLOAT16 : same<T, bf16> ? BFLOAT16 : TF32, sums, a, b0, b1);
}
template <int COUNT, bool TRANSPOSED = false> void load_matrices(u32* to, const void* row) {
  emulated_load_matrices(COUNT, TRANSPOSED, to, row);
}
template <int BYTES> void copy_async(void* to, const void* from, bool when) { emulated_copy(BYTES, to, from, when); }
template <int PENDING> void await_copies() { emulated_await_copies(PENDING); }

#endif

// Rounds to tf32, with ties away from zero. `mma` by itself cuts the last 13 bits off.
DEVICE u32 to_tf32(f32 x) {
#ifdef __CUDA_ARCH__
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
#else
  return x != x ? 0x7fffe000 : (to_bits(x) + 0x1000) & 0xffffe000;
#endif
}

// Two numbers, rounded to a 16-bit float, in one register.
template <class T> DEVICE u32 pack_pair(f32 low, f32 high) {
#ifdef __CUDA_ARCH__
  u32 pair;
  if constexpr (same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return narrow<T, false>(low).bits | (u32)narrow<T, false>(high).bits << 16;
#endif
}

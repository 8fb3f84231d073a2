// Hopper's products of four warps, which run while the warps go on. Each warp has 16 rows, held as in mma.cuh.
//
// An operand in shared memory is a panel: rows of 128 bytes from a multiple of 1,024, with 16-byte chunk c of row r in
// place c ^ r % 8. The rows of B are its columns, or its depth if it is TRANSPOSED.

// The higher bits of an address are the block's rank in its cluster.
DEVICE u32 panel_address(const void* start) { return shared_address(start) % (1 << 18); }

// `next_panel` is how many bytes further the columns from 64 on lie, in a transposed B.
DEVICE u64 describe_panel(u32 address, u32 next_panel = 16) {
  constexpr u64 SWIZZLED = 1ull << 62, EIGHT_ROWS = 1024ull / 16 << 32;
  return SWIZZLED | EIGHT_ROWS | (next_panel / 16 << 16) + address / 16;
}

DEVICE u64 describe_panel(const void* start, u32 next_panel = 16) {
  return describe_panel(panel_address(start), next_panel);
}

// The same panel from `bytes` further on.
DEVICE u64 advanced(u64 panel, u32 bytes) { return panel >> 32 << 32 | (u32)panel + bytes / 16; }

#ifndef __CUDA_ARCH__

template <class T, u32 COLUMNS, bool TRANSPOSED, class A> void group_mma(f32* sums, A a, u64 b, bool adds) {
  emulated_group_mma(same<T, f16> ? FLOAT16 : same<T, bf16> ? BFLOAT16 : TF32, COLUMNS, TRANSPOSED, sums, a, b, adds);
}
inline void show_to_group_mma() {}
template <u32 COUNT> void begin_group_mma(f32*) {}
inline void commit_group_mma() {}
template <u32 COUNT, u32 PENDING = 0> void await_group_mma(f32*) { emulated_await_group_mma(); }

#else

#define SUMS4(n) "+f"(sums[n]), "+f"(sums[n + 1]), "+f"(sums[n + 2]), "+f"(sums[n + 3])
#define SUMS8(n) SUMS4(n), SUMS4(n + 4)
#define SUMS16(n) SUMS8(n), SUMS8(n + 8)
#define SUMS32(n) SUMS16(n), SUMS16(n + 16)
#define SUMS64(n) SUMS32(n), SUMS32(n + 32)
#define SUMS96(n) SUMS64(n), SUMS32(n + 64)
#define SUMS128(n) SUMS64(n), SUMS64(n + 64)
#define NAMES8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES16 NAMES8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES32 NAMES16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES64                                                                              \
  NAMES32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
          ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES96                                                                              \
  NAMES64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
          ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES128                                                                                             \
  NAMES96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"     \
          ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// The numbers from `flag` on are those of the operands after the sums.
#define TYPED(type, columns, count, flag, swap, panel, a0, a1, a2, a3)                                              \
  if constexpr (same<A, u64>)                                                                                       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #columns         \
                 "k16.f32." type "." type " {" NAMES##count "}, %" #a0 ", %" #panel ", p, 1, 1, 0, %" #swap "; }"   \
                 : SUMS##count(0) : "r"((u32)adds), "n"((u32)TRANSPOSED), "l"(b), "l"(a));                          \
  else                                                                                                              \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #columns         \
                 "k16.f32." type "." type " {" NAMES##count "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #panel \
                 ", p, 1, 1, %" #swap "; }"                                                                         \
                 : SUMS##count(0)                                                                                   \
                 : "r"((u32)adds), "n"((u32)TRANSPOSED), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
#define IN_TF32(columns, count, flag, swap, panel, a0, ...)                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #columns   \
               "k8.f32.tf32.tf32 {" NAMES##count "}, %" #a0 ", %" #panel ", p, 1, 1; }"                     \
               : SUMS##count(0) : "r"((u32)adds), "n"(0), "l"(b), "l"(a));
#define SHAPE(columns, ...)                                             \
  if constexpr (COLUMNS == columns) {                                   \
    if constexpr (same<T, f32>) { IN_TF32(columns, __VA_ARGS__) }       \
    else if constexpr (same<T, f16>) { TYPED("f16", columns, __VA_ARGS__) }  \
    else { TYPED("bf16", columns, __VA_ARGS__) }                        \
  }

// Starts a product 32 bytes deep. A is four registers, or a panel. The sums are replaced unless it `adds`.
// Float32 factors count as tf32, and must be panels that are not transposed.
template <class T, u32 COLUMNS, bool TRANSPOSED, class A> DEVICE void group_mma(f32* sums, A a, u64 b, bool adds) {
  SHAPE(16, 8, 8, 9, 10, 11, 12, 13, 14)
  SHAPE(32, 16, 16, 17, 18, 19, 20, 21, 22)
  SHAPE(64, 32, 32, 33, 34, 35, 36, 37, 38)
  SHAPE(128, 64, 64, 65, 66, 67, 68, 69, 70)
  SHAPE(192, 96, 96, 97, 98, 99, 100, 101, 102)
  SHAPE(256, 128, 128, 129, 130, 131, 132, 133, 134)
}

// Comes between a thread's writes to shared memory and the barrier after which products read them.
DEVICE void show_to_group_mma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The compiler must not move other work on the sums in between the start of a product and its end.
template <u32 COUNT> DEVICE void pin(f32* sums) {
  UNROLL for (u32 n = 0; n < COUNT; ++n) asm volatile("" : "+f"(sums[n])::"memory");
}

template <u32 COUNT> DEVICE void begin_group_mma(f32* sums) {
  pin<COUNT>(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commit_group_mma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last PENDING commits.
template <u32 COUNT, u32 PENDING = 0> DEVICE void await_group_mma(f32* sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  pin<COUNT>(sums);
}

#endif

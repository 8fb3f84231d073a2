// Row reductions: 2^shift threads share a row. It stays in their registers if it fits in one sweep of their items.

#define FOLD(name, start)                                                     \
  struct Fold_##name {                                                        \
    template <class T> static DEVICE T identity() { return start; }           \
    template <class T> static DEVICE T apply(T a, T b) { return op::name(a, b); } \
  };
FOLD(add, 0)
FOLD(minimum, from_bits<f32>(0x7f800000))
FOLD(maximum, from_bits<f32>(0xff800000))

template <u32 ITEMS> struct Rows {
  u32 shift, member;
  index_t row, vectors, swept = 0;
  bool row_live;

  DEVICE Rows(u32 block, index_t rows, index_t vectors, u32 shift)
      : shift(shift), member(threadIdx.x & ((1 << shift) - 1)),
        row((index_t)block * (THREADS >> shift) + (threadIdx.x >> shift)), vectors(vectors), row_live(row < rows) {}

  DEVICE index_t vector(u32 item) const { return swept + member + (item << shift); }
  DEVICE bool live(u32 item) const { return row_live && vector(item) < vectors; }
  DEVICE bool leads() const { return row_live && member == 0; }
  DEVICE bool next_sweep() { return (swept += ITEMS << shift) < vectors; }

  // Folds this thread's `value(item, lane)`.
  template <class Fold, u32 LANES, class Values> DEVICE auto fold_own(Values value) const {
    auto result = Fold::template identity<decltype(value(0, 0))>();
    EACH_ITEM {
      auto part = value(i, 0);
      EACH_LANE if (l) part = Fold::apply(part, value(i, l));
      if (live(i)) result = Fold::apply(result, part);
    }
    return result;
  }

  // Folds one value from each thread of the row, and gives all of them the result. The whole block must call it.
  template <class Fold, class T> DEVICE T fold_across(T value) const {
    UNROLL for (u32 bit = 0; bit < 5; ++bit) {
      if (bit < shift) value = Fold::apply(value, __shfl_xor_sync(WHOLE_WARP, value, 1 << bit));
    }
    if (shift > 5) {
      T* by_warp = (T*)shared_memory;
      if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
      __syncthreads();
      const u32 first = (threadIdx.x - member) / WARP;
      value = by_warp[first];
      UNROLL for (u32 warp = 1; warp < WARPS; ++warp) {
        if (warp * WARP < 1u << shift) value = Fold::apply(value, by_warp[first + warp]);
      }
      __syncthreads();
    }
    return value;
  }
};

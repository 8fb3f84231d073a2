// Row reductions: 2^shift threads share a row. It stays in their registers if it fits in one sweep of their items.
// An item past the end of its row repeats the row's last vector, and a row past the last repeats that one. So no load
// needs a condition, and only sums and stores have to tell the copies apart. The first WITHIN items are never past it.

template <u32 ITEMS, u32 WITHIN = 0> struct Rows {
  u32 shift, threads, member;
  index_t row, vectors, first, end;

  DEVICE Rows(u32 block, index_t rows, index_t vectors, u32 shift, u32 threads)
      : shift(shift), threads(threads), member(threadIdx.x & (threads - 1)), vectors(vectors), first(member) {
    const index_t own = (index_t)block * (THREADS >> shift) + (threadIdx.x >> shift);
    row = op::minimum<index_t>(own, rows - 1);
    end = own < rows ? vectors : 0;
  }

  DEVICE index_t vector(u32 item) const {
    return item < WITHIN ? first + item * threads : op::minimum<index_t>(first + item * threads, vectors - 1);
  }
  DEVICE bool live(u32 item) const { return item < WITHIN ? end != 0 : first + item * threads < end; }
  DEVICE bool leads() const { return end && member == 0; }
  DEVICE bool next_sweep() { return (first += ITEMS * threads) - member < vectors; }

  // Stores the block's short rows of single elements through shared memory, since their own stores would fill no sector.
  // The whole block must call it.
  template <class T, class Values> DEVICE void store_together(T* out, index_t rows, u32 block, Values value) const {
    constexpr u32 LANES = 16 / sizeof(T);
    const u32 length = vectors, together = THREADS >> shift;
    const index_t first_row = (index_t)block * together;
    const u32 count = op::minimum<index_t>(together, rows - first_row) * length;
    T* staged = (T*)shared_memory;
    EACH_ITEM if (i < WITHIN || live(i)) staged[(threadIdx.x >> shift) * length + member + i * threads] = value(i, 0);
    __syncthreads();
    out += first_row * length;
    UNROLL for (u32 done = 0; done < ITEMS * THREADS; done += LANES * THREADS) {
      const u32 at = done + threadIdx.x * LANES;
      if (at + LANES <= count) *(uint4*)(out + at) = *(const uint4*)(staged + at);
    }
    if (threadIdx.x < count % LANES) out[count - 1 - threadIdx.x] = staged[count - 1 - threadIdx.x];
    __syncthreads();
  }

  // Folds this thread's `value(item, lane)`.
  template <class Fold, u32 LANES, class Values> DEVICE auto fold_own(Values value) const {
    auto result = Fold::template identity<decltype(value(0, 0))>();
    EACH_ITEM {
      auto part = value(i, 0);
      EACH_LANE if (l) part = Fold::apply(part, value(i, l));
      if (!Fold::COUNTS_COPIES || i < WITHIN || live(i)) result = Fold::apply(result, part);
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
        if (warp * WARP < threads) value = Fold::apply(value, by_warp[first + warp]);
      }
      __syncthreads();
    }
    return value;
  }
};

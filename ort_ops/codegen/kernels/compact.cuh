// Compaction in three steps. `mark` reads the input once, and leaves a bit an element and a count a block.
// `scan` turns the counts into offsets and a total. `expand` turns the bits into coordinates.

constexpr u32 SPAN = THREADS * 64;  // Elements a block.

struct Marks {
  i64 bits, offsets, count, blocks;
  i64 total;  // The address, on the host or the device, that receives the number of hits.
};

// Returns the sum of `value` over the threads before this one, and leaves the whole block's in `total`.
template <class T> DEVICE T exclusive_sum(T value, T& total) {
  T* by_warp = (T*)shared_memory;
  T sum = value;
  UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
    const T earlier = __shfl_up_sync(WHOLE_WARP, sum, distance);
    if (threadIdx.x % WARP >= distance) sum += earlier;
  }
  if (threadIdx.x % WARP == WARP - 1) by_warp[threadIdx.x / WARP] = sum;
  __syncthreads();
  total = 0;
  UNROLL for (u32 warp = 0; warp < WARPS; ++warp) {
    if (warp < threadIdx.x / WARP) sum += by_warp[warp];
    total += by_warp[warp];
  }
  return sum - value;
}

struct Stripe {
  index_t first, end;

  DEVICE index_t vector(u32 item) const { return first + item * THREADS; }
  DEVICE bool live(u32 item) const { return vector(item) < end; }
};

// `vectors` reads ITEMS vectors of LANES elements in a whole block, and `singles` 8 elements in the last one.
template <u32 ITEMS, u32 LANES, class Vectors, class Singles>
DEVICE void mark(u32 block, const Marks& marks, Vectors vectors, Singles singles) {
  const index_t start = (index_t)block * SPAN, count = marks.count;
  u32 hits = 0;
  if (start + SPAN <= count) {
    typedef typename Unsigned<LANES / 8>::type Packed;
    _Pragma("unroll 1")
    for (u32 done = 0; done < SPAN / LANES; done += ITEMS * THREADS) {
      const Stripe at = {start / LANES + done + threadIdx.x, 0};
      b8 flags[ITEMS][LANES];
      vectors(at, flags);
      EACH_ITEM {
        u32 packed = 0;
        EACH_LANE packed |= (u32)(bool)flags[i][l] << l;
        pointer<Packed>(marks.bits)[at.vector(i)] = packed;
        hits += __popc(packed);
      }
    }
  } else {
    const index_t padded = (count + 63) / 64 * 64;
    _Pragma("unroll 1")
    for (index_t first = start; first < padded; first += 8 * THREADS) {
      const Stripe at = {first + threadIdx.x, count};
      b8 flags[8][1];
      singles(at, flags);
      UNROLL for (u32 i = 0; i < 8; ++i) {
        const bool hit = at.live(i) && flags[i][0];
        const u32 packed = __ballot_sync(WHOLE_WARP, hit);
        if (threadIdx.x % WARP == 0 && at.vector(i) < padded) pointer<u32>(marks.bits)[at.vector(i) / WARP] = packed;
        hits += hit;
      }
    }
  }
  u32 total;
  exclusive_sum(hits, total);
  if (threadIdx.x == 0) {
    // A lone block needs no scan.
    pointer<i64>(marks.offsets)[block] = marks.blocks == 1 ? 0 : total;
    if (marks.blocks == 1) *pointer<i64>(marks.total) = total;
  }
}

DEVICE void scan(const Marks& marks) {
  constexpr u32 ITEMS = 16;
  i64* offsets = pointer<i64>(marks.offsets);
  i64 carried = 0;
  for (u32 first = threadIdx.x * ITEMS; first - threadIdx.x * ITEMS < (u32)marks.blocks; first += THREADS * ITEMS) {
    u32 counts[ITEMS], own = 0, total;
    EACH_ITEM own += counts[i] = first + i < (u32)marks.blocks ? offsets[first + i] : 0;
    i64 offset = carried + exclusive_sum(own, total);
    EACH_ITEM {
      if (first + i < (u32)marks.blocks) offsets[first + i] = offset;
      offset += counts[i];
    }
    carried += total;
    __syncthreads();
  }
  if (threadIdx.x == 0) *pointer<i64>(marks.total) = carried;
}

// Writes the coordinates of those hits that fit in `capacity`. `extents` are the sizes of the axes after the first.
template <u32 RANK, bool TRANSPOSED>
DEVICE void expand(u32 block, const Marks& marks, i64* out, i64 capacity, const Divisor* extents) {
  // The list of a block's hits is padded, so that the threads of a dense mask write to different banks.
  const auto listed = [](u32 hit) -> u16& { return ((u16*)shared_memory)[2 * WARPS + hit + hit / 64 * 2]; };
  const index_t start = (index_t)block * SPAN, own = start + threadIdx.x * 64;
  const u64 bits = own < (index_t)marks.count ? __ldg(pointer<u64>(marks.bits) + own / 64) : 0;
  const i64 offset = __ldg(pointer<i64>(marks.offsets) + block);

  u32 total, hit = exclusive_sum<u32>(__popcll(bits), total);
  UNROLL for (u32 half = 0; half < 64; half += 32) {
    for (u32 rest = bits >> half; rest; rest &= rest - 1) listed(hit++) = threadIdx.x * 64 + half + __ffs(rest) - 1;
  }
  __syncthreads();

  const u32 kept = op::maximum<i64>(0, op::minimum<i64>(total, capacity - offset));
  for (u32 at = threadIdx.x; at < (TRANSPOSED ? kept : kept * RANK); at += THREADS) {
    index_t rest = start + listed(TRANSPOSED ? at : at / RANK), wanted = 0;
    UNROLL for (int axis = RANK - 1; axis >= 0; --axis) {
      const index_t coordinate = axis ? extents[axis - 1].peel(rest) : rest;
      if (TRANSPOSED) out[axis * capacity + offset + at] = coordinate;
      else if (at % RANK == axis) wanted = coordinate;
    }
    if (!TRANSPOSED) out[offset * RANK + at] = wanted;
  }
}

// Fills the entries that a fixed-size output has beyond the hits.
template <u32 RANK, bool TRANSPOSED> DEVICE void pad(u32 block, const Marks& marks, i64* out, i64 capacity, i64 fill) {
  const i64 total = *pointer<i64>(marks.total), first = op::maximum<i64>((i64)block * SPAN, total);
  const i64 end = op::minimum<i64>((i64)(block + 1) * SPAN, capacity);
  for (u32 axis = 0; axis < RANK; ++axis) {
    i64* run = out + (TRANSPOSED ? axis * capacity + first : first * RANK + axis * (end - first));
    for (i64 at = threadIdx.x; at < end - first; at += THREADS) run[at] = fill;
  }
}

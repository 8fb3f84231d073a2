// Compaction in three steps. `mark` reads the input once, and leaves a bit an element and a count a block.
// `scan` gives the total, and an offset for each group of blocks. `expand` turns the bits into coordinates.

constexpr u32 SPAN = THREADS * 64;  // Elements a block.
constexpr u32 GROUP = 64;           // Blocks a group.

struct Marks {
  i64 counts, bits, offsets;  // Addresses.
  i64 count, blocks;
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
    pointer<u32>(marks.counts)[block] = total;
    if (marks.blocks == 1) *pointer<i64>(marks.total) = total;  // A lone block needs no scan.
  }
}

DEVICE void scan(const Marks& marks) {
  const u32* counts = pointer<u32>(marks.counts);
  const u32 blocks = marks.blocks;
  i64 carried = 0;
  for (u32 done = 0; done < blocks; done += THREADS * GROUP) {
    const u32 first = done + threadIdx.x * GROUP;
    u32 own = 0, total;
    if (first + GROUP <= blocks) {
      u32 values[GROUP];
      load<GROUP, 16>(values, counts + first, true);
      UNROLL for (u32 n = 0; n < GROUP; ++n) own += values[n];
    } else if (first < blocks) {
      UNROLL for (u32 n = 0; n < GROUP; ++n) own += load_one(counts + first + n, first + n < blocks);
    }
    const i64 offset = carried + exclusive_sum(own, total);
    if (first < blocks) pointer<i64>(marks.offsets)[first / GROUP] = offset;
    carried += total;
    __syncthreads();
  }
  if (threadIdx.x == 0) *pointer<i64>(marks.total) = carried;
}

// The number of hits before a block's span. Each warp works it out for itself.
DEVICE i64 hits_before(u32 block, const Marks& marks) {
  const u32 own = block / GROUP * GROUP + threadIdx.x % WARP;
  const u32* counts = pointer<u32>(marks.counts) + own;
  const i64 before_group = load_one(pointer<i64>(marks.offsets) + block / GROUP, block >= GROUP);
  u32 sum = load_one(counts, own < block) + load_one(counts + WARP, own + WARP < block);
  UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
  return before_group + sum;
}

// Writes the coordinates of those hits that fit in `capacity`, for `spans` spans a block.
// `extents` are the sizes of the axes after the first.
template <u32 RANK, bool TRANSPOSED>
DEVICE void expand(u32 block, const Marks& marks, i64* out, i64 capacity, u32 spans, const Divisor* extents) {
  // The list of a span's hits is padded, so that the threads of a dense mask write to different banks.
  const auto listed = [](u32 hit) -> u16& { return ((u16*)shared_memory)[2 * WARPS + hit + hit / 64 * 2]; };
  index_t start = (index_t)block * spans * SPAN;
  const index_t end = op::minimum<index_t>(start + spans * SPAN, marks.count), own = threadIdx.x * 64;
  const auto bits_from = [&](index_t first) { return load_one(pointer<u64>(marks.bits) + (first + own) / 64, first + own < end); };
  u64 next = bits_from(start);
  i64 offset = hits_before(block * spans, marks);

  for (; start < end; start += SPAN) {
    const u64 bits = next;
    next = bits_from(start + SPAN);
    u32 total, hit = exclusive_sum<u32>(__popcll(bits), total);
    UNROLL for (u32 half = 0; half < 64; half += 32) {
      for (u32 rest = bits >> half; rest; rest &= rest - 1) listed(hit++) = own + half + __ffs(rest) - 1;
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
    offset += total;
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

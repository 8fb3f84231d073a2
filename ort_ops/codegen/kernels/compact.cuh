// Compaction in three steps. `mark` reads the input once, and leaves for each span of it a count and a slot: the places
// of its hits if they are few, and else a bit an element. `scan` sums the counts. `expand` writes the coordinates.

constexpr u32 SPAN = THREADS * 64;  // Elements a block of `mark`.
constexpr u32 PART = WARP * 32, PARTS = SPAN / PART;  // What a warp of `expand` takes of a span that has bits.
constexpr u32 LISTED = SPAN / 8;    // The most places that fit in a slot.
constexpr u32 GROUP = THREADS * 4;  // Spans that a block of `scan` takes.

struct Marks {
  // Addresses. `offsets` has the hits before each span, and then all. `parts` has a span's hits before each part.
  i64 slots, counts, parts, offsets;
  i64 count, spans;
  i64 total, bias;  // The address, on the host or the device, that receives the number of hits plus `bias`.

  template <class T> DEVICE T* slot(u32 span) const { return (T*)(pointer<u16>(slots) + (u64)span * LISTED); }
  DEVICE void finish(i64 hits) const {
    *(volatile i64*)total = hits + bias;
    pointer<i64>(offsets)[spans] = hits;
  }
};

// The sum of `value` over the warp's threads before this one.
template <class T> DEVICE T sum_before(T value) {
  T sum = value;
  UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
    const T earlier = __shfl_up_sync(WHOLE_WARP, sum, distance);
    if (threadIdx.x % WARP >= distance) sum += earlier;
  }
  return sum - value;
}

// The same over the block, whose sum it leaves in `total`.
template <class T> DEVICE T sum_before(T value, T* by_warp, T& total) {
  T sum = sum_before(value);
  if (threadIdx.x % WARP == WARP - 1) by_warp[threadIdx.x / WARP] = sum + value;
  __syncthreads();
  total = 0;
  UNROLL for (u32 warp = 0; warp < WARPS; ++warp) {
    if (warp < threadIdx.x / WARP) sum += by_warp[warp];
    total += by_warp[warp];
  }
  return sum;
}

template <class Visit> DEVICE void each_set_bit(u32 bits, u32 first, Visit visit) {
  for (; bits; bits &= bits - 1) visit(first + __ffs(bits) - 1);
}

// A bit for each flag. Bytes that come straight from memory are still packed, and are tested four at a time.
template <u32 LANES, bool PACKED> DEVICE u32 bits_of(const b8* flags) {
  u32 bits = 0;
  if constexpr (PACKED) {
    UNROLL for (u32 l = 0; l < LANES; l += 4) {
      const u32 four = pack<u32>(flags + l), tops = (((four & 0x7f7f7f7f) + 0x7f7f7f7f) | four) & 0x80808080;
      bits |= tops * 0x00204081 >> 28 << l;
    }
  } else {
    EACH_LANE bits |= (u32)(bool)flags[l] << l;
  }
  return bits;
}

struct Stripe {
  index_t first, end;

  DEVICE index_t vector(u32 item) const { return first + item * WARP; }
  DEVICE bool live(u32 item) const { return vector(item) < end; }
};

// `vectors` reads ITEMS vectors of LANES elements, and `singles` one of the elements that fill no vector.
template <u32 ITEMS, u32 LANES, bool PACKED, class Vectors, class Singles>
DEVICE void mark(u32 span, const Marks& marks, Vectors vectors, Singles singles) {
  typedef typename Unsigned<LANES / 8>::type Piece;
  const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const index_t count = marks.count, whole = count / LANES;
  u32 tail = 0;
  if (span + 1 == (u32)marks.spans) {
    const Stripe at = {whole * LANES + lane, count};
    b8 flags[1][1];
    singles(at, flags);
    tail = __ballot_sync(WHOLE_WARP, at.live(0) && flags[0][0]);
  }
  _Pragma("unroll 1")
  for (u32 done = 0; done < SPAN / WARPS / LANES; done += ITEMS * WARP) {
    const u32 own = warp * (SPAN / WARPS / LANES) + done + lane;
    const Stripe at = {(index_t)span * (SPAN / LANES) + own, whole};
    b8 flags[ITEMS][LANES];
    vectors(at, flags);
    EACH_ITEM {
      const u32 found = bits_of<LANES, PACKED>(flags[i]);
      ((Piece*)shared_memory)[own + i * WARP] = at.live(i) ? found : at.vector(i) == whole ? tail : 0;
    }
  }
  __syncwarp();

  const u64 bits = ((u64*)shared_memory)[threadIdx.x];
  u32 total, hit = sum_before<u32>(__popcll(bits), (u32*)shared_memory + SPAN / 32, total);
  if (total <= LISTED) {
    u16* places = (u16*)((u32*)shared_memory + SPAN / 32 + WARPS);
    const auto list = [&](u32 place) { places[hit++] = place; };
    each_set_bit(bits, threadIdx.x * 64, list);
    each_set_bit(bits >> 32, threadIdx.x * 64 + 32, list);
    __syncthreads();
    // Whole sectors are written, so that the cache need not fetch the rest of one.
    if (threadIdx.x / 2 * 16 < total) marks.slot<uint4>(span)[threadIdx.x] = ((uint4*)places)[threadIdx.x];
  } else {
    marks.slot<u64>(span)[threadIdx.x] = bits;
    if (threadIdx.x % (PART / 64) == 0) pointer<u16>(marks.parts)[span * PARTS + threadIdx.x / (PART / 64)] = hit;
  }
  if (threadIdx.x == 0) {
    pointer<u32>(marks.counts)[span] = total;
    if (marks.spans == 1) {  // It needs no scan.
      *pointer<i64>(marks.offsets) = 0;
      marks.finish(total);
    }
  }
}

// Each block adds up the groups before its own for itself, so that none waits for another.
DEVICE void scan(u32 group, const Marks& marks) {
  const u32* counts = pointer<u32>(marks.counts);
  const u32 spans = marks.spans, first = group * GROUP + threadIdx.x * 4;
  u32 own[4];
  UNROLL for (u32 n = 0; n < 4; ++n) own[n] = load_one(counts + first + n, first + n < spans);
  u64 earlier = 0, carried;
  for (u32 done = 0; done < group; done += 8) {
    u32 values[8][4];
    UNROLL for (u32 n = 0; n < 8; ++n) load<4, 16>(values[n], counts + (done + n) * GROUP + threadIdx.x * 4, done + n < group);
    UNROLL for (u32 n = 0; n < 8; ++n) earlier += values[n][0] + values[n][1] + values[n][2] + values[n][3];
  }
  sum_before(earlier, (u64*)shared_memory, carried);
  u32 total;
  i64 offset = carried + sum_before(own[0] + own[1] + own[2] + own[3], (u32*)shared_memory + 2 * WARPS, total);
  if (threadIdx.x == 0 && (group + 1) * GROUP >= spans) marks.finish(carried + total);
  UNROLL for (u32 n = 0; n < 4; ++n) {
    if (first + n < spans) pointer<i64>(marks.offsets)[first + n] = offset;
    offset += own[n];
  }
}

// The output, which has room for `capacity` hits. `extents` are the sizes of the axes after the first.
template <u32 RANK, bool TRANSPOSED> struct Coordinates {
  // The words that one store writes, and the stores that a hit takes in a run of memory.
  static constexpr u32 WORDS = !TRANSPOSED && RANK % 2 == 0 ? 2 : 1, STORES = TRANSPOSED ? 1 : RANK / WORDS;

  i64* out;
  i64 capacity;
  const Divisor* extents;

  // Writes `hits` hits from `offset` on, which lie `place(hit)` after `start`. It is `member` of `threads` threads.
  template <u32 BATCH, class Place>
  DEVICE void write(i64 offset, u32 hits, index_t start, u32 member, u32 threads, Place place) const {
    const u32 stores = op::maximum<i64>(0, op::minimum<i64>(hits, capacity - offset)) * STORES;
    UNROLL for (u32 run = 0; run < (TRANSPOSED ? RANK : 1); ++run) {
      const i64 first = run * capacity + offset * STORES;
      // A warp's stores start on a sector. Those before the first are left out, since their positions wrap around.
      _Pragma("unroll 1")
      for (i32 done = -((u32)first % (4 / WORDS)); done < (i32)stores; done += BATCH * threads) {
        u32 places[BATCH];
        UNROLL for (u32 n = 0; n < BATCH; ++n) {
          const u32 at = done + member + n * threads;
          places[n] = at < stores ? place(at / STORES) : 0;
        }
        UNROLL for (u32 n = 0; n < BATCH; ++n) {
          const u32 at = done + member + n * threads;
          if (at >= stores) continue;
          index_t rest = start + places[n];
          i64 words[WORDS] = {};
          UNROLL for (int axis = RANK - 1; axis >= 0; --axis) {
            const index_t coordinate = axis ? extents[axis - 1].peel(rest) : rest;
            if (axis / WORDS == (TRANSPOSED ? run : at % STORES)) words[axis % WORDS] = coordinate;
          }
          store_streaming<WORDS, 8 * WORDS>(out + (first + at) * WORDS, words);
        }
      }
    }
  }
};

// A block takes 2^`shift` halves of spans. Its warps share out those that have places, and take a part each of the others.
template <u32 RANK, bool TRANSPOSED>
DEVICE void expand(u32 block, const Marks& marks, u32 shift, const Coordinates<RANK, TRANSPOSED>& output) {
  const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, first = block << shift, spans = marks.spans;
  const u32 threads = 2 * THREADS >> shift, own = (first + (threadIdx.x << shift) / THREADS) / 2;
  const u32* counts = pointer<u32>(marks.counts);
  const i64* offsets = pointer<i64>(marks.offsets);
  const u32 count = load_one(counts + (first + lane) / 2, lane >> shift == 0 && (first + lane) / 2 < spans);
  const u32 hits = load_one(counts + own, own < spans);
  const i64 offset = load_one(offsets + own, own < spans);
  if (hits <= LISTED) {
    const u16* places = marks.slot<u16>(own);
    const u32 member = (block * THREADS + threadIdx.x) & (threads - 1);
    output.template write<8>(offset, hits, (index_t)own * SPAN, member, threads, [&](u32 hit) { return fetch(places + hit); });
  }

  // The list of a part's hits is padded, so that the threads of a dense mask write to different banks.
  const auto listed = [&](u32 hit) -> u16& { return ((u16*)shared_memory)[warp * (PART + PART / 32) + hit + hit / 64 * 2]; };
  for (u32 dense = __ballot_sync(WHOLE_WARP, count > LISTED); dense; dense &= dense - 1) {
    const u32 half = first + __ffs(dense) - 1, part = half * WARPS + warp;
    const u32 bits = fetch(marks.slot<u32>(half / 2) + half % 2 * THREADS + threadIdx.x);
    const i64 before = fetch(offsets + half / 2) + fetch(pointer<u16>(marks.parts) + part);
    u32 hit = sum_before<u32>(__popc(bits));
    each_set_bit(bits, lane * 32, [&](u32 place) { listed(hit++) = place; });
    __syncwarp();
    output.template write<4>(before, __shfl_sync(WHOLE_WARP, hit, WARP - 1), (index_t)part * PART, lane, WARP, listed);
    __syncwarp();
  }
}

// Fills the entries that a fixed-size output has beyond the hits.
template <u32 RANK, bool TRANSPOSED>
DEVICE void pad(u32 block, const Marks& marks, i64 fill, const Coordinates<RANK, TRANSPOSED>& output) {
  const i64 first = op::maximum<i64>((i64)block * SPAN, pointer<i64>(marks.offsets)[marks.spans]);
  const i64 end = op::minimum<i64>((i64)(block + 1) * SPAN, output.capacity);
  for (u32 axis = 0; axis < RANK; ++axis) {
    i64* run = output.out + (TRANSPOSED ? axis * output.capacity + first : first * RANK + axis * (end - first));
    for (i64 at = threadIdx.x; at < end - first; at += THREADS) run[at] = fill;
  }
}

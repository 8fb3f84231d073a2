// Copies bands of columns of one matrix to an output each. The rows are taken a tile at a time, and a tile's share of
// each output is cut into chunks, one for a warp. T is the widest unit that all offsets allow.

struct Band {
  i64 address, first_chunk, start;
  Divisor width;
};

struct Matrix {
  i64 address, rows, stride, tile_rows, bands;
  Divisor chunks;  // In a tile.
};

// A long table overflows the small cache that kernel arguments are read through. Hiding where it lies makes the
// compiler read it like any other memory.
DEVICE const Band* through_data_cache(const Band* bands) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(bands));
#endif
  return bands;
}

DEVICE u32 band_of(const Band* bands, u32 count, index_t chunk) {
  u32 low = 0;
  while (count > 1) {
    const u32 half = count / 2;
    if ((index_t)bands[low + half].first_chunk <= chunk) low += half;
    count -= half;
  }
  return low;
}

// A warp's chunk of one band. Positions count from the start of the tile's share of that band.
template <class T, u32 SIZE> struct Share {
  const Band* band;
  const T* in;
  T* out;
  index_t origin, gap, first, end = 0;

  DEVICE Share(u32 block, const Matrix& matrix, const Band* bands) {
    index_t tile = (index_t)block * WARPS + threadIdx.x / WARP;
    const index_t chunk = matrix.chunks.peel(tile), first_row = tile * (index_t)matrix.tile_rows;
    band = bands + band_of(bands, matrix.bands, chunk);
    const index_t width = band->width.size();
    in = pointer<T>(matrix.address);
    out = pointer<T>(band->address) + first_row * width;
    origin = first_row * (index_t)matrix.stride + (index_t)band->start;
    gap = (index_t)matrix.stride - width;
    first = (chunk - (index_t)band->first_chunk) * SIZE;
    if (first_row >= (index_t)matrix.rows) return;
    end = op::minimum(first + SIZE, op::minimum<index_t>(matrix.tile_rows, (index_t)matrix.rows - first_row) * width);
  }

  DEVICE index_t source(index_t at) const { return origin + at + band->width.quotient(at) * gap; }
};

// For wide bands: a warp reads its chunk straight from memory.
template <class T, u32 ITEMS> DEVICE void copy_bands(u32 block, const Matrix& matrix, const Band* bands) {
  const Share<T, ITEMS * WARP> share(block, matrix, bands);
  const index_t own = share.first + threadIdx.x % WARP;
  T values[ITEMS];
  EACH_ITEM values[i] = own + i * WARP < share.end ? fetch(share.in + share.source(own + i * WARP)) : T{};
  EACH_ITEM if (own + i * WARP < share.end) share.out[own + i * WARP] = values[i];
}

// For wide bands at odd byte offsets: each 16-byte store is spliced from a window on each row that it covers.
template <class T, u32 ITEMS> DEVICE void splice_bands(u32 block, const Matrix& matrix, const Band* bands) {
  const Share<u8, ITEMS * WARP * 16> share(block, matrix, bands);
  if (share.first >= share.end) return;
  if (share.end % 16 || share.source(share.end - 1) + 24 > (index_t)(matrix.rows * matrix.stride)) {
    _Pragma("unroll 4")
    for (index_t at = share.first + threadIdx.x % WARP; at < share.end; at += WARP) {
      share.out[at] = fetch(share.in + share.source(at));
    }
    return;
  }
  const index_t own = share.first + threadIdx.x % WARP * 16, width = share.band->width.size();
  Window windows[ITEMS];
  index_t from[ITEMS];
  u32 filled[ITEMS];
  bool unfinished = false;
  EACH_ITEM {
    const index_t at = own + i * WARP * 16;
    from[i] = share.source(at);
    filled[i] = at < share.end ? op::minimum<index_t>(width - share.band->width.remainder(at), 16) : 16;
    windows[i] = Window(share.in, from[i], at < share.end);
    unfinished |= filled[i] < 16;
  }
  while (unfinished) {
    unfinished = false;
    EACH_ITEM {
      windows[i].continue_with(Window(share.in, from[i] += share.gap, filled[i] < 16), filled[i]);
      filled[i] += op::minimum<index_t>(width, 16);
      unfinished |= filled[i] < 16;
    }
  }
  EACH_ITEM if (own + i * WARP * 16 < share.end) store<4, 16>((u32*)(share.out + own) + i * WARP * 4, windows[i].words);
}

// For narrow bands, a block stages its tile in shared memory with 16-byte loads.
template <class T, bool PADDED> struct Stage {
  static constexpr u32 PAD = !PADDED ? 0 : sizeof(T) < 4 ? 4 : sizeof(T), BATCH = 4;
  index_t first_row;
  u32 rows, stride, skew;

  // Padding after every 128 bytes keeps a column's elements in different banks.
  static DEVICE u8* staged(u32 byte) { return (u8*)shared_memory + byte + byte / 128 * PAD; }

  DEVICE Stage(u32 block, const Matrix& matrix) : first_row((index_t)block * (index_t)matrix.tile_rows), stride(matrix.stride) {
    rows = op::minimum<index_t>(matrix.tile_rows, (index_t)matrix.rows - first_row);
    const u64 first_byte = (u64)(first_row * stride) * sizeof(T);
    skew = first_byte % 16;
    const u32 bytes = skew + rows * stride * sizeof(T);
    const u8* in = pointer<u8>(matrix.address) + (first_byte - skew);
    for (u32 first = threadIdx.x * 16; first + 16 <= bytes; first += BATCH * THREADS * 16) {
      uint4 vectors[BATCH];
      UNROLL for (u32 n = 0; n < BATCH; ++n) {
        const u32 at = first + n * THREADS * 16;
        vectors[n] = at + 16 <= bytes ? fetch((const uint4*)(in + at)) : uint4{};
      }
      UNROLL for (u32 n = 0; n < BATCH; ++n) {
        const u32 at = first + n * THREADS * 16;
        if (at + 16 > bytes) break;
        if constexpr (PAD % 16 == 0) *(uint4*)staged(at) = vectors[n];
        else {
          typedef typename Chunk<PAD>::type Piece;
          UNROLL for (u32 piece = 0; piece < 16 / PAD; ++piece) ((Piece*)staged(at))[piece] = unpack<Piece>(vectors[n], piece);
        }
      }
    }
    if (threadIdx.x < bytes % 16) *staged(bytes - 1 - threadIdx.x) = fetch(in + (bytes - 1 - threadIdx.x));
  }

  // The tile's share of one band.
  struct Columns {
    u32 origin, width, reciprocal, gap;
    T* out;

    DEVICE T operator[](u32 at) const { return *(const T*)staged(origin + at * sizeof(T) + __umulhi(2 * at, reciprocal) * gap); }

    template <u32 LANES> DEVICE void copy(u32 at) const {
      T values[LANES];
      EACH_LANE values[l] = (*this)[at + l];
      if constexpr (LANES == 1) out[at] = values[0];
      else store<LANES, LANES * sizeof(T)>(out + at, values);
    }
  };

  DEVICE Columns columns(const Band& band) const {
    const u32 width = band.width.size();
    // Positions in a tile are so small that dividing them needs no shift.
    const u32 reciprocal = ((index_t)band.width.reciprocal >> (8 * sizeof(index_t) - 32) >> (u32)band.width.shift) + 1;
    const u32 origin = skew + (u32)band.start * sizeof(T), gap = (stride - width) * sizeof(T);
    return {origin, width, reciprocal, gap, pointer<T>(band.address) + first_row * width};
  }
};

// For a few narrow bands: a warp takes a run of chunks, band by band. A store packs LANES units.
template <class T, u32 LANES> DEVICE void stage_bands(u32 block, const Matrix& matrix, const Band* bands) {
  const Stage<T, true> stage(block, matrix);
  __syncthreads();
  const u32 warp = threadIdx.x / WARP, chunks = matrix.chunks.size(), last = chunks * (warp + 1) / WARPS;
  u32 chunk = chunks * warp / WARPS;
  for (u32 number = band_of(bands, matrix.bands, chunk); chunk < last; ++number) {
    const auto share = stage.columns(bands[number]);
    const u32 stop = number + 1 < (u32)matrix.bands ? op::minimum<u32>(last, bands[number + 1].first_chunk) : last;
    const u32 base = bands[number].first_chunk, end = op::minimum((stop - base) * (WARP * LANES), stage.rows * share.width);
    u32 at = ((chunk - base) * WARP + threadIdx.x % WARP) * LANES;
    _Pragma("unroll 2")
    for (; at + LANES <= end; at += WARP * LANES) share.template copy<LANES>(at);
    if constexpr (LANES > 1) {
      _Pragma("unroll 1") for (; at < end; ++at) share.template copy<1>(at);
    }
    chunk = stop;
  }
}

// For many narrow bands, whose shares are too short for a warp each: a chunk is one store of LANES units, for a thread.
// Shared memory also holds each band's place in the tile, and the band of each chunk.
template <class T, u32 LANES, bool PADDED>
DEVICE void deal_bands(u32 block, const Matrix& matrix, const Band* bands, u32 tile_bytes) {
  struct alignas(16) Entry { u32 origin, width, reciprocal, first; };
  const Stage<T, PADDED> stage(block, matrix);
  const u32 count = matrix.bands, each = (u32)matrix.tile_rows / LANES;
  Entry* entries = (Entry*)((u8*)shared_memory + tile_bytes);
  T** outs = (T**)(entries + count);
  u16* owners = (u16*)(outs + count);  // One for `each` chunks, which is what a column fills.
  for (u32 number = threadIdx.x; number < count; number += THREADS) {
    const auto share = stage.columns(bands[number]);
    const u32 first = bands[number].first_chunk;
    entries[number] = {share.origin, share.width, share.reciprocal, first};
    outs[number] = share.out;
    for (u32 column = 0, start = first / each; column < share.width; ++column) owners[start + column] = number;
  }
  __syncthreads();
  const u32 chunks = matrix.chunks.size(), reciprocal = (1u << 31) / each + 1;
  for (u32 chunk = threadIdx.x; chunk < chunks; chunk += THREADS) {
    const u32 number = owners[__umulhi(2 * chunk, reciprocal)];
    const Entry entry = entries[number];
    const u32 gap = (stage.stride - entry.width) * sizeof(T), end = stage.rows * entry.width;
    const typename Stage<T, PADDED>::Columns share = {entry.origin, entry.width, entry.reciprocal, gap, pointer<T>((i64)outs[number])};
    u32 at = (chunk - entry.first) * LANES;
    if (at + LANES <= end) {
      share.template copy<LANES>(at);
    } else {
      _Pragma("unroll 1") for (; at < end; ++at) share.template copy<1>(at);
    }
  }
}

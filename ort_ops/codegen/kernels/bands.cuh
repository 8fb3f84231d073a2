// Copies bands of columns of one matrix to an output each. The rows are taken a tile at a time, and a tile's share of
// each output is cut into chunks, one for a warp. T is the widest unit that all offsets allow, and a thread packs
// LANES of them into one store.

struct Band {
  i64 address, first_chunk, start;
  Divisor width;
};

struct Matrix {
  i64 address, rows, stride, tile_rows, bands;
  Divisor chunks;  // In a tile.
};

DEVICE u32 band_of(const Band* bands, u32 count, index_t chunk) {
  u32 low = 0;
  while (count > 1) {
    const u32 half = count / 2;
    if ((index_t)bands[low + half].first_chunk <= chunk) low += half;
    count -= half;
  }
  return low;
}

// Copies ITEMS packs a thread, from position `first` of a tile's share of a band, which ends at `end`.
template <u32 ITEMS, u32 LANES, class T, class Read>
DEVICE void copy_chunk(T* out, const Band& band, index_t stride, index_t first, index_t end, Read read) {
  const index_t width = band.width.size(), gap = stride - width;
  T values[ITEMS][LANES];
  first += threadIdx.x % WARP * LANES;
  EACH_ITEM {
    const index_t at = first + i * WARP * LANES, row = band.width.quotient(at);
    index_t left = width - (at - row * width), from = at + row * gap + (index_t)band.start;
    EACH_LANE {
      values[i][l] = at + l < end ? read(from) : T{};
      ++from;
      if (--left == 0) left = width, from += gap;
    }
  }
  EACH_ITEM {
    const index_t at = first + i * WARP * LANES;
    if constexpr (LANES == 1) {
      if (at < end) out[at] = values[i][0];
    } else if (at + LANES <= end) {
      store<LANES, LANES * sizeof(T)>(out + at, values[i]);
    } else {
      EACH_LANE if (at + l < end) out[at + l] = values[i][l];
    }
  }
}

// For wide bands: a warp reads its chunk straight from memory.
template <class T, u32 ITEMS, u32 LANES> DEVICE void copy_bands(u32 block, const Matrix& matrix, const Band* bands) {
  index_t tile = (index_t)block * WARPS + threadIdx.x / WARP;
  const index_t chunk = matrix.chunks.peel(tile), first_row = tile * (index_t)matrix.tile_rows;
  if (first_row >= (index_t)matrix.rows) return;
  const index_t rows = op::minimum<index_t>(matrix.tile_rows, (index_t)matrix.rows - first_row);
  const Band& band = bands[band_of(bands, matrix.bands, chunk)];
  const T* in = pointer<T>(matrix.address) + first_row * (index_t)matrix.stride;
  copy_chunk<ITEMS, LANES>(pointer<T>(band.address) + first_row * band.width.size(), band, matrix.stride,
                           (chunk - (index_t)band.first_chunk) * (ITEMS * WARP * LANES), rows * band.width.size(),
                           [&](index_t at) { return __ldg(in + at); });
}

// For narrow bands: a block stages its tile in shared memory with 16-byte loads.
template <class T, u32 ITEMS, u32 LANES> DEVICE void stage_bands(u32 block, const Matrix& matrix, const Band* bands) {
  // Padding after every 128 bytes keeps a column's elements in different banks.
  constexpr u32 PAD = sizeof(T) < 4 ? 4 : sizeof(T), BATCH = 4;
  typedef typename Chunk<PAD>::type Piece;
  const auto staged = [](u32 byte) { return (u8*)shared_memory + byte + byte / 128 * PAD; };

  const index_t first_row = (index_t)block * (index_t)matrix.tile_rows, stride = matrix.stride;
  const u32 rows = op::minimum<index_t>(matrix.tile_rows, (index_t)matrix.rows - first_row);
  const u64 first_byte = (u64)(first_row * stride) * sizeof(T);
  const u32 skew = first_byte % 16, bytes = skew + rows * (u32)stride * sizeof(T);
  const u8* in = pointer<u8>(matrix.address) + (first_byte - skew);

  for (u32 first = threadIdx.x * 16; first + 16 <= bytes; first += BATCH * THREADS * 16) {
    uint4 vectors[BATCH];
    UNROLL for (u32 n = 0; n < BATCH; ++n) {
      const u32 at = first + n * THREADS * 16;
      vectors[n] = at + 16 <= bytes ? __ldg((const uint4*)(in + at)) : uint4{};
    }
    UNROLL for (u32 n = 0; n < BATCH; ++n) {
      const u32 at = first + n * THREADS * 16;
      if (at + 16 > bytes) break;
      if constexpr (PAD == 16) *(uint4*)staged(at) = vectors[n];
      else {
        UNROLL for (u32 piece = 0; piece < 16 / PAD; ++piece) ((Piece*)staged(at))[piece] = unpack<Piece>(vectors[n], piece);
      }
    }
  }
  if (threadIdx.x < bytes % 16) *staged(bytes - 1 - threadIdx.x) = __ldg(in + (bytes - 1 - threadIdx.x));
  __syncthreads();

  const u32 warp = threadIdx.x / WARP, chunks = matrix.chunks.size(), last = chunks * (warp + 1) / WARPS;
  u32 chunk = chunks * warp / WARPS;
  for (u32 number = band_of(bands, matrix.bands, chunk); chunk < last; ++number) {
    const Band band = bands[number];
    const u32 stop = number + 1 < (u32)matrix.bands ? op::minimum<u32>(last, bands[number + 1].first_chunk) : last;
    T* out = pointer<T>(band.address) + first_row * band.width.size();
    _Pragma("unroll 1")
    for (; chunk < stop; ++chunk) {
      copy_chunk<ITEMS, LANES>(out, band, stride, (chunk - (u32)band.first_chunk) * (ITEMS * WARP * LANES),
                               rows * band.width.size(),
                               [&](u32 at) { return *(const T*)staged(skew + at * sizeof(T)); });
    }
  }
}

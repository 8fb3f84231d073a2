// One-hot in a single pass: a block fills a tile in shared memory with `off`, sets the few elements that are `on`,
// and writes the tile out with 16-byte stores. The output is [outer, depth, inner].

constexpr u32 HOT_TILE_BYTES = 16384;

struct HotLayout {
  Divisor plane, inner;  // depth * inner, and inner.
  i64 depth, count;
};

// The indices that can fall into a tile.
struct Candidates {
  index_t first, end;

  DEVICE index_t position(u32 item) const { return first + item * THREADS; }
  DEVICE bool live(u32 item) const { return position(item) < end; }
};

template <u32 ITEMS, class T, class Indices>
DEVICE void scatter_hot(u32 block, T* out, const HotLayout& layout, T off, T on, Indices read) {
  constexpr u32 LANES = 16 / sizeof(T), TILE = HOT_TILE_BYTES / sizeof(T);
  T* tile = (T*)shared_memory;
  const index_t start = (index_t)block * TILE, inner = layout.inner.size();
  const u32 size = op::minimum<index_t>(TILE, (index_t)layout.count - start);

  T offs[LANES];
  EACH_LANE offs[l] = off;
  UNROLL for (u32 at = 0; at < TILE; at += THREADS * LANES) store<LANES, 16>(tile + at + threadIdx.x * LANES, offs);
  __syncthreads();

  Candidates at = {layout.plane.quotient(start) * inner + threadIdx.x,
                   (layout.plane.quotient(start + size - 1) + 1) * inner};
  for (; at.first < at.end; at.first += ITEMS * THREADS) {
    i64 indices[ITEMS];
    read(at, indices);
    EACH_ITEM {
      index_t outer = at.position(i);
      const index_t within = layout.inner.peel(outer);
      const index_t hot = outer * layout.plane.size() + (index_t)indices[i] * inner + within - start;
      if (at.live(i) && op::inside(indices[i], layout.depth) && hot < size) tile[hot] = on;
    }
  }
  __syncthreads();

  UNROLL for (u32 first = 0; first < TILE; first += THREADS * LANES) {
    const u32 own = first + threadIdx.x * LANES;
    if (own + LANES <= size) *(uint4*)(out + start + own) = *(const uint4*)(tile + own);
  }
  if (threadIdx.x < size % LANES) out[start + size - 1 - threadIdx.x] = tile[size - 1 - threadIdx.x];
}

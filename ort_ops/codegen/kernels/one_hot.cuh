// One-hot in a single pass: a block fills a tile in shared memory with `off`, sets the few elements that are `on`,
// and writes the tile out with 16-byte stores. The output is [outer, depth, inner].

constexpr u32 STRETCH_BYTES = 8192, SLOT_BYTES = 2048;

struct HotLayout {
  Divisor plane, inner;  // depth * inner, and inner.
  i64 depth, count;
};

struct Candidates {
  index_t first, end;

  DEVICE index_t position(u32 item) const { return first + item * THREADS; }
  DEVICE bool live(u32 item) const { return position(item) < end; }
};

// Fills `bytes` of the tile with `off`. Then calls `mark(position, index)` for the indices from `first` to `end`.
template <u32 ITEMS, class T, class Indices, class Mark>
DEVICE void build_tile(u32 bytes, T off, index_t first, index_t end, Indices read, Mark mark) {
  constexpr u32 LANES = 16 / sizeof(T);
  Candidates at = {first + threadIdx.x, end};
  i64 indices[ITEMS];
  read(at, indices);
  T offs[LANES];
  EACH_LANE offs[l] = off;
  UNROLL for (u32 done = 0; done < bytes / 16; done += THREADS) {
    if (done + threadIdx.x < bytes / 16) store<LANES, 16>((T*)(shared_memory + done + threadIdx.x), offs);
  }
  __syncthreads();
  while (true) {
    EACH_ITEM if (at.live(i)) mark(at.position(i), indices[i]);
    if ((at.first += ITEMS * THREADS) >= end) break;
    read(at, indices);
  }
  __syncthreads();
}

// For a short inner axis: a tile is a stretch of the output.
template <u32 ITEMS, class T, class Indices>
DEVICE void one_hot_stretch(u32 block, T* out, const HotLayout& layout, T off, T on, Indices read) {
  constexpr u32 LANES = 16 / sizeof(T), TILE = STRETCH_BYTES / sizeof(T);
  T* tile = (T*)shared_memory;
  const index_t start = (index_t)block * TILE, inner = layout.inner.size();
  const u32 size = op::minimum<index_t>(TILE, (index_t)layout.count - start);
  const index_t first = layout.plane.quotient(start) * inner, end = (layout.plane.quotient(start + size - 1) + 1) * inner;

  build_tile<ITEMS>(STRETCH_BYTES, off, first, end, read, [&](index_t outer, i64 index) {
    const index_t within = layout.inner.peel(outer);
    const index_t hot = outer * layout.plane.size() + (index_t)index * inner + within - start;
    if (op::inside(index, layout.depth) && hot < size) tile[hot] = on;
  });

  UNROLL for (u32 done = 0; done < TILE; done += THREADS * LANES) {
    const u32 own = done + threadIdx.x * LANES;
    if (own + LANES <= size) *(uint4*)(out + start + own) = *(const uint4*)(tile + own);
  }
  if (threadIdx.x < size % LANES) out[start + size - 1 - threadIdx.x] = tile[size - 1 - threadIdx.x];
}

struct HotGrid {
  i64 class_bits, depth, inner;  // A tile has 2^class_bits classes.
  // Tiles run in this order. Neighbours along the columns complete each other's sectors before those leave the cache,
  // and the classes then find the same indices there.
  Divisor near_columns, class_tiles, far_columns;
};

// For a long inner axis: a tile is the same columns of several classes, with a slot for each warp to write out.
// A slot is shifted as far off alignment as its place in the output is.
template <u32 ITEMS, class T, class Indices>
DEVICE void one_hot_classes(u32 block, T* out, const HotGrid& grid, T off, T on, Indices read) {
  constexpr u32 LANES = 16 / sizeof(T), SLOT = SLOT_BYTES / sizeof(T), PITCH = SLOT + LANES;
  T* tile = (T*)shared_memory;
  const u32 bits = grid.class_bits, columns = SLOT * WARPS >> bits;
  const index_t depth = grid.depth, inner = grid.inner;
  index_t outer = block;
  const index_t near = grid.near_columns.peel(outer), first_class = grid.class_tiles.peel(outer) << bits;
  const index_t first_column = (grid.far_columns.peel(outer) * grid.near_columns.size() + near) * columns;
  if (first_column >= inner) return;
  const u32 classes = op::minimum<index_t>(1 << bits, depth - first_class);
  const u32 width = op::minimum<index_t>(columns, inner - first_column);
  const index_t corner = (outer * depth + first_class) * inner + first_column, first = outer * inner + first_column;

  build_tile<ITEMS>(WARPS * PITCH * sizeof(T), off, first, first + width, read, [&](index_t position, i64 index) {
    const u32 column = position - first, own_class = index - first_class;
    const u32 slot = column / SLOT << bits | own_class, skew = (corner + own_class * inner) % LANES;
    if ((u64)index - first_class < classes) tile[slot * PITCH + skew + column % SLOT] = on;
  });

  const u32 slot = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const u32 own_class = slot & ((1 << bits) - 1), column = (slot >> bits) * SLOT;
  if (own_class >= classes || column >= width) return;
  const index_t start = corner + own_class * inner + column;
  const u32 skew = start % LANES, end = skew + op::minimum(SLOT, width - column);
  out += start - skew;
  tile += slot * PITCH;
  UNROLL for (u32 done = 0; done < SLOT; done += WARP * LANES) {
    const u32 own = done + lane * LANES;
    if (own >= skew && own + LANES <= end) *(uint4*)(out + own) = *(const uint4*)(tile + own);
  }
  // Half of the warp writes the ragged head, and half the tail.
  const u32 edge = lane < 16 ? lane : end / LANES * LANES + lane - 16;
  if (skew <= edge && edge < end && (lane >= 16 || (skew && lane < LANES))) out[edge] = tile[edge];
}

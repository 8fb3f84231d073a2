// What the two matrix products for few rows share: a block's tile of the result, and how its sums come together.
//
// Each warp multiplies the whole tile over its own share of the inner axis, so warps share no weights and need no
// barrier until they have finished. Their partial sums then meet in shared memory, in a fixed order. Where the result
// has too few tiles to fill the card, a cluster of blocks shares one. Products that an output reads together, such as a
// gate and what it gates, are a group: they have one tile, and divide the warps among them.

// A right factor, in the kernel's arguments. `stride` is that of its outer axis.
struct Weight { i64 address, stride, columns, first_tile; };

template <u32 COUNT> struct alignas(4 * COUNT) Floats { f32 at[COUNT]; };

// A warp has REGION bytes of shared memory, and leaves its sums there in rows of PITCH. A thread finishes vectors of
// LANES columns.
template <u32 ROWS_, u32 COLUMNS_, u32 GROUPS, u32 MEMBERS, u32 CLUSTER, u32 REGION, u32 PITCH, u32 LANES> struct Tile {
  static constexpr u32 ROWS = ROWS_, COLUMNS = COLUMNS_;
  static constexpr u32 TEAM = WARPS / MEMBERS, SPLITS = TEAM * CLUSTER;
  static constexpr u32 ACROSS = COLUMNS / LANES, VECTORS = ROWS * ACROSS, SHARE = (VECTORS + CLUSTER - 1) / CLUSTER;
  static constexpr u32 ITEMS = (SHARE + THREADS - 1) / THREADS;
  static constexpr u32 INBOX_BYTES = CLUSTER > 1 ? (4 * MEMBERS * CLUSTER * SHARE * LANES + 15) / 16 * 16 : 0;
  typedef Floats<LANES> Vector;

  u32 lane, warp, rank, split, group, rows, columns, first_row, first_column, stride;
  i64 weights;
  Vector sums[MEMBERS][ITEMS];

  DEVICE Tile(u32 block, u32 rows, u32 row_tiles, const Weight* table) : rows(rows) {
    lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, rank = block % CLUSTER, split = rank * TEAM + warp % TEAM;
    const u32 tile = block / CLUSTER / row_tiles;
    group = 0;
    UNROLL for (u32 g = 1; g < GROUPS; ++g) group += tile >= (u32)table[g * MEMBERS].first_tile;
    const Weight& own = table[group * MEMBERS + (MEMBERS > 1 ? warp / TEAM : 0)];
    weights = own.address, stride = own.stride, columns = own.columns;
    first_row = block / CLUSTER % row_tiles * ROWS, first_column = (tile - (u32)own.first_tile) * COLUMNS;
  }

  // A block may write to another only once that has started.
  DEVICE void join() const {
    if constexpr (CLUSTER > 1) join_cluster();
  }

  DEVICE u8* region(u32 of) const { return (u8*)shared_memory + of * REGION; }
  DEVICE u8* spare() const { return region(WARPS) + INBOX_BYTES; }
  DEVICE f32* partial(u32 row, u32 column) const { return (f32*)region(warp) + row * PITCH + column; }
  // One block of each row of tiles writes what the prologue gives.
  DEVICE bool writes_left() const { return group == 0 && first_column == 0 && rank == 0; }

  DEVICE u32 place(u32 item) const { return rank * SHARE + threadIdx.x + item * THREADS; }
  DEVICE u32 row(u32 item) const { return first_row + place(item) / ACROSS; }
  DEVICE u32 vector(u32 item) const { return first_column / LANES + place(item) % ACROSS; }
  DEVICE bool owns(u32 item) const { return threadIdx.x + item * THREADS < SHARE && place(item) < VECTORS; }
  DEVICE bool live(u32 item, u32 of) const {
    return group == of && owns(item) && row(item) < rows && vector(item) * LANES < columns;
  }

  template <u32 COUNT> DEVICE static Vector total(const void* first, u32 step_bytes) {
    Vector sum = *(const Vector*)first;
    UNROLL for (u32 n = 1; n < COUNT; ++n) {
      const Vector next = *(const Vector*)((const u8*)first + n * step_bytes);
      EACH_LANE sum.at[l] += next.at[l];
    }
    return sum;
  }

  DEVICE Vector total_of_warps(u32 member, u32 at) const {
    return total<TEAM>((const f32*)region(member * TEAM) + at / ACROSS * PITCH + at % ACROSS * LANES, REGION);
  }

  // Adds up the partial sums of this thread's items.
  DEVICE void gather() {
    __syncthreads();
    Vector* inbox = (Vector*)region(WARPS);
    if constexpr (CLUSTER > 1) {
      UNROLL for (u32 first = 0; first < VECTORS; first += THREADS) {
        const u32 at = first + threadIdx.x;
        UNROLL for (u32 m = 0; m < MEMBERS; ++m) {
          if (at < VECTORS) *in_block(inbox + (m * CLUSTER + rank) * SHARE + at % SHARE, at / SHARE) = total_of_warps(m, at);
        }
      }
      sync_cluster();
    }
    UNROLL for (u32 m = 0; m < MEMBERS; ++m) EACH_ITEM {
      if (!owns(i)) sums[m][i] = {};
      else if (CLUSTER == 1) sums[m][i] = total_of_warps(m, place(i));
      else sums[m][i] = total<CLUSTER>(inbox + m * CLUSTER * SHARE + threadIdx.x + i * THREADS, SHARE * sizeof(Vector));
    }
  }
};

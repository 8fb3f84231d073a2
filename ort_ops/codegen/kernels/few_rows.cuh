// What the two matrix products for few rows share: a block's tile of the result, and how its sums come together.
//
// Each warp multiplies the whole tile over its own share of the inner axis, so warps share no weights and need no
// barrier until they have finished. Their partial sums then meet in shared memory, in a fixed order. Where the result
// has too few tiles to fill the card, a cluster of blocks shares one. Products that an output reads together, such as a
// gate and what it gates, are a group: they have one tile, and divide the warps among them.

// A right factor, in the kernel's arguments. `stride` is that of its outer axis.
struct Weight { i64 address, stride, columns, first_tile; };

#if __CUDA_ARCH__ >= 800
// A cache policy for weights, which are read once.
DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
#endif

template <u32 COUNT> struct alignas(4 * COUNT) Floats { f32 at[COUNT]; };

// Counts the bytes that the blocks of a cluster send to this one. That is quicker than a barrier of the cluster.
struct alignas(16) Inbox {
  u64 barrier;

#ifdef __CUDA_ARCH__
  DEVICE static u32 address(const void* own) { return (u32)__cvta_generic_to_shared(own); }
  DEVICE static u32 address(const void* own, u32 rank) {
    u32 far;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(far) : "r"(address(own)), "r"(rank));
    return far;
  }

  // Returns once every block of the cluster has opened its own.
  DEVICE void open(u32 bytes) {
    const u32 own = address(this);
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(own) : "memory");
    __syncthreads();  // That becomes an instruction of the whole warp, which racecheck does not order before the next.
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1; fence.mbarrier_init.release.cluster;"
                   ::"r"(own), "r"(bytes) : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  }

  template <u32 COUNT> DEVICE void send(u32 rank, Floats<COUNT>* to, Floats<COUNT> sums) {
    const u32 there = address(to, rank), counter = address(this, rank);
    const f32* at = sums.at;
#define SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
    if constexpr (COUNT == 4)
      asm volatile(SEND ".v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
                   ::"r"(there), "r"(counter), "f"(at[0]), "f"(at[1]), "f"(at[2]), "f"(at[3]) : "memory");
    else if constexpr (COUNT == 2)
      asm volatile(SEND ".v2.f32 [%0], {%2, %3}, [%1];" ::"r"(there), "r"(counter), "f"(at[0]), "f"(at[1]) : "memory");
    else asm volatile(SEND ".f32 [%0], %2, [%1];" ::"r"(there), "r"(counter), "f"(at[0]) : "memory");
#undef SEND
  }

  DEVICE void receive() {
    for (u32 done = 0; !done;) {
      asm volatile("{ .reg .pred full; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 full, [%1], 0;"
                   "selp.u32 %0, 1, 0, full; }" : "=r"(done) : "r"(address(this)) : "memory");
    }
  }
#else
  void open(u32) {}
  template <class Sums> void send(u32 rank, Sums* to, Sums sums) { *(Sums*)emulated_in_block(to, rank) = sums; }
  void receive() { sync_cluster(); }
#endif
};

// A warp has REGION bytes of shared memory, and leaves its sums there in rows of PITCH. A thread finishes vectors of
// LANES columns.
template <u32 ROWS_, u32 COLUMNS_, u32 GROUPS, u32 MEMBERS, u32 CLUSTER, u32 REGION, u32 PITCH, u32 LANES> struct Tile {
  static constexpr u32 ROWS = ROWS_, COLUMNS = COLUMNS_;
  static constexpr u32 TEAM = WARPS / MEMBERS, SPLITS = TEAM * CLUSTER;
  static constexpr u32 ACROSS = COLUMNS / LANES, VECTORS = ROWS * ACROSS, SHARE = VECTORS / CLUSTER;
  static constexpr u32 ITEMS = (SHARE + THREADS - 1) / THREADS;
  static constexpr u32 MAIL_BYTES = 4 * MEMBERS * VECTORS * LANES;
  static_assert(VECTORS % CLUSTER == 0);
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

  DEVICE void join() const {
    if constexpr (CLUSTER > 1) inbox().open(MAIL_BYTES);
  }

  DEVICE u8* region(u32 of) const { return (u8*)shared_memory + of * REGION; }
  DEVICE Inbox& inbox() const { return *(Inbox*)(region(WARPS) + MAIL_BYTES); }
  DEVICE u8* spare() const { return CLUSTER > 1 ? (u8*)(&inbox() + 1) : region(WARPS); }
  DEVICE f32* partial(u32 row, u32 column) const { return (f32*)region(warp) + row * PITCH + column; }
  // One block of each row of tiles writes what the prologue gives.
  DEVICE bool writes_left() const { return group == 0 && first_column == 0 && rank == 0; }

  DEVICE u32 place(u32 item) const { return rank * SHARE + threadIdx.x + item * THREADS; }
  DEVICE u32 row(u32 item) const { return first_row + place(item) / ACROSS; }
  DEVICE u32 vector(u32 item) const { return first_column / LANES + place(item) % ACROSS; }
  DEVICE bool owns(u32 item) const { return threadIdx.x + item * THREADS < SHARE; }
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
    Vector* mail = (Vector*)region(WARPS);
    if constexpr (CLUSTER > 1) {
      UNROLL for (u32 first = 0; first < VECTORS; first += THREADS) {
        const u32 at = first + threadIdx.x;
        UNROLL for (u32 m = 0; m < MEMBERS; ++m) {
          if (at < VECTORS) inbox().send(at / SHARE, mail + (m * CLUSTER + rank) * SHARE + at % SHARE, total_of_warps(m, at));
        }
      }
      inbox().receive();
    }
    UNROLL for (u32 m = 0; m < MEMBERS; ++m) EACH_ITEM {
      if (!owns(i)) sums[m][i] = {};
      else if (CLUSTER == 1) sums[m][i] = total_of_warps(m, place(i));
      else sums[m][i] = total<CLUSTER>(mail + m * CLUSTER * SHARE + threadIdx.x + i * THREADS, SHARE * sizeof(Vector));
    }
  }
};

// Products of many rows on Hopper, with any pointwise epilogue. A block stays, and takes tile after tile of 128 rows.
//
// It has three teams of four warps. Two multiply, 64 rows each, from a ring of stages that are a panel deep, and leave
// their rounded sums in shared memory. The third runs the epilogue on those meanwhile, so the tensor cores never wait for
// it. One of the multiplying warps also has the copy engine refill each stage: a thirteenth warp would leave too few
// registers for the widest product. Products that an output reads together, such as a gate and what it gates, are a
// group: they divide a tile's panels among them.
//
// A product with too few such tiles to fill the card has short ones, of 64 rows, and a block for each. Only the first
// team multiplies then, the second loads, and all three share the epilogue. Where even those are too few, the blocks of a
// cluster divide a tile's inner axis, and the first adds the others' sums to its own, in a fixed order.

constexpr u32 TEAM = 128;

// `depth` is a block's share of the inner axis. What it has beyond the factors' end reads as zeros.
struct Tiling { i64 maps, rows, depth, row_tiles, column_tiles; };

// The table has the left factor and then the right ones, group by group. `firsts` is each group's first column of tiles.
template <class T, u32 TEAMS, u32 PANELS, u32 CLUSTER, u32 STAGES, u32 GROUPS, u32 MEMBERS, bool TRANSPOSED>
struct ManyRows {
  static constexpr u32 ROWS = TEAMS * PANEL, MAPS = 1 + GROUPS * MEMBERS, PASSES = PANELS / MEMBERS, SUMS = PANELS * PANEL / 2;
  static constexpr u32 STAGE_BYTES = (TEAMS + PANELS) * PANEL_BYTES;
  // The tiles that run together lie in a band of so many rows of tiles, so that what they read stays in the L2 cache.
  static constexpr u32 BAND = 16;
  static constexpr u32 PREFETCHED_DEPTH = 2048 / CLUSTER;
  static_assert(TEAMS == 1 || CLUSTER == 1);

  struct Shared {
    u8 stages[STAGES][TEAMS + PANELS][PANEL_BYTES], results[TEAMS][PANELS][PANEL_BYTES];
    TensorMap maps[MAPS];
    Barrier filled[STAGES], used[STAGES], summed[2], finished[2];
  };

  struct Ring {
    u32 stage = 0, parity = 0;
    DEVICE void advance() {
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
  };

  const Tiling& tiling;
  const i64* firsts;
  Shared& shared;
  u32 team;
  u32 tile, group, first_row, first_column;  // What this warp is loading or finishing.
  u32 half, pass;                            // The part of it that the epilogue is at.
  TensorMap* maps;
  Ring loading;
  u32 depth_loaded;

  DEVICE ManyRows(const Tiling& tiling, const i64* firsts) : tiling(tiling), firsts(firsts), shared(*(Shared*)shared_memory) {
    team = __shfl_sync(WHOLE_WARP, threadIdx.x / TEAM, 0), tile = blockIdx.x / CLUSTER;
    if (threadIdx.x == 0) {
      UNROLL for (u32 n = 0; n < STAGES; ++n) shared.filled[n].start(1), shared.used[n].start(TEAMS * TEAM / WARP);
      UNROLL for (u32 n = 0; n < 2; ++n) shared.summed[n].start(TEAM), shared.finished[n].start(TEAM);
      show_barriers();
    }
    __syncthreads();
    if constexpr (CLUSTER > 1) inbox().open(rank() == 0, (CLUSTER - 1) * SUMS * TEAM * sizeof(f32));
  }

  DEVICE static u32 rank() { return blockIdx.x % CLUSTER; }
  DEVICE u32 first_depth() const { return rank() * (u32)tiling.depth; }
  DEVICE Inbox inbox() const { return {(u64*)(&shared + 1)}; }

  DEVICE u32 tiles() const { return (u32)tiling.row_tiles * (u32)tiling.column_tiles; }
  DEVICE u32 row_tile() const { return (first_row + ROWS - 1) / ROWS; }

  // The last rows come first. The kernel before wrote those last and the next reads them last, which suits the L2 cache.
  DEVICE void locate() {
    const u32 place = tiles() - 1 - tile, band_tiles = BAND * (u32)tiling.column_tiles;
    const u32 band = place / band_tiles, within = place - band * band_tiles;
    const u32 height = op::minimum(BAND, (u32)tiling.row_tiles - band * BAND), column = within / height;
    group = 0;
    UNROLL for (u32 g = 1; g < GROUPS; ++g) group += column >= (u32)firsts[g];
    first_row = (band * BAND + within - column * height) * ROWS;
    // The copy engine is slow to fill in rows that are not there, so the last short tile overlaps the one before.
    if (TEAMS == 1) first_row = op::minimum(first_row, (u32)tiling.rows - ROWS);
    first_column = (column - (u32)firsts[group]) * PASSES * PANEL;
  }

  // Plans hold only integers, so each block makes its own maps, in scratch memory. That takes half a microsecond.
  DEVICE void make_maps(const Matrix* table) {
    const u32 lane = threadIdx.x % WARP;
    if (lane < MAPS) describe_matrix(shared.maps + lane, table[lane]);
    __syncwarp();
    await_inputs();
    maps = pointer<TensorMap>(tiling.maps) + blockIdx.x * MAPS;
    for (u32 n = lane; n < 8 * MAPS; n += WARP) maps[n / 8].opaque[n % 8] = shared.maps[n / 8].opaque[n % 8];
    publish_maps();
    __syncwarp();
    UNROLL for (u32 n = 0; n < MAPS; ++n) adopt_map(maps + n);
    await_maps();
    depth_loaded = 0;
    locate();
  }

  DEVICE bool is_loader() const { return __shfl_sync(WHOLE_WARP, threadIdx.x / WARP, 0) == TEAM / WARP; }

  // Brings the right factors into the L2 cache while the launch before runs. The blocks of a column share that work.
  DEVICE void prefetch_rights(const Matrix* table) {
    constexpr u32 SECTOR = 16, ACROSS = PANEL / SECTOR;
    const u32 sectors = (op::minimum((u32)tiling.depth, PREFETCHED_DEPTH) + PANEL - 1) / PANEL * PANEL * ACROSS;
    locate();
    _Pragma("unroll 1") for (u32 n = row_tile() * TEAM + threadIdx.x % TEAM; n < sectors; n += (u32)tiling.row_tiles * TEAM) {
      UNROLL for (u32 p = 0; p < PANELS; ++p) {
        const Matrix& right = table[1 + group * MEMBERS + p / PASSES];
        const u32 depth = first_depth() + n / (PANEL * ACROSS) * PANEL, first = first_column + p % PASSES * PANEL;
        const u32 row = (TRANSPOSED ? first : depth) + n / ACROSS % PANEL, column = (TRANSPOSED ? depth : first) + n % ACROSS * SECTOR;
        if (row < right.rows && column < right.columns) prefetch(pointer<T>(right.address) + row * right.stride + column);
      }
    }
  }

  DEVICE void fill_stage(u32 depth) {
    Barrier* filled = shared.filled + loading.stage;
    shared.used[loading.stage].await(loading.parity ^ 1);
    if (elected()) {
      filled->announce(STAGE_BYTES);
      UNROLL for (u32 p = 0; p < TEAMS; ++p) copy_panel(shared.stages[loading.stage][p], maps, first_row + p * PANEL, depth, filled);
      UNROLL for (u32 p = 0; p < PANELS; ++p) {
        const u32 column = first_column + p % PASSES * PANEL;
        copy_panel(shared.stages[loading.stage][TEAMS + p], maps + 1 + group * MEMBERS + p / PASSES,
                   TRANSPOSED ? column : depth, TRANSPOSED ? depth : column, filled);
      }
    }
    __syncwarp();
    loading.advance();
  }

  DEVICE void load_stage() {
    if (tile >= tiles()) return;
    fill_stage(depth_loaded);
    if ((depth_loaded += PANEL) >= (u32)tiling.depth) {
      depth_loaded = 0, tile += gridDim.x;
      if (tile < tiles()) locate();
    }
  }

  DEVICE void release(u32 stage, bool loads) {
    if (threadIdx.x % WARP == 0) shared.used[stage].arrive();
    if (loads) load_stage();
  }

  // The first block gets the total. The other teams close the inbox in `finish_short`.
  DEVICE void add_up_cluster(f32* sums) const {
    const auto place = [&](u32 from, u32 n) { return inbox().content() + ((from - 1) * SUMS + n) * TEAM + 4 * threadIdx.x; };
    UNROLL for (u32 n = 0; n < SUMS; n += 4) {
      if (rank() != 0) inbox().send(place(rank(), n), sums + n);
    }
    inbox().close(rank() == 0);
    if (rank() != 0) return;
    UNROLL for (u32 from = 1; from < CLUSTER; ++from) UNROLL for (u32 n = 0; n < SUMS; n += 4) {
      const uint4 four = *(const uint4*)place(from, n);
      UNROLL for (u32 l = 0; l < 4; ++l) sums[n + l] += unpack<f32>(four, l);
    }
  }

  DEVICE void multiply(const Matrix* table, f32 scale) {
    const bool loads = TEAMS == 2 && is_loader();
    if (loads) {
      make_maps(table);
      _Pragma("unroll 1") for (u32 n = 0; n < STAGES; ++n) load_stage();
    }
    Ring ring;
    for (u32 own = blockIdx.x / CLUSTER, parity = 0; own < tiles(); own += gridDim.x, parity ^= 1) {
      f32 sums[SUMS];
      u32 last = 0;
      _Pragma("unroll 1") for (u32 depth = 0; depth < (u32)tiling.depth; depth += PANEL, ring.advance()) {
        const u64 left = describe_panel(shared.stages[ring.stage][team]);
        const u64 right = describe_panel(shared.stages[ring.stage][TEAMS], TRANSPOSED ? 16 : PANEL_BYTES);
        shared.filled[ring.stage].await(ring.parity);
        begin_group_mma<0>(sums);
        UNROLL for (u32 k = 0; k < 4; ++k) {
          group_mma<T, PANELS * PANEL, !TRANSPOSED>(sums, advanced(left, 32 * k), advanced(right, (TRANSPOSED ? 32 : 2048) * k), depth + k);
        }
        commit_group_mma();
        await_group_mma<0, 1>(sums);
        if (depth) release(last, loads);
        last = ring.stage;
      }
      await_group_mma<SUMS>(sums);
      release(last, loads);
      if constexpr (CLUSTER > 1) add_up_cluster(sums);

      const u32 lane = threadIdx.x % WARP, row = threadIdx.x % TEAM / WARP * 16 + lane % 16;
      shared.finished[team].await(parity ^ 1);
      UNROLL for (u32 n = 0; n < SUMS / 8; ++n) {
        u32 pairs[4];
        UNROLL for (u32 m = 0; m < 4; ++m) {
          const f32* two = sums + 8 * n + 2 * m;
          pairs[m] = scale == 1 ? pack_pair<T>(two[0], two[1]) : pack_pair<T>(two[0] * scale, two[1] * scale);
        }
        store_matrices(shared.results[team][n / 4] + 128 * row + 16 * ((n % 4 * 2 + lane / 16) ^ row % 8), pairs);
      }
      shared.summed[team].arrive();
    }
  }

  // Calls `epilogue` for each panel of each tile's outputs. A thread has one vector of columns, in four rows `i`.
  // The multiplying teams come here for the last tile, and take the first HELPED passes of their own halves.
  template <class Prefetch, class Epilogue> DEVICE void finish(Prefetch prefetch_inputs, Epilogue epilogue) {
    constexpr u32 HELPED = (2 * PASSES + 2) / 3;
    const u32 step = gridDim.x, turns = team < 2 ? (tiles() - 1 - blockIdx.x) / step : 0;
    const u32 halves = team < 2 ? team + 1 : 2;
    await_inputs();
    tile = blockIdx.x + turns * step;
    for (u32 parity = turns % 2; tile < tiles(); tile += step, parity ^= 1) {
      locate();
      _Pragma("unroll 1") for (half = 0; half < 2 && team == 2; ++half) {
        UNROLL for (pass = 0; pass < PASSES; ++pass) prefetch_inputs();
      }
      const u32 first = team == 2 && tile + step >= tiles() ? HELPED : 0, end = team < 2 ? HELPED : PASSES;
      _Pragma("unroll 1") for (half = team % 2; half < halves; ++half) {
        shared.summed[half].await(parity);
        _Pragma("unroll 1") for (pass = first; pass < end; ++pass) epilogue();
        if (team == 2) shared.finished[half].arrive();
      }
    }
  }

  // The same for a short tile, of which a thread has two rows.
  template <class Prefetch, class Epilogue> DEVICE void finish_short(Prefetch prefetch_inputs, Epilogue epilogue) {
    locate();
    await_inputs();
    _Pragma("unroll 1") for (half = 0; half < 2 && team == 2 && rank() == 0; ++half) {
      UNROLL for (pass = 0; pass < PASSES; ++pass) prefetch_inputs();
    }
    if (CLUSTER > 1 && team != 0) inbox().close(rank() == 0);
    if (rank() != 0) return;
    shared.summed[0].await(0);
    _Pragma("unroll 1") for (u32 part = 2 - team; part < 2 * PASSES; part += 3) half = part % 2, pass = part / 2, epilogue();
  }

  DEVICE u32 own_row(u32 i) const { return first_row + half * (ROWS / 2) + 16 * i + threadIdx.x % TEAM / 8; }
  // A row that is not there reads as the last one, so that no load needs a condition.
  DEVICE u32 row(u32 i) const { return op::minimum(own_row(i), (u32)tiling.rows - 1); }
  DEVICE u32 vector() const { return (first_column + pass * PANEL) / 8 + threadIdx.x % 8; }
  DEVICE bool has_row(u32 i) const { return TEAMS == 2 ? own_row(i) < (u32)tiling.rows : own_row(i) >= row_tile() * ROWS; }

  DEVICE void read(T* products, u32 member, u32 i) const {
    const u32 row = 16 * i + threadIdx.x % TEAM / 8 + (TEAMS == 2 ? 0 : half * (ROWS / 2));
    const uint4 raw = ((const uint4*)shared.results[TEAMS == 2 ? half : 0][member * PASSES + pass])[8 * row + (threadIdx.x % 8 ^ row % 8)];
    UNROLL for (u32 l = 0; l < 8; ++l) products[l] = unpack<T>(raw, l);
  }

  template <class Prefetch, class Epilogue> DEVICE void run(const Matrix* table, f32 scale, Prefetch prefetch_inputs, Epilogue epilogue) {
    if (team < TEAMS) multiply(table, scale);
    else if (team == 2) prefetch_rights(table);
    if constexpr (TEAMS == 2) {
      finish(prefetch_inputs, epilogue);
    } else {
      if (is_loader()) {
        make_maps(table);
        _Pragma("unroll 1") for (u32 depth = 0; depth < (u32)tiling.depth; depth += PANEL) fill_stage(first_depth() + depth);
      }
      finish_short(prefetch_inputs, epilogue);
    }
  }
};

// Products of many rows on Hopper, with any pointwise epilogue. A block stays, and takes one tile after another.
//
// It has three teams of four warps. Two multiply, 64 rows each, from a ring of stages that are a panel deep, and leave
// their rounded sums in shared memory. The third runs the epilogue on those meanwhile, so the tensor cores never wait for
// it. One of the multiplying warps also has the copy engine refill each stage: a thirteenth warp would leave too few
// registers for the widest product. Products that an output reads together, such as a gate and what it gates, are a
// group: they divide a tile's panels among them.

constexpr u32 TEAM = 128;

struct Tiling { i64 maps, rows, inner, row_tiles, column_tiles; };

// The table has the left factor and then the right ones, group by group. `firsts` is each group's first column of tiles.
template <class T, u32 PANELS, u32 STAGES, u32 GROUPS, u32 MEMBERS, bool TRANSPOSED> struct ManyRows {
  static constexpr u32 ROWS = 2 * PANEL, MAPS = 1 + GROUPS * MEMBERS, PASSES = PANELS / MEMBERS, SUMS = PANELS * PANEL / 2;
  static constexpr u32 STAGE_BYTES = (2 + PANELS) * PANEL_BYTES;
  // The tiles that run together lie in a band of so many rows of tiles, so that what they read stays in the L2 cache.
  static constexpr u32 BAND = 16;

  struct Shared {
    u8 stages[STAGES][2 + PANELS][PANEL_BYTES], results[2][PANELS][PANEL_BYTES];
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
    team = __shfl_sync(WHOLE_WARP, threadIdx.x / TEAM, 0), tile = blockIdx.x;
    if (threadIdx.x == 0) {
      UNROLL for (u32 n = 0; n < STAGES; ++n) shared.filled[n].start(1), shared.used[n].start(2 * TEAM / WARP);
      UNROLL for (u32 n = 0; n < 2; ++n) shared.summed[n].start(TEAM), shared.finished[n].start(TEAM);
      show_barriers();
    }
    __syncthreads();
  }

  DEVICE u32 tiles() const { return (u32)tiling.row_tiles * (u32)tiling.column_tiles; }

  // The last rows come first. The kernel before wrote those last and the next reads them last, which suits the L2 cache.
  DEVICE void locate() {
    const u32 place = tiles() - 1 - tile, band_tiles = BAND * (u32)tiling.column_tiles;
    const u32 band = place / band_tiles, within = place - band * band_tiles;
    const u32 height = op::minimum(BAND, (u32)tiling.row_tiles - band * BAND), column = within / height;
    group = 0;
    UNROLL for (u32 g = 1; g < GROUPS; ++g) group += column >= (u32)firsts[g];
    first_row = (band * BAND + within - column * height) * ROWS;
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

  DEVICE void load_stage() {
    if (tile >= tiles()) return;
    Barrier* filled = shared.filled + loading.stage;
    shared.used[loading.stage].await(loading.parity ^ 1);
    if (elected()) {
      filled->announce(STAGE_BYTES);
      UNROLL for (u32 p = 0; p < 2; ++p) copy_panel(shared.stages[loading.stage][p], maps, first_row + p * PANEL, depth_loaded, filled);
      UNROLL for (u32 p = 0; p < PANELS; ++p) {
        const u32 column = first_column + p % PASSES * PANEL;
        copy_panel(shared.stages[loading.stage][2 + p], maps + 1 + group * MEMBERS + p / PASSES,
                   TRANSPOSED ? column : depth_loaded, TRANSPOSED ? depth_loaded : column, filled);
      }
    }
    __syncwarp();
    loading.advance();
    if ((depth_loaded += PANEL) >= (u32)tiling.inner) {
      depth_loaded = 0, tile += gridDim.x;
      if (tile < tiles()) locate();
    }
  }

  DEVICE void release(u32 stage, bool loads) {
    if (threadIdx.x % WARP == 0) shared.used[stage].arrive();
    if (loads) load_stage();
  }

  DEVICE void multiply(const Matrix* table, f32 scale) {
    const bool loads = __shfl_sync(WHOLE_WARP, threadIdx.x / WARP, 0) == TEAM / WARP;
    if (loads) {
      make_maps(table);
      _Pragma("unroll 1") for (u32 n = 0; n < STAGES; ++n) load_stage();
    }
    Ring ring;
    for (u32 own = blockIdx.x, parity = 0; own < tiles(); own += gridDim.x, parity ^= 1) {
      f32 sums[SUMS];
      u32 last = 0;
      _Pragma("unroll 1") for (u32 depth = 0; depth < (u32)tiling.inner; depth += PANEL, ring.advance()) {
        const u64 left = describe_panel(shared.stages[ring.stage][team]);
        const u64 right = describe_panel(shared.stages[ring.stage][2], TRANSPOSED ? 16 : PANEL_BYTES);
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

  DEVICE u32 own_row(u32 i) const { return first_row + half * PANEL + 16 * i + threadIdx.x % TEAM / 8; }
  // A row that is not there reads as the last one, so that no load needs a condition.
  DEVICE u32 row(u32 i) const { return op::minimum(own_row(i), (u32)tiling.rows - 1); }
  DEVICE u32 vector() const { return (first_column + pass * PANEL) / 8 + threadIdx.x % 8; }
  DEVICE bool has_row(u32 i) const { return own_row(i) < (u32)tiling.rows; }

  DEVICE void read(T* products, u32 member, u32 i) const {
    const u32 row = 16 * i + threadIdx.x % TEAM / 8;
    const uint4 raw = ((const uint4*)shared.results[half][member * PASSES + pass])[8 * row + (threadIdx.x % 8 ^ row % 8)];
    UNROLL for (u32 l = 0; l < 8; ++l) products[l] = unpack<T>(raw, l);
  }

  template <class Prefetch, class Epilogue> DEVICE void run(const Matrix* table, f32 scale, Prefetch prefetch_inputs, Epilogue epilogue) {
    if (team < 2) multiply(table, scale);
    finish(prefetch_inputs, epilogue);
  }
};

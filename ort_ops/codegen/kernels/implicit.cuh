// A convolution as a product of a matrix that is never stored: a row for each window, which holds all the channels
// under each of its taps. A block makes a tile of ROWS windows and COLUMNS filters. It takes 128 bytes of each row and
// each filter at a step, through rings in shared memory, and leaves its sums there for the epilogue.
//
// The cache's bandwidth limits such a product. So along a last axis of stride 1, all TAPS taps read one copy of the
// rows, each from further down. The rows then count the pixels of padded lines, of which the last few start no window.
// Where there are too few tiles to fill the card, a cluster of SPLITS blocks shares each, and divides its steps.

struct ImplicitGrid {
  Divisor column_tiles, vectors, line;  // The vectors are those of a pixel. A line has so many rows.
  i64 rows, line_windows, filters;
  i64 depth, sweep;  // The vectors of a row, and those in a cache line for each thread of the grid.
  i64 residual;      // The address of a tensor like the sums that the epilogue reads, or 0.
};

// Who multiplies: each thread in plain float32, each warp, or on sm_90 each four warps.
enum Unit : u32 { BY_THREAD, BY_WARP, BY_GROUP };

constexpr u32 STEP_VECTORS = 8;

// The panels of wgmma.cuh, which spare the other units conflicts between banks too.
DEVICE u32 swizzled(u32 row, u32 vector) { return row * STEP_VECTORS + (vector ^ row % 8); }

// `Tiling` has the fields of schedule/convolutions.py's `Tile`, and AXES and LANES.
template <class T, class Tiling> struct Implicit {
  static constexpr u32 AXES = Tiling::AXES, ROWS = Tiling::ROWS, COLUMNS = Tiling::COLUMNS, DOWN = Tiling::DOWN, UNIT = Tiling::UNIT;
  static constexpr u32 STAGES = Tiling::STAGES, LAG = Tiling::LAG, TAPS = Tiling::TAPS, DILATION = Tiling::DILATION;
  static constexpr u32 SPLITS = Tiling::SPLITS, LOADERS = Tiling::LOADERS, LANES = Tiling::LANES;
  static constexpr u32 WORKERS = THREADS - LOADERS, WIDTH = COLUMNS / Tiling::ACROSS, BANDS = ROWS / (16 * DOWN);
  static constexpr u32 HELD_ROWS = ROWS + ((TAPS - 1) * DILATION + 7) / 8 * 8, ROW_STAGES = (STAGES + TAPS - 2) / TAPS + 1;
  static constexpr u32 AHEAD = STAGES - 1 - LAG, PITCH = COLUMNS + 8;
  // The epilogue takes so many rows at once, a vector a thread.
  static constexpr u32 ROW_THREADS = COLUMNS / LANES, SWEPT = WORKERS / ROW_THREADS, SHARE = ROWS / SPLITS;

  // Counts steps.
  struct Cursor {
    u32 tap = 0, stage = 0, row_stage = 0;

    DEVICE uint4* rows(uint4* rings) const { return rings + (STAGES * COLUMNS + row_stage * HELD_ROWS) * STEP_VECTORS; }
    DEVICE uint4* filters(uint4* rings) const { return rings + stage * COLUMNS * STEP_VECTORS; }
    DEVICE bool starts_rows() const { return TAPS == 1 || tap == 0; }
    DEVICE void advance() {
      stage = stage + 1 == STAGES ? 0 : stage + 1;
      tap = TAPS == 1 || tap + 1 == TAPS ? 0 : tap + 1;
      if (starts_rows()) row_stage = row_stage + 1 == ROW_STAGES ? 0 : row_stage + 1;
    }
  };

  // One thread's share of the copies: the same vector of several rows.
  struct Copier {
    static constexpr u32 COPIERS = LOADERS ? LOADERS : THREADS, APART = COPIERS / STEP_VECTORS, OWN_ROWS = (HELD_ROWS + APART - 1) / APART;
    const ImplicitGrid& grid;
    const Sliding<AXES>& sliding;
    Corner<AXES> corners[OWN_ROWS];
    index_t filters[COLUMNS / APART], in_filter;
    u32 row, place, vector;
    bool is_live;
    Cursor at;

    DEVICE Copier(const Implicit& tile, const Sliding<AXES>& sliding, u32 first_step) : grid(tile.grid), sliding(sliding) {
      const u32 thread = threadIdx.x - (LOADERS ? WORKERS : 0);
      row = thread / STEP_VECTORS, place = swizzled(row, thread % STEP_VECTORS);
      vector = first_step * STEP_VECTORS + thread % STEP_VECTORS;
      UNROLL for (u32 n = 0; n < OWN_ROWS; ++n) {
        const index_t window = tile.first_row + row + n * APART;
        if constexpr (Tiling::POINTWISE) {
          corners[n].offset = op::minimum<index_t>(window, grid.rows - 1) * (index_t)grid.depth;
        } else {
          corners[n] = Corner<AXES>(window, sliding);
          if (window >= (index_t)grid.rows) corners[n].leave();
        }
      }
      UNROLL for (u32 n = 0; n < COLUMNS / APART; ++n) {
        filters[n] = op::minimum<index_t>(tile.first_column + row + n * APART, grid.filters - 1) * (index_t)grid.depth * TAPS;
      }
    }

    DEVICE bool holds(u32 n) const { return (n + 1) * APART <= HELD_ROWS || row + n * APART < HELD_ROWS; }

    DEVICE void copy(uint4* rings) {
      if constexpr (Tiling::POINTWISE) {
        is_live = vector < (u32)grid.depth, in_filter = vector;
        UNROLL for (u32 n = 0; n < OWN_ROWS; ++n) {
          copy_async<16>(at.rows(rings) + place + n * COPIERS, pointer<uint4>(sliding.image) + (corners[n].offset + vector), is_live);
        }
        vector += STEP_VECTORS;
      } else if (at.starts_rows()) {
        index_t number = vector;
        const index_t channel = grid.vectors.peel(number);
        const Tap<AXES, AXES - (TAPS > 1)> tap(number, sliding);
        const uint4* image = pointer<uint4>(sliding.image) + channel;
        is_live = vector < (u32)grid.depth, in_filter = number * TAPS * grid.vectors.size() + channel;
        UNROLL for (u32 n = 0; n < OWN_ROWS; ++n) {
          if (holds(n)) {
            copy_async<16>(at.rows(rings) + place + n * COPIERS, (const T*)image + (index_t)(corners[n].offset + tap.offset),
                           is_live && tap.is_inside(corners[n], sliding) && (TAPS == 1 || corners[n].is_in_line(sliding)));
          }
        }
        vector += STEP_VECTORS;
      }
      UNROLL for (u32 n = 0; n < COLUMNS / APART; ++n) {
        copy_async<16>(at.filters(rings) + place + n * COPIERS, pointer<uint4>(sliding.weight) + (filters[n] + in_filter), is_live);
      }
      in_filter += grid.vectors.size();
      at.advance();
    }

    // A group would cut the last bits off float32 factors, which doubles the error and biases it.
    DEVICE void round(uint4* rings, const Cursor& step) const {
      const auto one = [](uint4& own) {
        const uint4 x = own;
        own = {to_tf32(unpack<f32>(x, 0)), to_tf32(unpack<f32>(x, 1)), to_tf32(unpack<f32>(x, 2)), to_tf32(unpack<f32>(x, 3))};
      };
      if (step.starts_rows()) UNROLL for (u32 n = 0; n < OWN_ROWS; ++n) if (holds(n)) one(step.rows(rings)[place + n * COPIERS]);
      UNROLL for (u32 n = 0; n < COLUMNS / APART; ++n) one(step.filters(rings)[place + n * COPIERS]);
    }
  };

  const ImplicitGrid& grid;
  uint4* rings;
  index_t first_row, first_column;
  u32 rank, warp;

  DEVICE Implicit(u32 block, const ImplicitGrid& grid, const Sliding<AXES>& sliding) : grid(grid), rings(shared_memory) {
    if constexpr (UNIT == BY_GROUP) rings += (0 - shared_address(rings)) % 1024 / 16;
    warp = __shfl_sync(WHOLE_WARP, threadIdx.x / WARP, 0);  // So the compiler knows that a warp takes one branch.
    rank = block % SPLITS, first_row = block / SPLITS;
    first_column = grid.column_tiles.peel(first_row) * COLUMNS;
    first_row *= ROWS;
    const u32 all = ((u32)grid.depth + STEP_VECTORS - 1) / STEP_VECTORS, first = all * rank / SPLITS;
    const u32 steps = (all * (rank + 1) / SPLITS - first) * TAPS;
    if constexpr (!LOADERS) run<true, true>(sliding, first, steps);
    else if (works()) run<false, true>(sliding, first, steps);
    else run<true, false>(sliding, first, steps);
    if constexpr (SPLITS > 1) sync_cluster();
    else __syncthreads();
  }

  // No block may end while another reads its sums.
  DEVICE void finish() const { if constexpr (SPLITS > 1) sync_cluster(); }

  DEVICE bool works() const { return !LOADERS || warp < WORKERS / WARP; }

  template <bool COPIES, bool MULTIPLIES> DEVICE void run(const Sliding<AXES>& sliding, u32 first, u32 steps) const {
    Copier copier(*this, sliding, first);
    const auto copy = [&](u32 step) {
      if constexpr (COPIES) {
        if (step < steps) copier.copy(rings);
        commit_copies();
      }
    };
    f32 sums[BANDS][WIDTH / 2] = {};
    let_next_start();
    // The weights have most likely left the cache since the last run, and a ring is too short to hide that.
    for (index_t at = ((index_t)blockIdx.x * THREADS + threadIdx.x) * 8; at < (index_t)(grid.filters * grid.depth) * TAPS; at += grid.sweep) {
      prefetch(pointer<uint4>(sliding.weight) + at);
    }
    if (TAPS == 1 && grid.residual) prefetch_residual();
    await_inputs();
    _Pragma("unroll 1") for (u32 step = 0; step < AHEAD; ++step) copy(step);
    Cursor at;
    _Pragma("unroll 1") for (u32 step = 0; step < steps; ++step, at.advance()) {
      if constexpr (COPIES) await_copies<AHEAD - 1>();
      if constexpr (COPIES && UNIT == BY_GROUP && same<T, f32>) copier.round(rings, at);
      if constexpr (COPIES && UNIT == BY_GROUP) show_to_group_mma();
      __syncthreads();
      if constexpr (MULTIPLIES && UNIT == BY_GROUP) start_by_group(sums, at);
      copy(step + AHEAD);
      if constexpr (MULTIPLIES && UNIT == BY_GROUP) await_group_mma<0, LAG>(sums[0]);
      if constexpr (MULTIPLIES && UNIT == BY_WARP) by_warp(sums, at);
      if constexpr (MULTIPLIES && UNIT == BY_THREAD) by_thread(sums, at);
    }
    if constexpr (MULTIPLIES && UNIT == BY_GROUP) await_group_mma<BANDS * WIDTH / 2>(sums[0]);
    __syncthreads();
    if constexpr (MULTIPLIES) keep(sums);
  }

  // After few steps, the epilogue would wait for it as long again.
  DEVICE void prefetch_residual() const {
    constexpr u32 LINE = 128 / sizeof(T), LINES = (COLUMNS + LINE - 1) / LINE;
    for (u32 n = threadIdx.x; n < SHARE * LINES; n += THREADS) {
      const index_t row = first_row + rank * SHARE + n / LINES, column = first_column + n % LINES * LINE, filters = grid.filters;
      if (row < (index_t)grid.rows && column < filters) prefetch(pointer<T>(grid.residual) + (row * filters + column));
    }
  }

  // The first of the 16 rows that the warp has in a band, as a step's tap finds them.
  DEVICE u32 row_of(u32 band, const Cursor& at) const { return (band * DOWN + warp % DOWN) * 16 + at.tap * DILATION; }
  DEVICE const uint4* own_filters(const Cursor& at) const { return at.filters(rings) + warp / DOWN * WIDTH * STEP_VECTORS; }

  DEVICE void start_by_group(f32 (*sums)[WIDTH / 2], const Cursor& at) const {
    const u64 a = describe_panel(at.rows(rings) + (row_of(0, at) - warp % 4 * 16) * STEP_VECTORS), b = describe_panel(own_filters(at));
    begin_group_mma<0>(sums[0]);
    UNROLL for (u32 byte = 0; byte < 128; byte += 32) {
      UNROLL for (u32 band = 0; band < BANDS; ++band) {
        group_mma<T, WIDTH, false>(sums[band], advanced(a, band * DOWN * 16 * 128 + byte), advanced(b, byte), true);
      }
    }
    commit_group_mma();
  }

  DEVICE void by_warp(f32 (*sums)[WIDTH / 2], const Cursor& at) const {
    const u32 lane = threadIdx.x % WARP;
    const auto load = [](u32* to, const uint4* row) {
      load_matrices<4>(to, row);
      if constexpr (same<T, f32>) UNROLL for (u32 n = 0; n < 4; ++n) to[n] = to_tf32(from_bits<f32>(to[n]));
    };
    UNROLL for (u32 vector = 0; vector < STEP_VECTORS; vector += 2) {
      u32 a[BANDS][4], b[4];
      UNROLL for (u32 band = 0; band < BANDS; ++band) load(a[band], at.rows(rings) + swizzled(row_of(band, at) + lane % 16, vector + lane / 16));
      UNROLL for (u32 column = 0; column < WIDTH; column += 16) {
        load(b, own_filters(at) + swizzled(column + lane / 16 * 8 + lane % 8, vector + lane / 8 % 2));
        UNROLL for (u32 band = 0; band < BANDS; ++band) {
          mma<T>(sums[band] + column / 2, a[band], b[0], b[1]);
          mma<T>(sums[band] + column / 2 + 4, a[band], b[2], b[3]);
        }
      }
    }
  }

  // A thread has the sums that `mma` would give it.
  DEVICE void by_thread(f32 (*sums)[WIDTH / 2], const Cursor& at) const {
    const u32 lane = threadIdx.x % WARP;
    _Pragma("unroll 2") for (u32 vector = 0; vector < STEP_VECTORS; ++vector) {
      uint4 a[2 * BANDS];
      UNROLL for (u32 n = 0; n < 2 * BANDS; ++n) a[n] = at.rows(rings)[swizzled(row_of(n / 2, at) + n % 2 * 8 + lane / 4, vector)];
      UNROLL for (u32 column = 0; column < WIDTH / 4; ++column) {
        const uint4 b = own_filters(at)[swizzled(column / 2 * 8 + lane % 4 * 2 + column % 2, vector)];
        UNROLL for (u32 n = 0; n < 8 * BANDS; ++n) {
          f32& sum = sums[n / 8][column / 2 * 4 + n / 4 % 2 * 2 + column % 2];
          sum = fmaf(unpack<f32>(a[n / 4], n % 4), unpack<f32>(b, n % 4), sum);
        }
      }
    }
  }

  // Whole sums are kept rounded, and parts of them are not.
  template <class Kept> DEVICE Kept* kept(u32 row) const { return (Kept*)rings + row * PITCH; }

  DEVICE void keep(f32 (*sums)[WIDTH / 2]) const {
    const u32 lane = threadIdx.x % WARP;
    UNROLL for (u32 band = 0; band < BANDS; ++band) {
      UNROLL for (u32 n = 0; n < WIDTH / 2; n += 2) {
        const u32 row = row_of(band, {}) + lane / 4 + n % 4 * 4, column = warp / DOWN * WIDTH + n / 4 * 8 + lane % 4 * 2;
        if constexpr (same<T, f32> || SPLITS > 1) *(u64*)(kept<f32>(row) + column) = pack<u64>(sums[band] + n);
        else *(u32*)(kept<T>(row) + column) = pack_pair<T>(sums[band][n], sums[band][n + 1]);
      }
    }
  }

  template <class Kept> static DEVICE void read(Kept* to, const Kept* from) {
    constexpr u32 EACH = LANES * sizeof(Kept) > 16 ? 16 / sizeof(Kept) : LANES;
    UNROLL for (u32 n = 0; n < LANES; n += EACH) {
      const auto raw = *(const typename Chunk<EACH * sizeof(Kept)>::type*)(from + n);
      UNROLL for (u32 l = 0; l < EACH; ++l) to[n + l] = unpack<Kept>(raw, l);
    }
  }

  // ITEMS sweeps of the epilogue, from row `first` of the block's SHARE.
  template <u32 ITEMS> struct Sweeps {
    index_t column, pixels[ITEMS];
    bool is_live[ITEMS];
    T sums[ITEMS][LANES];

    DEVICE Sweeps(const Implicit& tile, u32 first) {
      const ImplicitGrid& grid = tile.grid;
      const u32 own = threadIdx.x % ROW_THREADS * LANES;
      column = (tile.first_column + own) / LANES;
      EACH_ITEM {
        const u32 in_share = first + threadIdx.x / ROW_THREADS + i * SWEPT, row = tile.rank * SHARE + in_share % SHARE;
        pixels[i] = tile.first_row + row;
        is_live[i] = in_share < SHARE && pixels[i] < (index_t)grid.rows && column * LANES < (index_t)grid.filters;
        if constexpr (TAPS > 1) {
          const index_t along = grid.line.peel(pixels[i]);
          pixels[i] = pixels[i] * (index_t)grid.line_windows + along;
          is_live[i] &= along < (index_t)grid.line_windows;
        }
        if constexpr (SPLITS == 1) {
          read(sums[i], tile.kept<T>(row) + own);
        } else {
          f32 parts[SPLITS][LANES];
          UNROLL for (u32 n = 0; n < SPLITS; ++n) read(parts[n], in_block(tile.kept<f32>(row) + own, n));
          UNROLL for (u32 n = 1; n < SPLITS; ++n) EACH_LANE parts[0][l] += parts[n][l];
          EACH_LANE sums[i][l] = op::convert<T>(parts[0][l]);
        }
      }
    }

    DEVICE index_t pixel(u32 item) const { return pixels[item]; }
    DEVICE bool live(u32 item) const { return is_live[item]; }
    DEVICE T sum(u32 item, u32 lane) const { return sums[item][lane]; }
  };
};

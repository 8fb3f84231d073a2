// A convolution as a product on tensor cores, of a matrix that is never stored: a row for each window, which holds all
// the channels under each of its taps. A block makes a tile of ROWS windows and COLUMNS filters. It copies 128 bytes of
// each row and each filter at a step, STAGES steps to a ring, and leaves the rounded sums in shared memory.

struct ImplicitGrid {
  Divisor column_tiles, vectors;  // The vectors are those of a pixel.
  i64 windows, filters, depth;    // The depth is in vectors too.
};

constexpr u32 STEP_VECTORS = 8;

// Rows of a step, with their vectors shuffled so that eight rows fall into different banks. `wgmma` knows this order.
DEVICE u32 swizzled(u32 row, u32 vector) { return row * STEP_VECTORS + (vector ^ row % 8); }

// Who multiplies: each thread in plain float32, each warp, or on sm_90 each four warps.
enum Unit { BY_THREAD, BY_WARP, BY_GROUP };

// The warps lie ACROSS to a row. A group may have LAG steps under way.
template <class T, u32 AXES, u32 ROWS, u32 COLUMNS, u32 ACROSS, u32 STAGES, Unit UNIT, u32 LAG, u32 LANES> struct Implicit {
  static constexpr bool GROUPS = UNIT == BY_GROUP;
  static constexpr u32 DOWN = WARPS / ACROSS, WIDTH = COLUMNS / ACROSS, BANDS = ROWS / (16 * DOWN);
  static constexpr u32 STAGE = (ROWS + COLUMNS) * STEP_VECTORS, PITCH = COLUMNS + 8, COPIED = THREADS / STEP_VECTORS;
  // The epilogue takes so many rows at once, a vector a thread.
  static constexpr u32 ROW_THREADS = COLUMNS / LANES, SWEPT = THREADS / ROW_THREADS;

  uint4* ring;
  index_t first_row, column, windows;
  bool has_column;

  DEVICE Implicit(u32 block, const ImplicitGrid& grid, const Sliding<AXES>& sliding) : ring(shared_memory), windows(grid.windows) {
    if constexpr (GROUPS) ring += (0 - shared_address(ring)) % 1024 / 16;
    first_row = block;
    const index_t first_column = grid.column_tiles.peel(first_row) * COLUMNS;
    first_row *= ROWS;
    column = first_column / LANES + threadIdx.x % ROW_THREADS;
    has_column = column * LANES < (index_t)grid.filters;

    const u32 own_row = threadIdx.x / STEP_VECTORS, own_vector = threadIdx.x % STEP_VECTORS, depth = grid.depth;
    Corner<AXES> corners[ROWS / COPIED];
    UNROLL for (u32 n = 0; n < ROWS / COPIED; ++n) {
      corners[n] = Corner<AXES>(op::minimum<index_t>(first_row + own_row + n * COPIED, windows - 1), sliding);
    }
    auto copy = [&](u32 step, u32 stage) {
      uint4* to = ring + stage * STAGE + swizzled(own_row, own_vector);
      const u32 vector = step * STEP_VECTORS + own_vector;
      index_t number = vector;
      const index_t channel = grid.vectors.peel(number) * (16 / sizeof(T));
      const Tap<AXES> tap(number, sliding);
      UNROLL for (u32 n = 0; n < ROWS / COPIED; ++n) {
        copy_async<16>(to + n * THREADS, pointer<T>(sliding.image) + (index_t)(corners[n].offset + tap.offset + channel),
                       vector < depth && tap.is_inside(corners[n], sliding));
      }
      UNROLL for (u32 n = 0; n < COLUMNS / COPIED; ++n) {
        const index_t filter = first_column + own_row + n * COPIED;
        copy_async<16>(to + ROWS * STEP_VECTORS + n * THREADS, pointer<uint4>(sliding.weight) + (filter * depth + vector),
                       vector < depth && filter < (index_t)grid.filters);
      }
    };

    constexpr u32 AHEAD = STAGES - 1 - LAG;
    const u32 steps = (depth + STEP_VECTORS - 1) / STEP_VECTORS;
    f32 sums[BANDS][WIDTH / 2] = {};
    await_inputs();
    let_next_start();
    UNROLL for (u32 step = 0; step < AHEAD; ++step) {
      if (step < steps) copy(step, step);
      commit_copies();
    }
    for (u32 step = 0, stage = 0; step < steps; ++step, stage = stage + 1 == STAGES ? 0 : stage + 1) {
      await_copies<AHEAD - 1>();
      multiply(sums, ring + stage * STAGE, [&] {
        if (step + AHEAD < steps) copy(step + AHEAD, stage + AHEAD - (stage + AHEAD < STAGES ? 0 : STAGES));
        commit_copies();
      });
    }
    keep(sums);
  }

  // Between its barrier and its end, it calls `meanwhile`, which may overwrite the stage of LAG + 1 steps ago.
  template <class Copies> static DEVICE void multiply(f32 (*sums)[WIDTH / 2], const uint4* stage, Copies meanwhile) {
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const uint4* filters = stage + (ROWS + warp / DOWN * WIDTH) * STEP_VECTORS;
    if constexpr (GROUPS) {
      show_to_group_mma();
      __syncthreads();
      const u64 a = describe_panel(stage + warp % DOWN / 4 * 64 * STEP_VECTORS), b = describe_panel(filters);
      begin_group_mma<0>(sums[0]);
      UNROLL for (u32 vector = 0; vector < STEP_VECTORS; vector += 2) {
        UNROLL for (u32 band = 0; band < BANDS; ++band) {
          group_mma<T, WIDTH, false>(sums[band], advanced(a, (band * 16 * DOWN * STEP_VECTORS + vector) * 16), advanced(b, vector * 16), true);
        }
      }
      commit_group_mma();
      meanwhile();
      await_group_mma<0, LAG>(sums[0]);
      return;
    }
    __syncthreads();
    meanwhile();
    if constexpr (UNIT == BY_THREAD) {
      _Pragma("unroll 2") for (u32 vector = 0; vector < STEP_VECTORS; ++vector) {
        uint4 a[2 * BANDS];
        UNROLL for (u32 n = 0; n < 2 * BANDS; ++n) a[n] = stage[swizzled((n / 2 * DOWN + warp % DOWN) * 16 + n % 2 * 8 + lane / 4, vector)];
        UNROLL for (u32 at = 0; at < WIDTH / 4; ++at) {
          const uint4 b = filters[swizzled(at / 2 * 8 + lane % 4 * 2 + at % 2, vector)];
          UNROLL for (u32 n = 0; n < 8 * BANDS; ++n) {
            f32& sum = sums[n / 8][at / 2 * 4 + n / 4 % 2 * 2 + at % 2];
            sum = fmaf(unpack<f32>(a[n / 4], n % 4), unpack<f32>(b, n % 4), sum);
          }
        }
      }
      return;
    }
    UNROLL for (u32 vector = 0; vector < STEP_VECTORS; vector += 2) {
      u32 a[BANDS][4], b[4];
      UNROLL for (u32 band = 0; band < BANDS; ++band) {
        load_factor(a[band], stage + swizzled((band * DOWN + warp % DOWN) * 16 + lane % 16, vector + lane / 16));
      }
      UNROLL for (u32 at = 0; at < WIDTH; at += 16) {
        load_factor(b, filters + swizzled(at + lane / 16 * 8 + lane % 8, vector + lane / 8 % 2));
        UNROLL for (u32 band = 0; band < BANDS; ++band) {
          mma<T>(sums[band] + at / 2, a[band], b[0], b[1]);
          mma<T>(sums[band] + at / 2 + 4, a[band], b[2], b[3]);
        }
      }
    }
  }

  static DEVICE void load_factor(u32* to, const uint4* row) {
    load_matrices<4>(to, row);
    if constexpr (same<T, f32>) UNROLL for (u32 n = 0; n < 4; ++n) to[n] = to_tf32(from_bits<f32>(to[n]));
  }

  DEVICE void keep(f32 (*sums)[WIDTH / 2]) const {
    if constexpr (GROUPS) await_group_mma<BANDS * WIDTH / 2>(sums[0]);
    __syncthreads();
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    T* own = (T*)ring + (warp % DOWN * 16 + lane / 4) * PITCH + warp / DOWN * WIDTH + lane % 4 * 2;
    UNROLL for (u32 band = 0; band < BANDS; ++band) {
      UNROLL for (u32 n = 0; n < WIDTH / 2; n += 2) {
        T* to = own + (band * DOWN * 16 + n % 4 * 4) * PITCH + n / 4 * 8;
        if constexpr (same<T, f32>) *(u64*)to = pack<u64>(sums[band] + n);
        else *(u32*)to = pack_pair<T>(sums[band][n], sums[band][n + 1]);
      }
    }
    __syncthreads();
  }

  // ITEMS sweeps of the epilogue.
  template <u32 ITEMS> struct Sweeps {
    index_t first_pixel, column, end;
    T sums[ITEMS][LANES];

    DEVICE Sweeps(const Implicit& tile, u32 first) : column(tile.column), end(tile.has_column ? tile.windows : 0) {
      typedef typename Chunk<LANES * sizeof(T)>::type Raw;
      const u32 row = first + threadIdx.x / ROW_THREADS;
      first_pixel = tile.first_row + row;
      EACH_ITEM {
        const Raw raw = ((const Raw*)((const T*)tile.ring + (row + i * SWEPT) * PITCH))[threadIdx.x % ROW_THREADS];
        EACH_LANE sums[i][l] = unpack<T>(raw, l);
      }
    }

    DEVICE index_t pixel(u32 item) const { return first_pixel + item * SWEPT; }
    DEVICE bool live(u32 item) const { return pixel(item) < end; }
    DEVICE T sum(u32 item, u32 lane) const { return sums[item][lane]; }
  };
};

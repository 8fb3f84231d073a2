// A matrix product of up to a few hundred rows, on tensor cores.
//
// A step is 64 bytes of the inner axis. Each warp copies DEPTH steps of weights to shared memory of its own, the first
// of them before the launch ahead has ended. The left factor goes straight to registers, AHEAD steps at a time: a lane
// takes 16 consecutive bytes of a row. That is not the order of `mma`, but a sum does not mind, so long as the
// weights are put in the same one. It is the transpose that is computed, so that those bytes are B's registers as they
// lie, and rows come in eights.

// `copy_async` of a vector that should leave the caches first. The rest of its line comes too, for neighbouring blocks.
DEVICE void copy_weight(void* to, const void* from, bool when) {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
               ::"r"(shared_address(to)), "l"(from), "r"(when ? 16 : 0), "l"(evict_first()) : "memory");
#else
  copy_async<16>(to, from, when);
#endif
}

template <class T, class Tile, u32 INNER, bool TRANSPOSED, u32 DEPTH, u32 AHEAD> struct TileProduct {
  static constexpr u32 WIDTH = 16 / sizeof(T), STEP = 4 * WIDTH, STRIDE = STEP * Tile::SPLITS;
  static constexpr u32 STEPS = (INNER + STRIDE - 1) / STRIDE, OCTETS = Tile::ROWS / 8, STRIPS = Tile::COLUMNS / 8;
  static constexpr u32 UNIT = 8 / WIDTH, ACROSS = STRIPS * UNIT;  // The vectors of a strip of 8 columns, and of a row.

  const Tile& tile;
  uint4 left[AHEAD][OCTETS];

  DEVICE TileProduct(const Tile& tile) : tile(tile) {
    UNROLL for (u32 s = 0; s < DEPTH; ++s) copy_weights(s), commit_copies();
  }

  DEVICE u32 start(u32 s) const { return s * STRIDE + tile.split * STEP; }
  DEVICE uint4* slot(u32 s) const { return (uint4*)tile.region(tile.warp) + s % DEPTH * STRIPS * WARP; }

  // This lane's part of the left factor. Rows and steps past the end repeat the last.
  DEVICE u32 row(u32 octet) const { return op::minimum<u32>(tile.first_row + 8 * octet + tile.lane / 4, tile.rows - 1); }
  DEVICE bool live(u32 s) const { return INNER % STRIDE == 0 || start(s) + tile.lane % 4 * WIDTH < INNER; }
  DEVICE u32 vector(u32 s) const { return live(s) ? start(s) / WIDTH + tile.lane % 4 : INNER / WIDTH - 1; }
  DEVICE bool writes(u32 octet, u32 s) const {
    return tile.writes_left() && tile.warp < Tile::TEAM && live(s) && tile.first_row + 8 * octet + tile.lane / 4 < tile.rows;
  }

  // Where a row has strip `n`, and the reverse: the rows that are read together have it in different banks.
  DEVICE static u32 swizzled(u32 row, u32 n) {
    constexpr u32 SPAN = 8 / UNIT, SHIFTS = STRIPS % SPAN == 0 ? SPAN : STRIPS % 4 == 0 ? 4 : 2;
    return n ^ row % SPAN / (SPAN / SHIFTS);
  }

  // Lanes write consecutive vectors, without which each copy is a request of its own. They choose what to read.
  DEVICE void copy_weights(u32 s) const {
    const T* weights = pointer<T>(tile.weights);
    UNROLL for (u32 n = 0; n < STRIPS; ++n) {
      const u32 at = n * WARP + tile.lane;
      if constexpr (TRANSPOSED) {
        const u32 column = tile.first_column + at / 4;
        copy_weight(slot(s) + at, weights + (u64)column * tile.stride + start(s) + at % 4 * WIDTH, live(s) && column < tile.columns);
      } else {
        const u32 row = at / ACROSS, v = at % ACROSS;
        const u32 k = start(s) + (WIDTH == 8 ? row % 8 / 2 * 8 + row / 8 * 2 + row % 2 : row % 4 * 4 + row / 4);
        const u32 column = tile.first_column + 8 * swizzled(row, v / UNIT) + v % UNIT * WIDTH;
        const bool inside = (INNER % STRIDE == 0 || k < INNER) && column < tile.columns;
        copy_weight(slot(s) + at, weights + (u64)k * tile.stride + column, inside);
      }
    }
  }

  DEVICE static uint4 rounded(uint4 raw) {
    if constexpr (sizeof(T) == 2) return raw;
    const auto round = [](u32 bits) { return to_tf32(from_bits<f32>(bits)); };
    return {round(raw.x), round(raw.y), round(raw.z), round(raw.w)};
  }

  // A's registers for both halves of a step, from strips `n` and `n + 1`.
  DEVICE void load_weights(u32 (&a)[2][4], u32 s, u32 n) const {
    const u32 lane = tile.lane;
    const auto strip = [&](u32 row, u32 j) { return slot(s) + row * ACROSS + swizzled(row, n + j) * UNIT; };
    UNROLL for (u32 h = 0; h < 2; ++h) {
      if constexpr (TRANSPOSED) {
        const uint4 own = rounded(slot(s)[(n + h) * WARP + lane]);
        a[0][h] = own.x, a[0][h + 2] = own.y, a[1][h] = own.z, a[1][h + 2] = own.w;
      } else if constexpr (sizeof(T) == 2) {
        load_matrices<4, true>(a[h], strip(16 * h + lane / 16 * 8 + lane % 8, lane / 8 % 2));
      } else {
        UNROLL for (u32 j = 0; j < 4; ++j) a[h][j] = to_tf32(((const f32*)strip(8 * h + j / 2 * 4 + lane % 4, j % 2))[lane / 4]);
      }
    }
  }

  // For a prologue that computes all of the left factor at once.
  DEVICE void hold(u32 octet, u32 s, const T* lanes) { left[s][octet] = live(s) ? pack<uint4>(lanes) : uint4{}; }

  template <class Fold, u32 LANES, class Values> DEVICE auto fold_own(Values value) const {
    auto result = Fold::template identity<decltype(value(0, 0))>();
    UNROLL for (u32 s = 0; s < STEPS; ++s) {
      auto part = value(s, 0);
      EACH_LANE if (l) part = Fold::apply(part, value(s, l));
      if (live(s)) result = Fold::apply(result, part);
    }
    return result;
  }

  // Folds each of this lane's rows over all the lanes that hold it. Each `turn` has memory of its own.
  template <class Fold, class V> DEVICE void fold_rows(V (&values)[OCTETS], u32 turn) const {
    V* by_warp = (V*)(tile.spare() + turn * 8 * Tile::ROWS * WARPS) + tile.lane / 4 * WARPS;
    UNROLL for (u32 m = 0; m < OCTETS; ++m) {
      UNROLL for (u32 by = 1; by < 4; by *= 2) values[m] = Fold::apply(values[m], __shfl_xor_sync(WHOLE_WARP, values[m], by));
      if (tile.lane % 4 == 0) by_warp[8 * m * WARPS + tile.warp] = values[m];
    }
    __syncthreads();
    UNROLL for (u32 m = 0; m < OCTETS; ++m) {
      values[m] = by_warp[8 * m * WARPS];
      UNROLL for (u32 w = 1; w < Tile::TEAM; ++w) values[m] = Fold::apply(values[m], by_warp[8 * m * WARPS + w]);
    }
  }

  // For a left factor that is in memory.
  const T* rows[OCTETS];

  DEVICE void request(u32 a, u32 s) {
    UNROLL for (u32 m = 0; m < OCTETS; ++m) left[a][m] = live(s) ? fetch((const uint4*)(rows[m] + s * STRIDE)) : uint4{};
  }

  DEVICE void stream(const T* from, index_t stride) {
    UNROLL for (u32 m = 0; m < OCTETS; ++m) rows[m] = from + row(m) * stride + start(0) + tile.lane % 4 * WIDTH;
    UNROLL for (u32 a = 0; a < AHEAD; ++a) request(a, a);
  }

  // Leaves the warp's partial sums in the tile.
  DEVICE void multiply() {
    f32 sums[OCTETS][STRIPS / 2][4] = {};
    if constexpr (DEPTH == STEPS) await_copies<0>(), __syncwarp();
    _Pragma("unroll 1") for (u32 first = 0; first < STEPS; first += AHEAD) UNROLL for (u32 a = 0; a < AHEAD; ++a) {
      const u32 s = first + a;
      if (STEPS % AHEAD != 0 && s >= STEPS) break;
      if constexpr (DEPTH < STEPS) await_copies<DEPTH - 1>(), __syncwarp();
      UNROLL for (u32 m = 0; m < OCTETS; ++m) left[a][m] = rounded(left[a][m]);
      UNROLL for (u32 n = 0; n < STRIPS / 2; ++n) {
        u32 weights[2][4];
        load_weights(weights, s, 2 * n);
        UNROLL for (u32 m = 0; m < OCTETS; ++m) mma<T>(sums[m][n], weights[0], left[a][m].x, left[a][m].y);
        UNROLL for (u32 m = 0; m < OCTETS; ++m) mma<T>(sums[m][n], weights[1], left[a][m].z, left[a][m].w);
      }
      if (AHEAD < STEPS && s + AHEAD < STEPS) request(a, s + AHEAD);
      if constexpr (DEPTH < STEPS) {
        __syncwarp();
        if (s + DEPTH < STEPS) copy_weights(s + DEPTH);
        commit_copies();
      }
    }
    __syncwarp();
    UNROLL for (u32 m = 0; m < OCTETS; ++m) UNROLL for (u32 n = 0; n < STRIPS / 2; ++n) UNROLL for (u32 j = 0; j < 4; ++j) {
      *tile.partial(8 * m + tile.lane % 4 * 2 + j % 2, 16 * n + j / 2 * 8 + tile.lane / 4) = sums[m][n][j];
    }
  }
};

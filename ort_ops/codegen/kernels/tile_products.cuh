// A matrix product of some tens of rows, on tensor cores.
//
// A step is 64 bytes of the inner axis. Each warp copies DEPTH steps of weights to shared memory of its own, the first
// of them before the launch ahead has ended. The left factor goes straight to registers, AHEAD steps at a time: a lane
// takes 16 consecutive bytes of a row. That is not the order of `mma`, but a sum does not mind, so long as the
// weights are put in the same one. It is the transpose that is computed, so that those bytes are B's registers as they
// lie, and rows come in eights.

template <class T, class Tile, u32 INNER, bool TRANSPOSED, u32 DEPTH, u32 AHEAD> struct TileProduct {
  static constexpr u32 WIDTH = 16 / sizeof(T), STEP = 4 * WIDTH, STRIDE = STEP * Tile::SPLITS;
  static constexpr u32 STEPS = (INNER + STRIDE - 1) / STRIDE, OCTETS = Tile::ROWS / 8, STRIPS = Tile::COLUMNS / 8;
  static constexpr u32 STRIP = 33;  // The vectors of 8 columns of a step, and one that spreads strips over the banks.

  const Tile& tile;
  uint4 left[AHEAD][OCTETS];

  DEVICE TileProduct(const Tile& tile) : tile(tile) {
    UNROLL for (u32 s = 0; s < DEPTH; ++s) copy_weights(s), commit_copies();
  }

  DEVICE u32 start(u32 s) const { return s * STRIDE + tile.split * STEP; }
  DEVICE uint4* slot(u32 s) const { return (uint4*)tile.region(tile.warp) + s % DEPTH * STRIPS * STRIP; }

  // This lane's part of the left factor. Rows and steps past the end repeat the last.
  DEVICE u32 row(u32 octet) const { return op::minimum<u32>(tile.first_row + 8 * octet + tile.lane / 4, tile.rows - 1); }
  DEVICE bool live(u32 s) const { return INNER % STRIDE == 0 || start(s) + tile.lane % 4 * WIDTH < INNER; }
  DEVICE u32 vector(u32 s) const { return live(s) ? start(s) / WIDTH + tile.lane % 4 : INNER / WIDTH - 1; }
  DEVICE bool writes(u32 octet, u32 s) const {
    return tile.writes_left() && tile.warp < Tile::TEAM && live(s) && tile.first_row + 8 * octet + tile.lane / 4 < tile.rows;
  }

  DEVICE void copy_weights(u32 s) const {
    const T* weights = pointer<T>(tile.weights);
    UNROLL for (u32 n = 0; n < STRIPS; ++n) {
      if constexpr (TRANSPOSED) {
        const u32 column = tile.first_column + 8 * n + tile.lane / 4;
        const T* from = weights + (u64)column * tile.stride + start(s) + tile.lane % 4 * WIDTH;
        copy_async<16>(slot(s) + n * STRIP + tile.lane, from, live(s) && column < tile.columns);
      } else {
        constexpr u32 ACROSS = Tile::COLUMNS / WIDTH;
        const u32 k = (n * WARP + tile.lane) / ACROSS, v = (n * WARP + tile.lane) % ACROSS;
        const u32 column = tile.first_column + v * WIDTH;
        const u32 to = WIDTH == 8 ? v * STRIP + k % 8 / 2 * 8 + k / 8 * 2 + k % 2 : v / 2 * STRIP + k % 4 * 8 + k / 4 * 2 + v % 2;
        const bool inside = (INNER % STRIDE == 0 || start(s) + k < INNER) && column < tile.columns;
        copy_async<16>(slot(s) + to, weights + (u64)(start(s) + k) * tile.stride + column, inside);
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
    const uint4* at = slot(s) + n * STRIP;
    const u32 lane = tile.lane;
    if constexpr (TRANSPOSED) {
      UNROLL for (u32 j = 0; j < 2; ++j) {
        const uint4 own = rounded(at[j * STRIP + lane]);
        a[0][j] = own.x, a[0][j + 2] = own.y, a[1][j] = own.z, a[1][j + 2] = own.w;
      }
    } else UNROLL for (u32 h = 0; h < 2; ++h) {
      if constexpr (sizeof(T) == 2) load_matrices<4, true>(a[h], at + lane / 8 % 2 * STRIP + 16 * h + lane / 16 * 8 + lane % 8);
      else UNROLL for (u32 j = 0; j < 4; ++j) {
        a[h][j] = to_tf32(((const f32*)(at + j % 2 * STRIP))[64 * h + j / 2 * 32 + lane % 4 * 8 + lane / 4]);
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

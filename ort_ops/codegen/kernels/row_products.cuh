// A matrix product of a few rows, on the ordinary cores. It takes as long as its weights take to arrive.
//
// A thread keeps DEPTH steps of weights on their way to its registers, and asks for the first of them before the launch
// ahead has ended. The left factor waits in shared memory. A step is PIECES loads of WIDTH elements: along the
// columns, or along the inner axis if the weights are TRANSPOSED.

template <class Raw> DEVICE Raw load_once(const Raw* from) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Raw) == 16) {
    Raw raw;
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(raw.x), "=r"(raw.y), "=r"(raw.z), "=r"(raw.w) : "l"(from), "l"(evict_first()));
    return raw;
  }
#endif
  return __ldg(from);
}

template <class T, class Tile, u32 INNER, bool TRANSPOSED, u32 WIDTH, u32 PIECES, u32 DEPTH> struct RowProduct {
  typedef typename Chunk<WIDTH * sizeof(T)>::type Raw;
  static constexpr u32 ROWS = Tile::ROWS, HELD = TRANSPOSED ? 1 : WIDTH;  // The columns of a piece.
  static constexpr u32 ACROSS = Tile::COLUMNS / (PIECES * HELD), ALONG = WARP / ACROSS;  // The lanes of a warp.
  static constexpr u32 STEP = Tile::SPLITS * ALONG * (TRANSPOSED ? WIDTH : 1), STEPS = (INNER + STEP - 1) / STEP;

  const Tile& tile;
  u32 first, column;
  const T* next;
  Raw ring[DEPTH][PIECES];

  DEVICE RowProduct(const Tile& tile) : tile(tile) {
    first = TRANSPOSED ? (tile.split * ALONG + tile.lane % ALONG) * WIDTH : tile.split * ALONG + tile.lane / ACROSS;
    column = TRANSPOSED ? tile.lane / ALONG : tile.lane % ACROSS * WIDTH;
    const u32 own = tile.first_column + column;
    next = pointer<T>(tile.weights) + (TRANSPOSED ? (u64)own * tile.stride + first : (u64)first * tile.stride + own);
    UNROLL for (u32 d = 0; d < DEPTH; ++d) request(d, d);
  }

  DEVICE T* left() const { return (T*)tile.spare(); }
  DEVICE u64 step() const { return TRANSPOSED ? STEP : (u64)STEP * tile.stride; }
  DEVICE const T* piece(u32 p) const { return next + p * ACROSS * (TRANSPOSED ? (u64)tile.stride : WIDTH); }
  DEVICE bool within(u32 s) const { return INNER % STEP == 0 ? s < STEPS : first + s * STEP < INNER; }
  DEVICE bool reads(u32 s, u32 p) const { return within(s) && tile.first_column + column + p * ACROSS * HELD < tile.columns; }

  DEVICE void request(u32 d, u32 s) {
    UNROLL for (u32 p = 0; p < PIECES; ++p) {
      if (s < DEPTH) ring[d][p] = {};
      if (reads(s, p)) ring[d][p] = load_once((const Raw*)piece(p));
    }
    next += step();
  }

  DEVICE void add(f32 (&sums)[ROWS][PIECES][HELD], u32 d, u32 s) const {
    UNROLL for (u32 r = 0; r < ROWS; ++r) {
      const T* at = left() + r * INNER + first + s * STEP;
      Raw run = {};
      if constexpr (TRANSPOSED) run = *(const Raw*)at;
      UNROLL for (u32 w = 0; w < WIDTH; ++w) UNROLL for (u32 p = 0; p < PIECES; ++p) {
        const f32 factor = op::convert<f32>(TRANSPOSED ? unpack<T>(run, w) : *at);
        f32& sum = sums[r][p][w % HELD];
        sum = fmaf(factor, op::convert<f32>(unpack<T>(ring[d][p], w)), sum);
      }
    }
  }

  // Leaves the warp's partial sums in the tile.
  DEVICE void multiply() {
    f32 sums[ROWS][PIECES][HELD] = {};
    __syncthreads();
    _Pragma("unroll 1") for (u32 s = 0; s < STEPS; s += DEPTH) UNROLL for (u32 d = 0; d < DEPTH; ++d) {
      if ((INNER % (STEP * DEPTH) == 0) || within(s + d)) add(sums, d, s + d);
      if constexpr (DEPTH < STEPS) request(d, DEPTH + s + d);
    }
    UNROLL for (u32 r = 0; r < ROWS; ++r) UNROLL for (u32 p = 0; p < PIECES; ++p) UNROLL for (u32 h = 0; h < HELD; ++h) {
      f32 sum = sums[r][p][h];
      UNROLL for (u32 by = 1; by < ALONG; by *= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, TRANSPOSED ? by : by * ACROSS);
      if (TRANSPOSED ? tile.lane % ALONG == 0 : tile.lane < ACROSS) *tile.partial(r, column + p * ACROSS * HELD + h) = sum;
    }
  }
};

// A warp's two products for a tile of keys. IN_GROUPS, four warps make them together.

namespace flash {

constexpr u32 WEIGHTS = KEYS * 2 / LANES;  // The registers that they take as a product's left side.

// One instruction takes a power of two of columns.
template <u32 COLUMNS, bool TRANSPOSED, class A> DEVICE void in_pieces(f32* sums, A a, u64 b, bool adds) {
  constexpr u32 PIECE = COLUMNS >= 128 ? 128 : COLUMNS >= 64 ? 64 : COLUMNS >= 32 ? 32 : 16;
  constexpr u32 BYTES = TRANSPOSED ? PIECE / 64 * Values::PANEL : PIECE * 128;
  group_mma<T, PIECE, TRANSPOSED>(sums, a, b, adds);
  if constexpr (COLUMNS > PIECE) in_pieces<COLUMNS - PIECE, TRANSPOSED>(sums + PIECE / 2, a, advanced(b, BYTES), adds);
}

DEVICE void round_chunk(uint4& chunk) {
  const uint4 raw = chunk;
  const auto rounded = [&](u32 n) { return to_tf32(unpack<f32>(raw, n)); };
  chunk = {rounded(0), rounded(1), rounded(2), rounded(3)};
}

// In tf32, the order of the depth is the one in which a lane holds its weights.
DEVICE void as_operand(u32* a, const f32* weights) {
  if constexpr (same<T, f32>) EACH(n, WEIGHTS) a[n] = to_tf32(weights[n / 4 * 4 + n % 2 * 2 + n / 2 % 2]);
  else EACH(n, WEIGHTS) a[n] = pack_pair<T>(weights[2 * n], weights[2 * n + 1]);
}

struct Products {
  const Thread& own;
  const u32 base = IN_GROUPS ? uniform(panel_address(panels)) : 0;  // The compiler would read it anew for each tile.
  u32 queries[STEPS][4];

  DEVICE void load_queries(u32 step) {
    load_matrices<4>(queries[step], Queries{0}.at(own.strip + own.lane % 16, 2 * step + own.lane / 16));
  }

  // The scores are there after `await_scores`.
  DEVICE void start_scores(f32* scores, Keys keys) {
    if constexpr (IN_GROUPS) {
      const u64 a = describe_panel(base + own.warp / 4 * 64 * 128), b = describe_panel(base + keys.start);
      begin_group_mma<0>(scores);
      EACH(step, STEPS) {
        const u32 panel = step / 4, within = step % 4 * 32;
        const u64 right = advanced(b, panel * Keys::PANEL + within);
        if constexpr (HOLDS) in_pieces<KEYS, false>(scores, queries[step], right, step);
        else in_pieces<KEYS, false>(scores, advanced(a, panel * Queries::PANEL + within), right, step);
      }
      commit_group_mma();
    } else {
      EACH(n, KEYS / 2) scores[n] = 0;
      EACH(step, STEPS) {
        if constexpr (!HOLDS) load_queries(step);
        const u8* row = keys.at(own.own_keys + own.lane / 16 * 8 + own.lane % 8, 2 * step + own.lane / 8 % 2);
        EACH(n, KEYS / 16) {
          u32 b[4];
          load_matrices<4>(b, row + 16 * n * 128);
          EACH(half, 2) mma<T>(scores + 8 * n + 4 * half, queries[step], b[2 * half], b[2 * half + 1]);
        }
      }
    }
  }

  DEVICE void await_scores(f32* scores) const {
    if constexpr (IN_GROUPS) await_group_mma<KEYS / 2>(scores);
  }

  DEVICE void add_values(f32* sums, const u32* weights, Values values) const {
    const u32 lane = own.lane;
    if constexpr (IN_GROUPS) {
      const u64 b = describe_panel(base + values.start, Values::PANEL);
      begin_group_mma<WIDTH / 2>(sums);
      EACH(step, KEYS / 16) in_pieces<WIDTH, true>(sums, weights + 4 * step, advanced(b, 16 * step * 128), true);
      commit_group_mma();
      await_group_mma<WIDTH / 2>(sums);
    } else if constexpr (same<T, f32>) {
      EACH(step, KEYS / 8) EACH(n, WIDTH / 8) {
        u32 b[2];
        EACH(e, 2) {
          const u8* chunk = values.at(own.own_keys + lane % 4 * 2 + e, 2 * n + lane / 16) + 8 * step * 128;
          b[e] = ((const u32*)chunk)[lane / 4 % 4];
        }
        mma<T>(sums + 4 * n, weights + 4 * step, b[0], b[1]);
      }
    } else {
      EACH(step, KEYS / 16) EACH(n, WIDTH / 16) {
        u32 b[4];
        load_matrices<4, true>(b, values.at(own.own_keys + lane % 16, 2 * n + lane / 16) + 16 * step * 128);
        EACH(half, 2) mma<T>(sums + 8 * n + 4 * half, weights + 4 * step, b[2 * half], b[2 * half + 1]);
      }
    }
  }
};

}  // namespace flash

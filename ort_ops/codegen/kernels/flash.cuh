// Attention that stores no scores. A block has some rows of one unit, and goes through the keys a tile at a time.
//
// A warp has a strip of rows and KEYS keys of each tile. With few rows, KEY_WARPS warps share a strip, and several
// blocks share a unit's keys. The first pass takes short cuts: it skips what the mask shuts, and rounds no score.
// Where that could show, as in a row that is wholly masked or that has a NaN, the block starts again without them.

#ifdef __CUDA_ARCH__
extern __shared__ __align__(1024) u8 panels[];
#else
#define panels ((u8*)shared_memory)
#endif

// ROWS rows of CHUNKS chunks in shared memory, as the panels of wgmma.cuh. They spare `load_matrices` conflicts too.
template <u32 ROWS, u32 CHUNKS> struct Tile {
  static constexpr u32 PANEL = ROWS * 128, PANELS = (CHUNKS + 7) / 8, BYTES = PANELS * PANEL;
  u8* start;

  DEVICE u8* at(u32 row, u32 chunk) const { return start + chunk / 8 * PANEL + row * 128 + (chunk % 8 ^ row % 8) * 16; }

  // Calls `visit(place, row, step, chunk)` for this thread's chunks, which are in row `row + step`.
  template <bool UNROLLED, class Visit> DEVICE void deal(Visit visit) const {
    constexpr u32 SPAN = THREADS / 8, STEPS = (ROWS + SPAN - 1) / SPAN;
    const u32 row = threadIdx.x / 8, first = threadIdx.x % 8;
    const auto one = [&](u32 n) {
      const u32 step = n / PANELS * SPAN, panel = n % PANELS, chunk = 8 * panel + first;
      if ((ROWS % SPAN == 0 || row + step < ROWS) && (CHUNKS % 8 == 0 || chunk < CHUNKS))
        visit(SPAN % 8 ? at(row + step, chunk) : at(row, first) + panel * PANEL + step * 128, row, step, chunk);
    };
    if constexpr (UNROLLED) EACH(n, STEPS * PANELS) one(n);
    else ROLLED for (u32 n = 0; n < STEPS * PANELS; ++n) one(n);
  }
};

// Blocks go through the units a section at a time, whose keys stay in the L2 cache. In a section the last rows come
// first, since a causal mask leaves them the most work.
struct FlashGrid {
  Divisor shares, section, row_tiles;
  i64 units, tiles, tiles_a_share, partials;
};

// How scores are made. `open` and `exact` change the sums of two rows and two keys in place.
template <u32 GUARD_, bool GATED_, bool LINEAR_, bool FINAL_, class Open, class Exact> struct Scores {
  static constexpr u32 GUARD = GUARD_;       // Which rows have weights of 0.
  static constexpr bool GATED = GATED_;      // There is a mask.
  static constexpr bool LINEAR = LINEAR_;    // `open` does nothing.
  static constexpr bool FINAL = FINAL_;      // What the mask shuts is minus infinity.
  f32 factor;                                // From what `open` gives to a score. It is positive.
  Open open;
  Exact exact;
};

template <u32 GUARD, bool GATED, bool LINEAR, bool FINAL, class Open, class Exact>
DEVICE Scores<GUARD, GATED, LINEAR, FINAL, Open, Exact> scores_of(f32 factor, Open open, Exact exact) {
  return {factor, open, exact};
}

template <class T, u32 SIZE, u32 VALUE_SIZE, u32 WIDTH, u32 KEY_WARPS, u32 KEYS, u32 STAGES, bool IN_GROUPS,
          bool HOLDS_QUERIES, bool PLAIN_KEYS, u32 EXACT_COLUMNS>
struct Flash {
  static constexpr u32 LANES = 16 / sizeof(T), DEPTH = MMA_DEPTH<T>, STEPS = (SIZE + DEPTH - 1) / DEPTH;
  static constexpr u32 ROW_WARPS = WARPS / KEY_WARPS, ROWS = ROW_WARPS * STRIP, TILE = KEY_WARPS * KEYS;
  static constexpr u32 VALUE_CHUNKS = (VALUE_SIZE + LANES - 1) / LANES, WEIGHTS = KEYS * 2 / LANES;
  // Between these peaks, neither a mask's finite value nor the rounding of a score matters.
  static constexpr f32 LOW_PEAK = -4096, HIGH_PEAK = 65536;
  static constexpr f32 HEAVIEST = 16384;  // A weight must fit a float16.
  typedef Tile<ROWS, 2 * STEPS> Queries;
  typedef Tile<TILE, 2 * STEPS> Keys;
  typedef Tile<TILE, WIDTH / LANES> Values;
  enum Pass { QUICK, CAREFUL, VOIDING };

  const Heads& heads;
  const FlashGrid& grid;
  const Findings& findings;
  const u32 lane = threadIdx.x % WARP, warp = __shfl_sync(WHOLE_WARP, threadIdx.x / WARP, 0);
  const u32 strip = warp / KEY_WARPS * STRIP, own_keys = warp % KEY_WARPS * KEYS;
  index_t unit, first_row;
  u32 share, stage = 0;
  u32 queries[HOLDS_QUERIES ? STEPS : 1][4];
  // A lane has two rows. Its totals are over its own keys, until the end of a pass.
  f32 sums[WIDTH / 2], peaks[2], totals[2];
  u32 voided = 0;  // A bit a row.
  u32 unsettled;

  DEVICE Flash(u32 block, const Heads& heads, const FlashGrid& grid, const Findings& findings)
      : heads(heads), grid(grid), findings(findings) {
    index_t rest = block;
    share = grid.shares.peel(rest);
    unit = grid.section.peel(rest);
    first_row = (grid.row_tiles.size() - 1 - grid.row_tiles.peel(rest)) * ROWS;
    unit += rest * grid.section.size();
  }

  DEVICE Row own_row(u32 r) const { return heads.row(unit, first_row + strip + afresh(lane) / 4 + 8 * r); }
  DEVICE Keys keys_in(u32 stage) const { return {panels + Queries::BYTES + stage * (Keys::BYTES + Values::BYTES)}; }
  DEVICE Values values_in(u32 stage) const { return {keys_in(stage).start + Keys::BYTES}; }

  static DEVICE f32 row_maximum(f32 x) {
    x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 1));
    return fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 2));
  }

  template <u32 COUNT> static DEVICE void round_operands(u32* registers) {
    if constexpr (same<T, f32>) EACH(n, COUNT) registers[n] = to_tf32(from_bits<f32>(registers[n]));
  }

  DEVICE void load_queries(u32* to, u32 step) const {
    load_matrices<4>(to, Queries{panels}.at(strip + lane % 16, 2 * step + lane / 16));
    round_operands<4>(to);
  }

  // One instruction takes a power of two of columns.
  static constexpr DEVICE u32 piece(u32 columns) { return columns >= 128 ? 128 : columns >= 64 ? 64 : columns >= 32 ? 32 : 16; }

  template <u32 COLUMNS, bool TRANSPOSED, class A> static DEVICE void in_pieces(f32* to, A a, u64 b, bool adds) {
    constexpr u32 PIECE = piece(COLUMNS), BYTES = TRANSPOSED ? PIECE / 64 * Values::PANEL : PIECE * 128;
    group_mma<T, PIECE, TRANSPOSED>(to, a, b, adds);
    if constexpr (COLUMNS > PIECE) in_pieces<COLUMNS - PIECE, TRANSPOSED>(to + PIECE / 2, a, advanced(b, BYTES), adds);
  }

  DEVICE void start_scores(f32* scores) const {
    const Keys keys = keys_in(stage);
    if constexpr (IN_GROUPS) {
      const u64 a = describe_panel(panels + warp / 4 * 64 * 128), b = describe_panel(keys.start);
      begin_group_mma<0>(scores);
      EACH(step, STEPS) {
        const u64 right = advanced(b, step / 4 * Keys::PANEL + step % 4 * 32);
        if constexpr (HOLDS_QUERIES) in_pieces<KEYS, false>(scores, queries[step], right, step);
        else in_pieces<KEYS, false>(scores, advanced(a, step / 4 * Queries::PANEL + step % 4 * 32), right, step);
      }
      commit_group_mma();
    } else {
      EACH(n, KEYS / 2) scores[n] = 0;
      EACH(step, STEPS) {
        u32 a[4], b[4];
        if constexpr (!HOLDS_QUERIES) load_queries(a, step);
        EACH(n, KEYS / 16) {
          load_matrices<4>(b, keys.at(own_keys + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2) + 16 * n * 128);
          round_operands<4>(b);
          EACH(half, 2) mma<T>(scores + 8 * n + 4 * half, HOLDS_QUERIES ? queries[step] : a, b[2 * half], b[2 * half + 1]);
        }
      }
    }
  }

  // In tf32, the order of the depth is the one in which a lane holds its weights.
  static DEVICE void as_operands(u32* a, const f32* weights) {
    if constexpr (same<T, f32>) EACH(n, WEIGHTS) a[n] = to_tf32(weights[n / 4 * 4 + n % 2 * 2 + n / 2 % 2]);
    else EACH(n, WEIGHTS) a[n] = pack_pair<T>(weights[2 * n], weights[2 * n + 1]);
  }

  DEVICE void add_values(const u32* a) {
    const Values values = values_in(stage);
    if constexpr (same<T, f32>) {
      EACH(step, KEYS / 8) {
        EACH(n, WIDTH / 8) {
          u32 b[2];
          EACH(e, 2) b[e] = to_tf32(((f32*)(values.at(own_keys + lane % 4 * 2 + e, 2 * n + lane / 16) + 8 * step * 128))[lane / 4 % 4]);
          mma<T>(sums + 4 * n, a + 4 * step, b[0], b[1]);
        }
      }
    } else {
      if constexpr (IN_GROUPS) {
        const u64 b = describe_panel(values.start, Values::PANEL);
        begin_group_mma<WIDTH / 2>(sums);
        EACH(step, KEYS / 16) in_pieces<WIDTH, true>(sums, a + 4 * step, advanced(b, 16 * step * 128), true);
        commit_group_mma();
        await_group_mma<WIDTH / 2>(sums);
      } else {
        EACH(step, KEYS / 16) EACH(n, WIDTH / 16) {
          u32 b[4];
          load_matrices<4, true>(b, values.at(own_keys + lane % 16, 2 * n + lane / 16) + 16 * step * 128);
          EACH(half, 2) mma<T>(sums + 8 * n + 4 * half, a + 4 * step, b[2 * half], b[2 * half + 1]);
        }
      }
    }
  }

  // Many scores go through local memory, so that the code is short and needs few registers.
  template <class Exact> DEVICE void score_exactly(f32* scores, index_t key, Exact exact) const {
    const Row rows[] = {own_row(0), own_row(1)};
    const auto score_four = [&](f32* four, index_t key) {
      exact(rows, key, four);
      EACH(n, 4) {
        // The lowest finite score must stay finite.
        const bool absent = key + n % 2 >= (index_t)heads.keys || voided >> n / 2 & 1 || four[n] < LOWEST;
        four[n] = absent ? minus_infinity() : op::maximum(four[n] * LOG2_E, LOWEST);
      }
    };
    if constexpr (KEYS <= EXACT_COLUMNS) {
      EACH(n, KEYS / 8) score_four(scores + 4 * n, key + 8 * n);
    } else {
      alignas(16) f32 parked[KEYS / 2];
      EACH(n, KEYS / 2) parked[n] = scores[n];
      ROLLED for (u32 round = 0; round < KEYS / 16; ++round)
        EACH(n, 2) score_four(parked + 8 * round + 4 * n, key + 16 * round + 8 * n);
      EACH(n, KEYS / 2) scores[n] = parked[n];
    }
  }

  // Returns what the row's weights so far have been multiplied by.
  DEVICE f32 raise_peak(u32 r, f32 peak) {
    const f32 shrink = op::rough_exp2(peaks[r] - peak);
    peaks[r] = peak;
    totals[r] *= shrink;
    EACH(n, WIDTH / 8) EACH(e, 2) sums[4 * n + 2 * r + e] *= shrink;
    return shrink;
  }

  // Turns scores into weights. Any peak serves that keeps them in range, so unless `eager` it tries the old one.
  // If even float32 overflows, the total becomes NaN, which the next pass mends.
  DEVICE void weigh(f32* scores, f32 factor, bool eager) {
    if (eager) {
      EACH(r, 2) {
        f32 tops[2] = {scores[2 * r], scores[2 * r + 1]};
        EACH(n, KEYS / 8) EACH(e, 2) tops[e] = fmaxf(tops[e], scores[4 * n + 2 * r + e]);
        raise_peak(r, fmaxf(peaks[r], row_maximum(fmaxf(tops[0], tops[1])) * factor));
      }
      unsettled = __ballot_sync(WHOLE_WARP, fminf(peaks[0], peaks[1]) < LOW_PEAK);
    }
    f32 added[2];
    EACH(n, KEYS / 2) {
      scores[n] = op::rough_exp2(fmaf(scores[n], factor, -peaks[n / 2 % 2]));
      added[n / 2 % 2] = n < 4 && n % 2 == 0 ? scores[n] : added[n / 2 % 2] + scores[n];
    }
    if (!eager && __any_sync(WHOLE_WARP, fmaxf(added[0], added[1]) > HEAVIEST)) {
      EACH(r, 2) {
        const f32 most = row_maximum(fmaxf(added[r], 1));
        const f32 shrink = raise_peak(r, most < 1e36f ? peaks[r] + ((to_bits(most) >> 23) - 127) : -minus_infinity());
        added[r] *= shrink;
        EACH(n, KEYS / 8) EACH(e, 2) scores[4 * n + 2 * r + e] *= shrink;
        if (most >= 1e36f) added[r] = from_bits<f32>(0x7fc00000);
      }
    }
    EACH(r, 2) totals[r] += added[r];
  }

  template <class S> DEVICE void take_tile(f32* scores, u32 tile, Kind kind, const u32* marks, const S& s) {
    const index_t first = (index_t)tile * TILE + own_keys, key = first + afresh(lane) % 4 * 2;
    f32 factor = s.factor * LOG2_E;
    if (kind == EXACT) {
      score_exactly(scores, key, s.exact);
      factor = 1;
    } else {
      if constexpr (!S::LINEAR) {
        const Row rows[] = {own_row(0), own_row(1)};
        EACH(n, KEYS / 8) s.open(rows, key + 8 * n, scores + 4 * n);
      }
      if (kind == MARKED || first + KEYS > (index_t)heads.keys) {
        const i32 left = least<index_t>(heads.keys - first, KEYS) - afresh(lane) % 4 * 2;
        const u32 past = left <= 0 ? ~0u : __funnelshift_lc(0, ~0u, left / 8 * 2 + least(left % 8, 2));
        // A sum, so that a NaN stays.
        EACH(n, KEYS / 2) if ((marks[n / 2 % 2] | past) >> (n / 4 * 2 + n % 2) & 1) scores[n] += minus_infinity();
      }
    }
    weigh(scores, factor, !S::LINEAR || kind == EXACT || unsettled);
  }

  // Lane n learns of tile `tile`: its kind for this warp, and whether the block and the warp's group need it.
  template <class S> DEVICE Kind kind_of(u32 tile, bool exists, Pass pass, bool& for_block, bool& for_group) const {
    const auto has_rows = [&](u32 strip) { return first_row + strip < (index_t)heads.rows; };
    Kind own = pass == QUICK ? WHOLE : EXACT;
    for_block = exists, for_group = exists && has_rows(strip / 64 * 64);
    if (S::GATED && KEY_WARPS == 1 && pass == QUICK && exists) {
      const bool suspect = pointer<u8>(findings.suspects)[unit * (index_t)findings.tiles + tile];
      for_block = for_group = false;
      EACH(n, ROW_WARPS) {
        const Row row = heads.row(unit, first_row + n * STRIP);
        const Kind found = (Kind)pointer<u8>(findings.kinds)[findings.entry(row.outer, row.query, tile)];
        const Kind kind = !row.live ? EMPTY : suspect ? EXACT : found;
        for_block |= kind != EMPTY, for_group |= kind != EMPTY && n / 4 == warp / 4;
        if (n == warp) own = kind;
      }
    }
    return has_rows(strip) && (index_t)tile * TILE + own_keys < (index_t)heads.keys ? own : EMPTY;
  }

  template <class S, class FetchKeys, class FetchValues>
  DEVICE void sweep(Pass pass, const S& s, FetchKeys fetch_keys, FetchValues fetch_values) {
    const Row head = heads.row(unit, 0);
    const u32 begin = share * (u32)grid.tiles_a_share, end = least<u32>(begin + grid.tiles_a_share, grid.tiles);
    EACH(n, WIDTH / 2) sums[n] = 0;
    EACH(r, 2) peaks[r] = LOWEST, totals[r] = 0;
    unsettled = true;
    ROLLED for (u32 window = begin; window < end; window += WARP) {
      bool for_block, for_group;
      const Kind kinds = kind_of<S>(window + lane, window + lane < end, pass, for_block, for_group);
      const u32 of_group = __ballot_sync(WHOLE_WARP, for_group);
      const u32 low_bits = __ballot_sync(WHOLE_WARP, kinds & 1), high_bits = __ballot_sync(WHOLE_WARP, kinds & 2);
      u32 due = __ballot_sync(WHOLE_WARP, for_block), unfetched = due;
      const auto fetch = [&](u32 stage) {
        if (unfetched) {
          const index_t first = (index_t)(window + __ffs(unfetched) - 1) * TILE;
          const u32 left = least<index_t>(heads.keys - first, TILE);
          unfetched &= unfetched - 1;
          keys_in(stage).template deal<PLAIN_KEYS>([&](u8* to, u32 row, u32 step, u32 chunk) {
            fetch_keys(to, head, first + row, step, chunk, row + step < left);
          });
          values_in(stage).template deal<PLAIN_KEYS>([&](u8* to, u32 row, u32 step, u32 chunk) {
            fetch_values(to, head, first + row, step, chunk, row + step < left);
          });
        }
        commit_copies();
      };
      const auto wrapped = [](u32 stage) { return stage < STAGES ? stage : stage - STAGES; };
      ROLLED for (u32 n = 0; n + 1 < STAGES; ++n) fetch(wrapped(stage + n));
      if constexpr (HOLDS_QUERIES) {
        await_copies<STAGES - 1>();
        __syncthreads();
        EACH(step, STEPS) load_queries(queries[step], step);
      }
      ROLLED for (; due; due &= due - 1, stage = wrapped(stage + 1)) {
        const u32 place = __ffs(due) - 1, tile = window + place;
        if constexpr (STAGES == 1) __syncthreads(), fetch(0);
        await_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
        if constexpr (IN_GROUPS) show_to_group_mma();
        __syncthreads();
        const Kind kind = (Kind)((low_bits >> place & 1) + 2 * (high_bits >> place & 1));
        const bool idles = IN_GROUPS ? !(of_group >> place & 1) : kind == EMPTY;
        if (STAGES > 1 && (idles || !IN_GROUPS)) fetch(wrapped(stage + STAGES - 1));
        if (idles) continue;
        f32 scores[KEYS / 2];
        start_scores(scores);
        if constexpr (STAGES > 1 && IN_GROUPS) fetch(wrapped(stage + STAGES - 1));
        u32 marks[2] = {};
        if (S::GATED && kind == MARKED) EACH(r, 2) marks[r] = *findings.marks_of(head.outer, own_row(r).query, tile);
        if constexpr (IN_GROUPS) await_group_mma<KEYS / 2>(scores);
        u32 weights[WEIGHTS];
        if (IN_GROUPS && kind == EMPTY) {
          EACH(n, WEIGHTS) weights[n] = afresh(0);
        } else {
          take_tile(scores, tile, kind, marks, s);
          as_operands(weights, scores);
        }
        add_values(weights);
      }
    }
    EACH(r, 2) {
      totals[r] += __shfl_xor_sync(WHOLE_WARP, totals[r], 1);
      totals[r] += __shfl_xor_sync(WHOLE_WARP, totals[r], 2);
    }
    await_copies<0>();
  }

  template <class S> DEVICE bool needs_another(Pass pass) {
    const bool has_keys = (index_t)share * (index_t)grid.tiles_a_share * TILE + own_keys < (index_t)heads.keys;
    bool needs = false;
    EACH(r, 2) {
      if (first_row + strip + lane / 4 + 8 * r >= (index_t)heads.rows) continue;
      const bool is_nan = totals[r] != totals[r], is_low = has_keys && peaks[r] < LOW_PEAK && !(S::FINAL && totals[r] == 0);
      if (pass == QUICK) needs |= is_nan || is_low || peaks[r] > HIGH_PEAK;
      if (pass == CAREFUL && S::GUARD == NAN_ROWS) needs |= is_nan, voided |= is_nan << r;
    }
    return __any_sync(WHOLE_WARP, __syncthreads_or(needs));  // So the compiler knows that no warp diverges.
  }

  DEVICE void write_partial(f32* to, u32 r) const {
    EACH(n, WIDTH / 8) *(u64*)(to + 8 * n + lane % 4 * 2) = pack<u64>(sums + 4 * n + 2 * r);
    if (lane % 4 == 0) to[WIDTH] = peaks[r], to[WIDTH + 1] = voided >> r & 1 ? from_bits<f32>(0x7fc00000) : totals[r];
  }

  DEVICE f32* partial_of(index_t row) const {
    return pointer<f32>(grid.partials) + ((unit * (index_t)heads.rows + row) * grid.shares.size() + share) * PARTIAL<WIDTH>;
  }

  // A warp passes its strip through shared memory, so that a lane stores 16 bytes.
  template <u32 GUARD, bool SHARED, class Store> DEVICE void finish_strip(Store store_chunk) const {
    if (SHARED && grid.shares.size() > 1) {
      EACH(r, 2) if (own_row(r).live) write_partial(partial_of(first_row + strip + lane / 4 + 8 * r), r);
      return;
    }
    const Tile<ROWS, WIDTH / LANES> staged{panels};
    EACH(r, 2) {
      const f32 factor = normaliser<GUARD>(totals[r], heads.keys);
      EACH(n, WIDTH / 8) {
        const f32 pair[] = {sums[4 * n + 2 * r] * factor, sums[4 * n + 2 * r + 1] * factor};
        const u32 row = strip + lane / 4 + 8 * r;
        if constexpr (same<T, f32>) ((u64*)staged.at(row, 2 * n + lane / 2 % 2))[lane % 2] = pack<u64>(pair);
        else ((u32*)staged.at(row, n))[lane % 4] = pack_pair<T>(pair[0], pair[1]);
      }
    }
    __syncwarp();
    EACH(n, STRIP / 4) {
      const u32 row = strip + 4 * n + lane / 8;
      const Row at = heads.row(unit, first_row + row);
      EACH(panel, (VALUE_CHUNKS + 7) / 8) {
        const u32 chunk = 8 * panel + lane % 8;
        if (!at.live || chunk >= VALUE_CHUNKS) continue;
        const uint4 raw = *(const uint4*)staged.at(row, chunk);
        T values[LANES];
        EACH_LANE values[l] = unpack<T>(raw, l);
        store_chunk(at, chunk, values);
      }
    }
  }

  template <u32 GUARD, bool SHARED, class Store> DEVICE void join_warps(Store store_chunk) const {
    constexpr u32 WORDS = PARTIAL<WIDTH>;
    f32* const partials = (f32*)panels;
    EACH(r, 2) if (own_row(r).live) write_partial(partials + (warp % KEY_WARPS * ROWS + strip + lane / 4 + 8 * r) * WORDS, r);
    __syncthreads();
    ROLLED for (u32 place = threadIdx.x; place < ROWS * VALUE_CHUNKS; place += THREADS) {
      const u32 row = place / VALUE_CHUNKS, chunk = place % VALUE_CHUNKS;
      const Row at = heads.row(unit, first_row + row);
      if (!at.live) break;
      const Merged<WIDTH, LANES> merged(partials + row * WORDS, chunk * LANES, KEY_WARPS, ROWS * WORDS);
      if (SHARED && grid.shares.size() > 1) {
        f32* const to = partial_of(first_row + row);
        store<LANES, 16>(to + chunk * LANES, merged.sums);
        if (chunk == 0) to[WIDTH] = merged.peak, to[WIDTH + 1] = merged.total;
      } else {
        T values[LANES];
        merged.template finish<T, GUARD>(values, heads.keys);
        store_chunk(at, chunk, values);
      }
    }
  }

  // SHARED says whether several blocks may share a unit's keys.
  template <bool SHARED, class S, class FetchQueries, class FetchKeys, class FetchValues, class Store>
  DEVICE void run(const S& s, FetchQueries fetch_queries, FetchKeys fetch_keys, FetchValues fetch_values, Store store_chunk) {
    if (unit >= (index_t)grid.units) return;
    Queries{panels}.template deal<true>([&](u8* to, u32 row, u32 step, u32 chunk) {
      const Row at = heads.row(unit, first_row + row + step);
      fetch_queries(to, at, chunk, at.live);
    });
    commit_copies();
    Pass pass = S::GATED && (KEY_WARPS > 1 || !findings.kinds) ? CAREFUL : QUICK;
    ROLLED for (;; pass = (Pass)(pass + 1)) {
      sweep(pass, s, fetch_keys, fetch_values);
      if (!needs_another<S>(pass)) break;
    }
    if constexpr (KEY_WARPS > 1) join_warps<S::GUARD, SHARED>(store_chunk);
    else finish_strip<S::GUARD, SHARED>(store_chunk);
  }
};

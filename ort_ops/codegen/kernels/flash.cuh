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
  template <bool UNROLLED, class Visit> DEVICE void deal(Visit visit, u32 thread = threadIdx.x) const {
    constexpr u32 SPAN = THREADS / 8, STEPS = (ROWS + SPAN - 1) / SPAN;
    const u32 row = thread / 8, first = thread % 8;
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
  i64 units, rows, tiles, tiles_a_share;
  i64 partials;  // Their address, or in a cluster their place in shared memory.
  i64 wave;      // How many blocks the card runs at once.
};

struct Place {
  index_t unit, first_row;
  u32 share;

  DEVICE Place(const FlashGrid& grid, index_t block) {
    share = grid.shares.peel(block);
    unit = grid.section.peel(block);
    first_row = (grid.row_tiles.size() - 1 - grid.row_tiles.peel(block)) * (index_t)grid.rows;
    unit += block * grid.section.size();
  }
};

// `fetch` starts to put 16 bytes of a row into shared memory. `touch` asks the L2 cache for them, and reads nothing.
template <class Fetch, class Touch> struct Operand { Fetch fetch; Touch touch; };
template <class Q, class K, class V> struct Operands { Q queries; K keys; V values; };

// How scores are made. `open` and `exact` take two rows and the first of two keys. They load what they need, and return
// a function that changes the four sums in place.
template <class Traits, class Open, class Exact> struct Scores : Traits {
  f32 factor;  // From what `open` gives to a score. It is positive.
  Open open;
  Exact exact;
};

template <u32 GUARD_, bool QUICKENS_, bool GATED_, bool LINEAR_, bool FINAL_> struct ScoreTraits {
  static constexpr u32 GUARD = GUARD_;         // Which rows have weights of 0.
  static constexpr bool QUICKENS = QUICKENS_;  // There may be a pass with short cuts.
  static constexpr bool GATED = GATED_;        // That pass needs a survey of the mask.
  static constexpr bool LINEAR = LINEAR_;      // `open` does nothing.
  static constexpr bool FINAL = FINAL_;        // What the mask shuts is minus infinity.
};

template <class T, u32 SIZE, u32 VALUE_SIZE, u32 WIDTH, u32 KEY_WARPS, u32 KEYS, u32 STAGES, bool IN_GROUPS,
          bool HOLDS_QUERIES, bool PLAIN_KEYS, u32 EXACT_COLUMNS, u32 CLUSTER>
struct Flash : Place {
  static constexpr u32 LANES = 16 / sizeof(T), DEPTH = MMA_DEPTH<T>, STEPS = (SIZE + DEPTH - 1) / DEPTH;
  static constexpr u32 ROW_WARPS = WARPS / KEY_WARPS, ROWS = ROW_WARPS * STRIP, TILE = KEY_WARPS * KEYS;
  static constexpr u32 VALUE_CHUNKS = (VALUE_SIZE + LANES - 1) / LANES, WEIGHTS = KEYS * 2 / LANES;
  // Between these peaks, neither a mask's finite value nor the rounding of a score matters.
  static constexpr f32 LOW_PEAK = -4096, HIGH_PEAK = 65536;
  static constexpr f32 HEAVIEST = 16384;  // A weight must fit a float16.
  typedef Tile<ROWS, 2 * STEPS> Queries;
  typedef Tile<TILE, 2 * STEPS> Keys;
  typedef Tile<TILE, WIDTH / LANES> Values;
  static constexpr u32 WORDS = PARTIAL<WIDTH>;
  enum Pass { QUICK, CAREFUL, VOIDING };

  const Heads& heads;
  const FlashGrid& grid;
  const Findings& findings;
  const u32 lane = threadIdx.x % WARP, warp = __shfl_sync(WHOLE_WARP, threadIdx.x / WARP, 0);
  const u32 base = IN_GROUPS ? __shfl_sync(WHOLE_WARP, panel_address(panels), 0) : 0;  // Kept, and not read anew.
  const u32 strip = warp / KEY_WARPS * STRIP, own_keys = warp % KEY_WARPS * KEYS;
  u32 stage;
  u32 queries[HOLDS_QUERIES ? STEPS : 1][4];
  // A lane has two rows. Its totals are over its own keys, until the end of a pass.
  f32 sums[WIDTH / 2], peaks[2], totals[2];
  u32 voided = 0;  // A bit a row.
  u32 unsettled;
  u32 has_queries = false;

  DEVICE Flash(u32 block, const Heads& heads, const FlashGrid& grid, const Findings& findings)
      : Place(grid, block), heads(heads), grid(grid), findings(findings) {}

  DEVICE Row own_row(u32 r) const { return heads.row(unit, first_row + strip + afresh(lane) / 4 + 8 * r); }
  DEVICE u32 live_rows() const { return least<index_t>(heads.rows - first_row, ROWS); }
  DEVICE Inbox inbox() const { return {(u64*)(panels + (u32)grid.partials)}; }
  DEVICE u32 first_tile() const { return share * (u32)grid.tiles_a_share; }
  DEVICE index_t first_key(u32 tile) const { return (index_t)tile * TILE + own_keys; }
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
      const u64 a = describe_panel(base + warp / 4 * 64 * 128), b = describe_panel(base + (u32)(keys.start - panels));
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
        const u64 b = describe_panel(base + (u32)(values.start - panels), Values::PANEL);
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

  template <class Change> DEVICE void score_four(f32* four, index_t key, Change change) const {
    change(four);
    EACH(n, 4) {
      // The lowest finite score must stay finite.
      const bool absent = key + n % 2 >= (index_t)heads.keys || voided >> n / 2 & 1 || four[n] < LOWEST;
      four[n] = absent ? minus_infinity() : op::maximum(four[n] * LOG2_E, LOWEST);
    }
  }

  // Returns a function that makes exact scores. Few have their loads under way by then. Many go through local memory,
  // so that the code is short and needs few registers.
  template <class Exact> DEVICE auto prepare_exactly(u32 tile, Exact exact) const {
    if constexpr (KEYS == 16) {
      const index_t key = first_key(tile) + lane % 4 * 2;
      const Row rows[] = {own_row(0), own_row(1)};
      const auto low = exact(rows, key), high = exact(rows, key + 8);
      return [=](f32* scores) { score_four(scores, key, low), score_four(scores + 4, key + 8, high); };
    } else {
      return [=](f32* scores) {
        const index_t key = first_key(tile) + afresh(lane) % 4 * 2;
        const Row rows[] = {own_row(0), own_row(1)};
        alignas(16) f32 parked[KEYS / 2];
        EACH(n, KEYS / 2) parked[n] = scores[n];
        ROLLED for (u32 first = 0; first < KEYS; first += EXACT_COLUMNS) {
          f32 round[EXACT_COLUMNS / 2];
          EACH(n, EXACT_COLUMNS / 2) round[n] = parked[first / 2 + n];
          EACH(n, EXACT_COLUMNS / 8) score_four(round + 4 * n, key + first + 8 * n, exact(rows, key + first + 8 * n));
          EACH(n, EXACT_COLUMNS / 2) parked[first / 2 + n] = round[n];
        }
        EACH(n, KEYS / 2) scores[n] = parked[n];
      };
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

  template <class S, class Exactly>
  DEVICE void take_tile(f32* scores, index_t first, Kind kind, const u32* marks, const S& s, Exactly score_exactly) {
    f32 factor = s.factor * LOG2_E;
    const bool is_exact = !S::QUICKENS || kind == EXACT;
    if (is_exact) {
      score_exactly(scores);
      factor = 1;
    } else {
      if constexpr (!S::LINEAR) {
        const Row rows[] = {own_row(0), own_row(1)};
        const index_t key = first + afresh(lane) % 4 * 2;
        EACH(n, KEYS / 8) s.open(rows, key + 8 * n)(scores + 4 * n);
      }
      if (kind == MARKED || first + KEYS > (index_t)heads.keys) {
        const i32 left = least<index_t>(heads.keys - first, KEYS) - afresh(lane) % 4 * 2;
        const u32 past = left <= 0 ? ~0u : __funnelshift_lc(0, ~0u, left / 8 * 2 + least(left % 8, 2));
        // A sum, so that a NaN stays.
        EACH(n, KEYS / 2) if ((marks[n / 2 % 2] | past) >> (n / 4 * 2 + n % 2) & 1) scores[n] += minus_infinity();
      }
    }
    weigh(scores, factor, !S::LINEAR || is_exact || unsettled);
  }

  // Lane n learns of tile `tile`: its kind for this warp, and whether the block needs it.
  template <class S> DEVICE Kind kind_of(u32 tile, bool exists, Pass pass, bool& for_block) const {
    Kind own = pass == QUICK ? WHOLE : EXACT;
    for_block = exists;
    if (S::GATED && pass == QUICK && exists) {
      const bool suspect = pointer<u8>(findings.suspects)[unit * (index_t)findings.tiles + tile];
      for_block = false;
      EACH(n, ROW_WARPS) {
        const Row row = heads.row(unit, first_row + n * STRIP);
        const Kind found = (Kind)pointer<u8>(findings.kinds)[findings.entry(row.outer, row.query, tile)];
        const Kind kind = !row.live ? EMPTY : suspect ? EXACT : found;
        for_block |= kind != EMPTY;
        if (n == warp) own = kind;
      }
    }
    return strip < live_rows() && first_key(tile) < (index_t)heads.keys ? own : EMPTY;
  }

  template <class Fetch> DEVICE void fetch_queries(Fetch fetch) const {
    Queries{panels}.template deal<(KEYS > 32)>([&](u8* to, u32 row, u32 step, u32 chunk) {
      const Row at = heads.row(unit, first_row + row + step);
      fetch(to, at, chunk, at.live);
    }, THREADS - 1 - afresh(threadIdx.x));  // The first threads are the likeliest to have a new key to compute.
  }

  // Up to 32 tiles, a bit each, from `tile` on. Shifts keep clear of the unit that the exponentials wait for.
  struct Cursor {
    u32 tile, due, low_bits, high_bits;

    DEVICE Kind kind() const { return (Kind)(low_bits % 2 + high_bits % 2 * 2); }
    DEVICE void advance() {
      ROLLED do ++tile, due /= 2, low_bits /= 2, high_bits /= 2; while (due && due % 2 == 0);
    }
  };

  template <class S> DEVICE Cursor first_of(u32 window, u32 end, Pass pass) const {
    bool for_block;
    const Kind kind = kind_of<S>(window + lane, window + lane < end, pass, for_block);
    const u32 due = __ballot_sync(WHOLE_WARP, for_block), skipped = S::GATED && due ? __ffs(due) - 1 : 0;
    const u32 low_bits = __ballot_sync(WHOLE_WARP, kind & 1), high_bits = __ballot_sync(WHOLE_WARP, kind & 2);
    return {window + skipped, due >> skipped, low_bits >> skipped, high_bits >> skipped};
  }

  template <class To, class Fetch> DEVICE void fetch_tile(To to, u32 tile, Fetch fetch) const {
    const Row head = heads.row(unit, 0);
    const index_t first = (index_t)tile * TILE;
    const u32 left = least<index_t>(heads.keys - first, TILE);
    to.template deal<PLAIN_KEYS>([&](u8* to, u32 row, u32 step, u32 chunk) {
      fetch(to, head, first + row, step, chunk, row + step < left);
    });
  }

  // Asks the L2 cache for a block's first keys and values, and in another block's case for its queries.
  template <class O> DEVICE void touch(const Place& place, const O& operands) const {
    constexpr u32 TOUCHED = 8;
    if (place.unit >= (index_t)grid.units) return;
    const u32 thread = afresh(threadIdx.x);
    const Row at = heads.row(place.unit, place.first_row + thread);
    const index_t key = (index_t)place.share * (index_t)grid.tiles_a_share * TILE + thread;
    EACH(n, Keys::PANELS * 8 / TOUCHED) {
      if constexpr (KEY_WARPS == 1) operands.queries.touch(at, TOUCHED * n, at.live && thread < ROWS);
      operands.keys.touch(at, key, 0, TOUCHED * n, key < (index_t)heads.keys);
    }
    EACH(n, Values::PANELS * 8 / TOUCHED) operands.values.touch(at, key, 0, TOUCHED * n, key < (index_t)heads.keys);
  }

  template <class S> DEVICE void load_marks(u32* marks, const Cursor& at) const {
    marks[0] = marks[1] = 0;
    if (S::GATED && at.kind() == MARKED) EACH(r, 2) marks[r] = *findings.marks_of(own_row(r).outer, own_row(r).query, at.tile);
  }

  static DEVICE u32 wrapped(u32 stage) { return stage < STAGES ? stage : stage - STAGES; }

  template <class S, class O> DEVICE void take_window(Cursor at, const S& s, const O& operands) {
    Cursor ahead = at;
    const auto fetch = [&](u32 stage) {
      if (ahead.due) {
        fetch_tile(keys_in(stage), ahead.tile, operands.keys.fetch);
        fetch_tile(values_in(stage), ahead.tile, operands.values.fetch);
        ahead.advance();
      }
      commit_copies();
    };
    ROLLED for (u32 n = 0; n + 1 < STAGES; ++n) fetch(wrapped(stage + n));
    // Queries may be computed, which keeps a thread waiting, so the keys are asked for first.
    if (!has_queries) {
      fetch_queries(operands.queries.fetch), commit_copies(), await_copies<0>(), has_queries = true;
      // Blocks that start together would all wait for memory together, and then all leave it idle.
      if (KEY_WARPS == 1 && grid.wave) touch(Place(grid, blockIdx.x + grid.wave), operands);
    }
    if constexpr (HOLDS_QUERIES) {
      __syncthreads();
      EACH(step, STEPS) load_queries(queries[step], step);
    }
    ROLLED for (; at.due; at.advance(), stage = wrapped(stage + 1)) {
      const auto score_exactly = prepare_exactly(at.tile, s.exact);
      await_copies<STAGES - 2>();
      if constexpr (IN_GROUPS) show_to_group_mma();
      __syncthreads();
      if constexpr (!IN_GROUPS) fetch(wrapped(stage + STAGES - 1));
      if (!IN_GROUPS && at.kind() == EMPTY) continue;
      f32 scores[KEYS / 2];
      u32 marks[2], weights[WEIGHTS];
      start_scores(scores);
      load_marks<S>(marks, at);
      if constexpr (IN_GROUPS) fetch(wrapped(stage + STAGES - 1)), await_group_mma<KEYS / 2>(scores);
      if (IN_GROUPS && at.kind() == EMPTY) {
        EACH(n, WEIGHTS) weights[n] = afresh(0);
      } else {
        take_tile(scores, first_key(at.tile), at.kind(), marks, s, score_exactly);
        as_operands(weights, scores);
      }
      add_values(weights);
    }
  }

  template <class S, class O> DEVICE void sweep(Pass pass, const S& s, const O& operands) {
    const u32 end = least<u32>(first_tile() + grid.tiles_a_share, grid.tiles);
    EACH(n, WIDTH / 2) sums[n] = 0;
    EACH(r, 2) peaks[r] = LOWEST, totals[r] = 0;
    unsettled = true, stage = 0;
    ROLLED for (u32 window = first_tile(); window < end; window += WARP) take_window(first_of<S>(window, end, pass), s, operands);
    EACH(r, 2) {
      totals[r] += __shfl_xor_sync(WHOLE_WARP, totals[r], 1);
      totals[r] += __shfl_xor_sync(WHOLE_WARP, totals[r], 2);
    }
    await_copies<0>();
  }

  template <class S> DEVICE bool needs_another(Pass pass) {
    const bool has_keys = first_key(first_tile()) < (index_t)heads.keys;
    bool needs = false;
    EACH(r, 2) {
      if (first_row + strip + lane / 4 + 8 * r >= (index_t)heads.rows) continue;
      const bool is_nan = totals[r] != totals[r], is_low = has_keys && peaks[r] < LOW_PEAK && !(S::FINAL && totals[r] == 0);
      if (S::QUICKENS && pass == QUICK) needs |= is_nan || is_low || peaks[r] > HIGH_PEAK;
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

  // Calls `take(row, column, merged)` for each COLUMNS columns of the rows, whose COUNT partial results lie `step`
  // rows apart.
  template <u32 COUNT, u32 COLUMNS, class Take> DEVICE void merge_rows(const f32* partials, u32 step, Take take) const {
    constexpr u32 ACROSS = VALUE_CHUNKS * LANES / COLUMNS;
    ROLLED for (u32 place = threadIdx.x; place < live_rows() * ACROSS; place += THREADS) {
      const u32 row = place / ACROSS, column = place % ACROSS * COLUMNS;
      take(row, column, Merged<WIDTH, COLUMNS>(partials + row * WORDS, column, COUNT, step * WORDS));
    }
  }

  template <u32 GUARD, bool SHARED, class Store> DEVICE void join_warps(Store store_chunk) const {
    const auto finish = [&](u32 row, u32 column, const Merged<WIDTH, LANES>& merged) {
      T values[LANES];
      merged.template finish<T, GUARD>(values, heads.keys);
      store_chunk(heads.row(unit, first_row + row), column / LANES, values);
    };
    f32* const partials = (f32*)panels;
    EACH(r, 2) {
      const u32 row = strip + lane / 4 + 8 * r;
      if (row < live_rows()) write_partial(partials + (warp % KEY_WARPS * ROWS + row) * WORDS, r);
    }
    __syncthreads();
    if (CLUSTER == 1 && !(SHARED && grid.shares.size() > 1)) return merge_rows<KEY_WARPS, LANES>(partials, ROWS, finish);
    merge_rows<KEY_WARPS, 4>(partials, ROWS, [&](u32 row, u32 column, const Merged<WIDTH, 4>& merged) {
      const f32 tail[4] = {merged.peak, merged.total};
      if constexpr (CLUSTER > 1) {
        f32* const to = inbox().content() + (share * live_rows() + row) * WORDS;
        inbox().send(to + column, merged.sums);
        if (column == 0) inbox().send(to + WIDTH, tail);
      } else {
        store<4, 16>(partial_of(first_row + row) + column, merged.sums);
        if (column == 0) store<4, 16>(partial_of(first_row + row) + WIDTH, tail);
      }
    });
    if constexpr (CLUSTER > 1) {
      inbox().close(share == 0);
      if (share == 0) merge_rows<CLUSTER, LANES>(inbox().content(), live_rows(), finish);
    }
  }

  // SHARED says whether several blocks may share a unit's keys.
  template <bool SHARED, class S, class O, class Store> DEVICE void run(const S& s, const O& operands, Store store_chunk) {
    let_next_start();
    if constexpr (KEY_WARPS > 1) touch(*this, operands);
    if (unit >= (index_t)grid.units) return await_inputs();
    if constexpr (CLUSTER > 1) inbox().open(share == 0, CLUSTER * live_rows() * (VALUE_CHUNKS * LANES + 4) * sizeof(f32));
    await_inputs();
    Pass pass = !S::QUICKENS || (S::GATED && !findings.kinds) ? CAREFUL : QUICK;
    ROLLED for (;; pass = (Pass)(pass + 1)) {
      sweep(pass, s, operands);
      if constexpr (S::QUICKENS || S::GUARD == NAN_ROWS) {
        if (needs_another<S>(pass)) continue;
      } else {
        __syncthreads();
      }
      break;
    }
    if constexpr (KEY_WARPS > 1) join_warps<S::GUARD, SHARED>(store_chunk);
    else finish_strip<S::GUARD, SHARED>(store_chunk);
  }
};

// Attention that stores no scores: a block goes through the keys a tile at a time.
//
// If it QUICKENS, the first pass takes short cuts. It skips what the mask shuts, and rounds no score. Where that could
// show, as in a row that is wholly masked or that has a NaN, the block starts again without them.
//   SURVEYED  There is a mask, so the short cuts need its survey.
//   PRESUMES  The block takes its first tile whatever the survey says, so as not to wait for that. It has two stages.
//   LINEAR    `open` does nothing. FACTOR, which is positive, takes what `open` gives to a score.
//   FINAL     What the mask shuts is minus infinity.

namespace flash {

static_assert(!(KEEPS && QUICKENS), "A tile that is skipped would be missing from the cache.");
static_assert(CLUSTER == 1 || KEY_WARPS > 1);

enum Pass { QUICK, CAREFUL, VOIDING };  // The last gives weights of 0 to the rows that the one before found to be NaN.

// For 16 bytes of a row. `fetch` starts to put them into shared memory. `touch` asks the L2 cache for them, and reads
// nothing. If the block KEEPS its keys and values, `keep` stores them in the new cache.
template <class Fetch, class Touch, class Keep> struct Operand { Fetch fetch; Touch touch; Keep keep; };

// `open` and `exact` take two rows and the first of two keys. They load what they need, and return a function that
// changes the four sums in place: as where the mask is open, or step by step.
template <class Q, class K, class V, class Open, class Exact, class Store> struct Glue {
  Q fetch_queries;
  K keys;
  V values;
  Open open;
  Exact exact;
  Store store_chunk;
};

// Up to 32 tiles, a bit each, from `tile` on. Shifts keep clear of the unit that the exponentials wait for.
struct Cursor {
  u32 tile, due, low_bits, high_bits;

  DEVICE Kind kind() const { return (Kind)(low_bits % 2 + high_bits % 2 * 2); }
  DEVICE void advance() {
    ROLLED do ++tile, due /= 2, low_bits /= 2, high_bits /= 2; while (due && due % 2 == 0);
  }
};

// Asks the L2 cache for a block's first keys and values.
template <class G> DEVICE void touch(const Block& block, const G& glue) {
  const Row unit = block.row(0);
  const index_t key = (index_t)block.first_tile() * TILE + threadIdx.x;
  EACH(n, Keys::PANELS) glue.keys.touch(unit, key, 0, 8 * n, key < block.keys());
  EACH(n, Values::PANELS) glue.values.touch(unit, key, 0, 8 * n, key < block.keys());
}

template <class G> struct Sweeps {
  const Thread& own;
  const Findings& findings;
  const G& glue;
  Products products{own};
  Softmax softmax;
  u32 stage, has_queries = false;
  u32 voided = 0;  // A bit a row.

  template <class Change> DEVICE void score_four(f32* four, index_t key, Change change) const {
    change(four);
    EACH(n, 4) {
      // The lowest finite score must stay finite.
      const bool absent = key + n % 2 >= own.keys() || voided >> n / 2 & 1 || four[n] < LOWEST;
      four[n] = absent ? minus_infinity() : op::maximum(four[n] * LOG2_E, LOWEST);
    }
  }

  // Returns a function that makes exact scores. Few have their loads under way by then. Many go through local memory,
  // so that the code is short and needs few registers.
  DEVICE auto prepare_exactly(u32 tile) const {
    if constexpr (KEYS == 16) {
      const index_t key = own.first_key(tile) + own.lane % 4 * 2;
      const Row rows[] = {own.own_row(0), own.own_row(1)};
      const auto low = glue.exact(rows, key), high = glue.exact(rows, key + 8);
      return [=](f32* scores) { score_four(scores, key, low), score_four(scores + 4, key + 8, high); };
    } else {
      return [=](f32* scores) {
        index_t key = own.first_key(tile) + afresh(own.lane) % 4 * 2;
        const Row rows[] = {own.own_row(0), own.own_row(1)};
        alignas(16) f32 parked[KEYS / 2];
        EACH(n, KEYS / 2) parked[n] = scores[n];
        ROLLED for (u32 first = 0; first < KEYS / 2; first += EXACT_COLUMNS / 2, key += EXACT_COLUMNS) {
          f32 round[EXACT_COLUMNS / 2];
          EACH(n, EXACT_COLUMNS / 2) round[n] = parked[first + n];
          EACH(n, EXACT_COLUMNS / 8) score_four(round + 4 * n, key + 8 * n, glue.exact(rows, key + 8 * n));
          EACH(n, EXACT_COLUMNS / 2) parked[first + n] = round[n];
        }
        EACH(n, KEYS / 2) scores[n] = parked[n];
      };
    }
  }

  DEVICE void score_quickly(f32* scores, const Cursor& at, const u32* marks) const {
    const index_t first = own.first_key(at.tile);
    if constexpr (!LINEAR) {
      const Row rows[] = {own.own_row(0), own.own_row(1)};
      const index_t key = first + afresh(own.lane) % 4 * 2;
      EACH(n, KEYS / 8) glue.open(rows, key + 8 * n)(scores + 4 * n);
    }
    if (at.kind() == MARKED || first + KEYS > own.keys()) {
      const i32 left = least<index_t>(own.keys() - first, KEYS) - afresh(own.lane) % 4 * 2;
      const u32 past = left <= 0 ? ~0u : __funnelshift_lc(0, ~0u, left / 8 * 2 + least(left % 8, 2));
      // A sum, so that a NaN stays.
      EACH(n, KEYS / 2) if ((marks[n / 2 % 2] | past) >> (n / 4 * 2 + n % 2) & 1) scores[n] += minus_infinity();
    }
  }

  // Each lane learns of one tile: its kind for this warp, and whether the block needs it.
  DEVICE Cursor first_of(u32 window, u32 end, Pass pass) const {
    const u32 tile = window + own.lane;
    Kind kind = pass == QUICK ? WHOLE : EXACT;
    bool is_due = tile < end;
    if (SURVEYED && pass == QUICK && is_due) {
      const bool suspect = pointer<u8>(findings.suspects)[own.unit * (index_t)findings.tiles + tile];
      is_due = false;
      EACH(n, ROW_WARPS) {
        const Row row = own.row(n * STRIP);
        const Kind found = (Kind)pointer<u8>(findings.kinds)[findings.entry(row.outer, row.query, tile)];
        is_due |= row.live && (suspect || found != EMPTY);
        if (n == own.warp) kind = suspect ? EXACT : found;
      }
    }
    if (own.strip >= own.live_rows() || own.first_key(tile) >= own.keys()) kind = EMPTY;
    const u32 due = __ballot_sync(WHOLE_WARP, is_due) | PRESUMES;
    const u32 skipped = SURVEYED && !PRESUMES && due ? __ffs(due) - 1 : 0;
    const u32 low_bits = __ballot_sync(WHOLE_WARP, kind & 1), high_bits = __ballot_sync(WHOLE_WARP, kind & 2);
    return {window + skipped, due >> skipped, low_bits >> skipped, high_bits >> skipped};
  }

  // Calls `fetch` or `keep` for the thread's chunks of a tile.
  template <class To, class Move> DEVICE void move_tile(To tile, u32 number, Move move) const {
    const index_t first = (index_t)number * TILE;
    const Row unit = own.row(0);
    const u32 left = least<index_t>(own.keys() - first, TILE);
    tile.template deal<PLAIN>(threadIdx.x, [&](u8* to, u32 row, u32 step, u32 chunk) {
      move(to, unit, first + row, step, chunk, row + step < left);
    });
  }

  // Starts to fetch the tile at the cursor, if any, to a place `distance` after the current one.
  DEVICE void fetch_next(Cursor& ahead, u32 distance) const {
    if (ahead.due) {
      const u32 place = stage + distance < STAGES ? stage + distance : stage + distance - STAGES;
      move_tile(keys_in(place), ahead.tile, glue.keys.fetch);
      move_tile(values_in(place), ahead.tile, glue.values.fetch);
      ahead.advance();
    }
    commit_copies();
  }

  // The last threads take the first rows, since the first threads are the likeliest to have a new key to compute.
  DEVICE void fetch_queries() const {
    Queries{0}.deal<(KEYS > 32)>(THREADS - 1 - afresh(threadIdx.x), [&](u8* to, u32 row, u32 step, u32 chunk) {
      const Row at = own.row(row + step);
      glue.fetch_queries(to, at, chunk, at.live);
    });
    commit_copies();
  }

  // For tf32, each thread rounds what it has fetched, so that the warps need not each do so.
  template <class To> DEVICE void round_tile(To tile, u32 thread = threadIdx.x) const {
    if constexpr (same<T, f32>)
      tile.template deal<true>(thread, [](u8* place, u32, u32, u32) { round_chunk(*(uint4*)place); });
  }

  DEVICE void take_window(u32 window, u32 end, Pass pass) {
    Cursor at = {window, 1};
    if constexpr (!PRESUMES) at = first_of(window, end, pass);
    Cursor ahead = at;
    ROLLED for (u32 n = 0; n + 1 < STAGES; ++n) fetch_next(ahead, n);
    // Queries may be computed, which keeps a thread waiting, so the keys are asked for first.
    if (!has_queries) fetch_queries();
    if constexpr (PRESUMES) ahead = at = first_of(window, end, pass), ahead.advance();
    if (!has_queries) await_copies<0>(), round_tile(Queries{0}, THREADS - 1 - threadIdx.x), has_queries = true;
    if constexpr (HOLDS) {
      __syncthreads();
      EACH(step, STEPS) products.load_queries(step);
    }
    ROLLED for (; at.due; at.advance(), stage = stage + 1 < STAGES ? stage + 1 : 0) {
      const auto score_exactly = prepare_exactly(at.tile);
      await_copies<STAGES - 2>();
      if (KEEPS && pass == CAREFUL) {
        move_tile(keys_in(stage), at.tile, glue.keys.keep);
        move_tile(values_in(stage), at.tile, glue.values.keep);
      }
      round_tile(keys_in(stage)), round_tile(values_in(stage));
      if constexpr (IN_GROUPS) show_to_group_mma();
      __syncthreads();
      if constexpr (!IN_GROUPS) fetch_next(ahead, STAGES - 1);
      if (!IN_GROUPS && at.kind() == EMPTY) continue;
      f32 scores[KEYS / 2];
      u32 marks[2] = {}, weights[WEIGHTS];
      products.start_scores(scores, keys_in(stage));
      if (SURVEYED && at.kind() == MARKED) EACH(r, 2) marks[r] = *findings.marks_of(own.own_row(r), at.tile);
      if constexpr (IN_GROUPS) fetch_next(ahead, STAGES - 1);
      products.await_scores(scores);
      if (IN_GROUPS && at.kind() == EMPTY) {
        EACH(n, WEIGHTS) weights[n] = afresh(0);
      } else {
        const bool is_exact = !QUICKENS || at.kind() == EXACT;
        if (is_exact) score_exactly(scores);
        else score_quickly(scores, at, marks);
        softmax.weigh(scores, is_exact ? 1 : FACTOR * LOG2_E, !LINEAR || is_exact);
        as_operand(weights, scores);
      }
      products.add_values(softmax.sums, weights, values_in(stage));
    }
  }

  // It is a barrier too.
  DEVICE bool needs_another(Pass pass) {
    if constexpr (!QUICKENS && GUARD != NAN_ROWS) return __syncthreads(), false;
    const bool has_keys = own.first_key(own.first_tile()) < own.keys();
    bool needs = false;
    EACH(r, 2) {
      if (own.row_number(r) >= own.live_rows()) continue;
      const f32 total = softmax.totals[r], peak = softmax.peaks[r];
      const bool is_nan = total != total, is_low = has_keys && peak < LOW_PEAK && !(FINAL && total == 0);
      if (QUICKENS && pass == QUICK) needs |= is_nan || is_low || peak > HIGH_PEAK;
      if (GUARD == NAN_ROWS && pass == CAREFUL) needs |= is_nan, voided |= is_nan << r;
    }
    return __any_sync(WHOLE_WARP, __syncthreads_or(needs));  // So the compiler knows that no warp diverges.
  }

  DEVICE void run() {
    const u32 end = least<u32>(own.first_tile() + own.grid.tiles_a_share, own.grid.tiles);
    ROLLED for (Pass pass = !QUICKENS || (SURVEYED && !findings.kinds) ? CAREFUL : QUICK;; pass = (Pass)(pass + 1)) {
      softmax.begin(), stage = 0;
      ROLLED for (u32 window = own.first_tile(); window < end; window += WARP) take_window(window, end, pass);
      softmax.end();
      await_copies<0>();
      if (!needs_another(pass)) break;
    }
    EACH(r, 2) if (voided >> r & 1) softmax.totals[r] = not_a_number();
  }
};

template <class... Parts> DEVICE void attend(u32 block, const Grid& grid, const Findings& findings, Parts... parts) {
  const Glue<Parts...> glue = {parts...};
  const Thread own(grid, block);
  let_next_start();
  if (!own.exists()) return await_inputs();
  if constexpr (KEY_WARPS > 1) touch(own, glue);
  if constexpr (CLUSTER > 1) open_inbox(own);
  await_inputs();
  Sweeps<Glue<Parts...>> sweeps{own, findings, glue};
  sweeps.run();
  if constexpr (KEY_WARPS > 1) join_warps(own, sweeps.softmax, glue.store_chunk);
  else finish_strip(own, sweeps.softmax, glue.store_chunk);
}

}  // namespace flash

// The running softmax of a lane's two rows, and the way of their results to memory.

namespace flash {

// Between these peaks, neither a mask's finite value nor the rounding of a score matters.
constexpr f32 LOW_PEAK = -4096, HIGH_PEAK = 65536;
constexpr f32 HEAVIEST = 16384;  // A weight must fit a float16.
constexpr u32 VALUE_CHUNKS = (VALUE_SIZE + LANES - 1) / LANES, WORDS = PARTIAL<WIDTH>;

DEVICE f32 row_maximum(f32 x) {
  x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 1));
  return fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 2));
}

struct Softmax {
  f32 sums[WIDTH / 2], peaks[2], totals[2];  // The totals are over the lane's own keys, until `end`.
  u32 unsettled;                             // Whether a row of the warp has no usual peak yet.

  DEVICE void begin() {
    EACH(n, WIDTH / 2) sums[n] = 0;
    EACH(r, 2) peaks[r] = LOWEST, totals[r] = 0;
    unsettled = true;
  }

  // Returns what the row's weights so far have been multiplied by.
  DEVICE f32 raise_peak(u32 r, f32 peak) {
    const f32 shrink = op::rough_exp2(peaks[r] - peak);
    peaks[r] = peak;
    totals[r] *= shrink;
    EACH(n, WIDTH / 8) EACH(e, 2) sums[4 * n + 2 * r + e] *= shrink;
    return shrink;
  }

  // Turns scores, times `factor`, into weights. Any peak serves that keeps those in range, so unless `eager` it tries
  // the old one. If even float32 overflows then, the total becomes NaN, which a careful pass mends.
  DEVICE void weigh(f32* scores, f32 factor, bool eager) {
    eager |= unsettled != 0;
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
        const f32 shrink = raise_peak(r, peaks[r] + ((to_bits(most) >> 23) - 127));
        added[r] = most < 1e36f ? added[r] * shrink : not_a_number();
        EACH(n, KEYS / 8) EACH(e, 2) scores[4 * n + 2 * r + e] *= shrink;
      }
    }
    EACH(r, 2) totals[r] += added[r];
  }

  DEVICE void end() {
    EACH(r, 2) EACH(bit, 2) totals[r] += __shfl_xor_sync(WHOLE_WARP, totals[r], 1 << bit);
  }

  DEVICE void write_partial(f32* to, u32 r) const {
    EACH(n, WIDTH / 8) *(u64*)(to + 8 * n + threadIdx.x % 4 * 2) = pack<u64>(sums + 4 * n + 2 * r);
    if (threadIdx.x % 4 == 0) to[WIDTH] = peaks[r], to[WIDTH + 1] = totals[r];
  }
};

// Whether another launch merges this block's results with others.
DEVICE bool is_partial(const Block& own) { return MERGES && own.grid.shares.size() > 1; }

DEVICE f32* partial_of(const Block& own, u32 row) {
  const index_t number = own.unit * (index_t)own.grid.heads.rows + own.first_row + row;
  return pointer<f32>(own.grid.partials) + (number * own.grid.shares.size() + own.share) * WORDS;
}

// A warp passes its strip through shared memory, so that a lane stores 16 bytes.
template <class Store> DEVICE void finish_strip(const Thread& own, const Softmax& softmax, Store store_chunk) {
  if (is_partial(own)) {
    EACH(r, 2) if (own.row_number(r) < own.live_rows()) softmax.write_partial(partial_of(own, own.row_number(r)), r);
    return;
  }
  const Tile<ROWS, WIDTH / LANES> staged{0};
  const u32 lane = own.lane;
  EACH(r, 2) {
    const f32 factor = normaliser<GUARD>(softmax.totals[r], own.keys());
    const u32 row = own.strip + lane / 4 + 8 * r;
    EACH(n, WIDTH / 8) {
      const f32 pair[] = {softmax.sums[4 * n + 2 * r] * factor, softmax.sums[4 * n + 2 * r + 1] * factor};
      if constexpr (same<T, f32>) ((u64*)staged.at(row, 2 * n + lane / 2 % 2))[lane % 2] = pack<u64>(pair);
      else ((u32*)staged.at(row, n))[lane % 4] = pack_pair<T>(pair[0], pair[1]);
    }
  }
  __syncwarp();
  EACH(n, STRIP / 4) {
    const u32 row = own.strip + 4 * n + lane / 8;
    const Row at = own.row(row);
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

DEVICE Inbox inbox_of(const Block& own) { return {(u64*)(panels + (u32)own.grid.partials)}; }

DEVICE void open_inbox(const Block& own) {
  inbox_of(own).open(own.share == 0, CLUSTER * own.live_rows() * (VALUE_CHUNKS * LANES + 4) * sizeof(f32));
}

// Calls `take(row, column, merged)` for each COLUMNS columns of `rows` rows, whose COUNT results lie `step` rows apart.
template <u32 COUNT, u32 COLUMNS, class Take>
DEVICE void merge_rows(const f32* partials, u32 rows, u32 step, Take take) {
  constexpr u32 ACROSS = VALUE_CHUNKS * LANES / COLUMNS;
  ROLLED for (u32 place = threadIdx.x; place < rows * ACROSS; place += THREADS) {
    const u32 row = place / ACROSS, column = place % ACROSS * COLUMNS;
    take(row, column, Merged<WIDTH, COLUMNS>(partials + row * WORDS, column, COUNT, step * WORDS));
  }
}

// Merges the results of the warps that share a strip, and then those of a cluster.
template <class Store> DEVICE void join_warps(const Thread& own, const Softmax& softmax, Store store_chunk) {
  const auto finish = [&](u32 row, u32 column, const Merged<WIDTH, LANES>& merged) {
    T values[LANES];
    merged.template finish<T, GUARD>(values, own.keys());
    store_chunk(own.row(row), column / LANES, values);
  };
  f32* const partials = (f32*)panels;
  const u32 rows = own.live_rows();
  EACH(r, 2) {
    const u32 row = own.row_number(r);
    if (row < rows) softmax.write_partial(partials + (own.warp % KEY_WARPS * ROWS + row) * WORDS, r);
  }
  __syncthreads();
  if (CLUSTER == 1 && !is_partial(own)) return merge_rows<KEY_WARPS, LANES>(partials, rows, ROWS, finish);
  const Inbox inbox = inbox_of(own);
  merge_rows<KEY_WARPS, 4>(partials, rows, ROWS, [&](u32 row, u32 column, const Merged<WIDTH, 4>& merged) {
    const auto pass_on = [&](u32 column, const f32* four) {
      if constexpr (CLUSTER > 1) inbox.send(inbox.content() + (own.share * rows + row) * WORDS + column, four);
      else store<4, 16>(partial_of(own, row) + column, four);
    };
    const f32 tail[4] = {merged.peak, merged.total};
    pass_on(column, merged.sums);
    if (column == 0) pass_on(WIDTH, tail);
  });
  if constexpr (CLUSTER > 1) {
    inbox.close(own.share == 0);
    if (own.share == 0) merge_rows<CLUSTER, LANES>(inbox.content(), rows, rows, finish);
  }
}

}  // namespace flash

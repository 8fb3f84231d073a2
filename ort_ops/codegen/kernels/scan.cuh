// Running sums along the middle axis of [outer, steps, columns]. A thread's lanes lie ALONG that axis if there is no
// last one, and else in a column. Within a warp, 2^member_bits threads go through one piece of the axis together, beside
// those of 2^column_bits neighbouring columns. If an axis has several pieces, a first launch writes only their totals.

struct ScanGrid {
  Divisor column_groups, pieces;
  i64 outer, steps, columns, piece_steps, column_bits, member_bits, totals, only_totals;
};

template <class T, u32 ITEMS, u32 LANES, bool ALONG, bool EXCLUSIVE, bool REVERSE> struct Scan {
  static constexpr u32 SUMS = ALONG ? 1 : LANES;
  // Adding it changes nothing, not even the sign of a zero.
  static DEVICE T nothing() { return (T)-0.0f; }

  const ScanGrid& grid;
  u32 column_bits, member_bits, member;
  index_t outer, column, piece, first, end;
  bool inside;
  T carry[SUMS];

  DEVICE Scan(u32 block, const ScanGrid& grid)
      : grid(grid), column_bits(grid.column_bits), member_bits(grid.member_bits) {
    outer = ((index_t)block * THREADS + threadIdx.x) >> (column_bits + member_bits);
    member = (threadIdx.x >> column_bits) & ((1 << member_bits) - 1);
    column = (grid.column_groups.peel(outer) << column_bits) + (threadIdx.x & ((1 << column_bits) - 1));
    piece = grid.pieces.peel(outer);
    // A thread past the end repeats the last one, so that no load needs a condition, and no warp lacks a thread.
    inside = outer < (index_t)grid.outer && column < (index_t)grid.columns;
    outer = op::minimum<index_t>(outer, grid.outer - 1);
    column = op::minimum<index_t>(column, grid.columns - 1);
    first = piece * (index_t)grid.piece_steps + member;
    end = first + (index_t)grid.piece_steps;

    UNROLL for (u32 s = 0; s < SUMS; ++s) carry[s] = EXCLUSIVE ? 0 : nothing();
    for (index_t earlier = member; earlier < (grid.only_totals ? 0 : piece); earlier += 1 << member_bits) {
      UNROLL for (u32 s = 0; s < SUMS; ++s) carry[s] = op::add(carry[s], total_of(earlier)[s]);
    }
    if (grid.pieces.size() > 1) UNROLL for (u32 s = 0; s < SUMS; ++s) sum_across(carry[s]);
  }

  DEVICE T* total_of(index_t of_piece) const {
    return pointer<T>(grid.totals) + ((outer * grid.pieces.size() + of_piece) * (index_t)grid.columns + column) * SUMS;
  }

  DEVICE index_t step(u32 item) const {
    const index_t last = grid.steps - 1, taken = op::minimum<index_t>(first + (item << member_bits), last);
    return REVERSE ? last - taken : taken;
  }

  // Turns `total` into the sum over the piece's threads, and returns the sum over those before this one.
  DEVICE T sum_across(T& total) const {
    T before = nothing();
    UNROLL for (u32 bit = 0; bit < 5; ++bit) {
      if (bit < member_bits) {
        const T other = __shfl_xor_sync(WHOLE_WARP, total, 1 << (bit + column_bits));
        if (member >> bit & 1) before = op::add(other, before);
        total = op::add(total, other);
      }
    }
    return before;
  }

  // Adds up this sweep's `value(item, lane)`. Items past the end come after all others, so they spoil no sum.
  template <u32 BYTES, class Out, class Values> DEVICE void sweep(Out* to, Values value) {
    EACH_ITEM {
      Out results[LANES];
      UNROLL for (u32 s = 0; s < SUMS; ++s) {
        T sums[LANES / SUMS], total = nothing();
        UNROLL for (u32 n = 0; n < LANES / SUMS; ++n) {
          const T before = total;
          total = op::add(total, value(i, lane(s, n)));
          sums[n] = EXCLUSIVE ? before : total;
        }
        const T start = op::add(carry[s], sum_across(total));
        carry[s] = op::add(carry[s], total);
        UNROLL for (u32 n = 0; n < LANES / SUMS; ++n) results[lane(s, n)] = op::convert<Out>(op::add(start, sums[n]));
      }
      if (inside && !grid.only_totals && first + (i << member_bits) < (index_t)grid.steps) {
        const index_t vector = (outer * (index_t)grid.steps + step(i)) * (index_t)grid.columns + column;
        store<LANES, BYTES>(to + vector * LANES, results);
      }
    }
  }

  static DEVICE u32 lane(u32 sum, u32 n) { return !ALONG ? sum : REVERSE ? LANES - 1 - n : n; }

  DEVICE bool next_sweep() { return (first += ITEMS << member_bits) < end; }

  DEVICE void finish() const {
    if (inside && grid.only_totals && member == 0) UNROLL for (u32 s = 0; s < SUMS; ++s) total_of(piece)[s] = carry[s];
  }
};

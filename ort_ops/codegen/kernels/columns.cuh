// Reductions across memory: neighbouring rows are neighbours in memory, so a thread takes a vector of rows. A row's
// columns are dealt out in turn to `parts` threads, each of which leaves a partial result.

struct ColumnGrid {
  Divisor vectors;
  i64 parts, length;
};

template <u32 ITEMS> struct Columns {
  index_t part, vector, parts, length, first;

  DEVICE Columns(u32 block, const ColumnGrid& grid)
      : part((index_t)block * THREADS + threadIdx.x), vector(grid.vectors.peel(part)), parts(grid.parts),
        length(grid.length), first(part) {}

  // An item past the end repeats the last column, so that no load needs a condition.
  DEVICE index_t column(u32 item) const { return op::minimum<index_t>(first + item * parts, length - 1); }
  DEVICE bool next_sweep() { return (first += ITEMS * parts) < length; }

  // Folds this sweep's `value(item, lane)` into the results of each lane.
  template <class Fold, u32 LANES, class T, class Values> DEVICE void fold(T* results, Values value) const {
    EACH_LANE {
      T swept = value(0, l);
      EACH_ITEM if (i && (!Fold::COUNTS_COPIES || first + i * parts < length)) swept = Fold::apply(swept, value(i, l));
      results[l] = Fold::apply(results[l], swept);
    }
  }
};

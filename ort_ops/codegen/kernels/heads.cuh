// What the kernels of attention share.
//
// A unit is one head of keys in one entry of the batch. Its rows are the queries of all the heads that share those
// keys, with the heads of one query side by side. Scores are base-2 logarithms, and a row's peak is what has been
// taken off them.

#define EACH(n, count) UNROLL for (u32 n = 0; n < (count); ++n)
#define ROLLED _Pragma("unroll 1")

constexpr f32 LOG2_E = 1.44269504f, LOWEST = -3.40282347e38f;
constexpr u32 STRIP = 16;  // The rows of a warp.

DEVICE f32 minus_infinity() { return from_bits<f32>(0xff800000); }
DEVICE f32 not_a_number() { return from_bits<f32>(0x7fc00000); }
template <class N> DEVICE N least(N a, N b) { return a < b ? a : b; }

// What is computed from this stays where it is needed, and takes no registers in the loop around it.
DEVICE u32 afresh(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Tells the compiler that all lanes have the same.
DEVICE u32 uniform(u32 x) { return __shfl_sync(WHOLE_WARP, x, 0); }

// One that is not `live` lies past the end, and stands for the last.
struct Row {
  index_t outer, head, member, query;
  bool live;
};

struct Heads {
  Divisor heads, group;
  i64 rows, keys;

  DEVICE Row row(index_t unit, index_t number) const {
    index_t query = least<index_t>(number, rows - 1);
    const index_t head = heads.peel(unit), member = group.peel(query);
    return {unit, head, member, query, number < (index_t)rows};
  }
};

// What the mask does to a tile of keys, for a strip of queries.
enum Kind : u32 {
  EMPTY,   // It shuts every key.
  WHOLE,   // It changes nothing.
  MARKED,  // It shuts the keys that are marked, and leaves the others.
  EXACT,   // Anything else, so the scores are computed step by step.
};

// The addresses of what a survey finds. A mask that is the same along an axis has a step of 0 there.
struct Findings {
  i64 kinds;     // A byte for each strip and tile, or 0 if there was no survey.
  i64 marks;     // For each of those, four words a query: a bit for each score that a lane holds. It may be 0.
  i64 suspects;  // A byte for each unit and tile: whether its keys or values hold a NaN or an infinity.
  i64 tiles, outer_step, strip_step;

  DEVICE index_t entry(index_t outer, index_t query, index_t tile) const {
    return outer * (index_t)outer_step + query / STRIP * (index_t)strip_step + tile;
  }
  DEVICE u32* marks_of(const Row& row, index_t tile) const {
    return pointer<u32>(marks) + (entry(row.outer, row.query, tile) * STRIP + row.query % STRIP) * 4 + threadIdx.x % 4;
  }
};

// The rows that get weights of 0: those whose softmax is NaN, or only those whose scores are all minus infinity.
enum : u32 { NO_ROWS, NAN_ROWS, SHUT_ROWS };

// What turns a row's sums into its result. Weights of 0 still pass on a NaN among the values.
template <u32 GUARD> DEVICE f32 normaliser(f32 total, bool has_keys) {
  return (GUARD == NAN_ROWS && !(total > 0)) || (GUARD == SHUT_ROWS && total == 0) || !has_keys ? 0 : 1 / total;
}

// A row's result over some of the keys is WIDTH sums, then its peak and the total of its weights, and two spare words.
template <u32 WIDTH> constexpr u32 PARTIAL = WIDTH + 4;

// LANES columns of `count` partial results, which lie `step` words apart, as one.
template <u32 WIDTH, u32 LANES> struct Merged {
  f32 sums[LANES] = {}, peak = LOWEST, total = 0;

  DEVICE Merged(const f32* partials, u32 column, u32 count, u32 step) {
    _Pragma("unroll 8") for (u32 n = 0; n < count; ++n) peak = fmaxf(peak, partials[n * step + WIDTH]);
    _Pragma("unroll 8") for (u32 n = 0; n < count; ++n) {
      const f32* partial = partials + n * step;
      const f32 weight = op::rough_exp2(partial[WIDTH] - peak);
      total = fmaf(weight, partial[WIDTH + 1], total);
      EACH(quad, LANES / 4) {
        const uint4 raw = ((const uint4*)(partial + column))[quad];
        EACH(l, 4) sums[4 * quad + l] = fmaf(weight, unpack<f32>(raw, l), sums[4 * quad + l]);
      }
    }
  }

  template <class T, u32 GUARD> DEVICE void finish(T* values, bool has_keys) const {
    const f32 factor = normaliser<GUARD>(total, has_keys);
    EACH_LANE values[l] = op::convert<T>(sums[l] * factor);
  }
};

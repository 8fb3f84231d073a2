// A strided copy of narrow elements along narrow or odd axes, where dividing for each element would cost more than
// moving it. The pattern of source offsets repeats with the inner axes, so a warp steps through the output by a
// multiple of that period, and works its offsets out once.

template <int RANK> struct Layout {
  struct { Divisor extent; i64 stride; } axes[RANK];  // Innermost first.

  DEVICE index_t offset(index_t position) const {
    index_t sum = 0;
    UNROLL for (int axis = 0; axis < RANK; ++axis) {
      sum += (axis < RANK - 1 ? axes[axis].extent.peel(position) : position) * (index_t)axes[axis].stride;
    }
    return sum;
  }
};

struct Periods {
  Divisor period;  // The pattern repeats after this many elements,
  Divisor stretch; // until a multiple of this many, where an outer axis moves on.
  Divisor warps;   // How many step side by side: a multiple of the period.
  i64 steps, count, last_input;
};

template <int BYTES> struct Signed { typedef i32 type; };
template <> struct Signed<8> { typedef i64 type; };

template <u32 ITEMS, class T, int RANK>
DEVICE void copy_periodic(u32 block, T* out, const T* in, const Layout<RANK>& layout, const Periods& periods) {
  constexpr u32 LANES = 4 / sizeof(T), CHUNK = ITEMS * WARP * LANES;
  typedef typename Signed<sizeof(index_t)>::type Offset;
  const u32 own = threadIdx.x % WARP * LANES;
  const index_t count = periods.count, stride = periods.warps.size() * CHUNK;
  index_t slab = (index_t)block * WARPS + threadIdx.x / WARP;
  const index_t place = periods.warps.peel(slab);
  index_t first = slab * stride * (index_t)periods.steps + place * CHUNK;
  if (first >= count) return;
  const index_t end = op::minimum(first + stride * (index_t)periods.steps, count);

  const index_t phase = periods.period.remainder(first), origin = layout.offset(phase);
  index_t relative[ITEMS][LANES];
  EACH_ITEM EACH_LANE relative[i][l] = layout.offset(phase + i * WARP * LANES + own + l) - origin;

  index_t next = layout.offset(first);
  _Pragma("unroll 1")
  for (; first < end; first += stride) {
    const T* base = in + next;
    next = layout.offset(first + stride);
    // A step is too short to hide the wait for its own input.
    if (first + stride < end) prefetch(in + op::minimum<index_t>(next + own * ITEMS, periods.last_input));
    if (periods.stretch.remainder(first) + CHUNK <= periods.stretch.size()) {
      T values[ITEMS][LANES];
      EACH_ITEM EACH_LANE values[i][l] = __ldg(base + (Offset)relative[i][l]);
      EACH_ITEM store<LANES, 4>(out + first + own + i * WARP * LANES, values[i]);
    } else {
      _Pragma("unroll 4")
      for (index_t at = first + threadIdx.x % WARP; at < op::minimum(first + CHUNK, count); at += WARP) {
        out[at] = __ldg(in + layout.offset(at));
      }
    }
  }
}

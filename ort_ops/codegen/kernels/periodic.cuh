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
  Divisor warps;   // How many step side by side. Their chunks add up to a multiple of the period.
  i64 steps, count, last_input;
};

template <int BYTES> struct Signed { typedef i32 type; };
template <> struct Signed<8> { typedef i64 type; };
typedef typename Signed<sizeof(index_t)>::type Offset;

// A pattern is what a thread knows of its part of each chunk. This one loads the elements of 4-byte stores one by one.
template <class T, u32 ITEMS> struct Gathered {
  static constexpr u32 LANES = 4 / sizeof(T), CHUNK = ITEMS * WARP * LANES, READS_AHEAD = 0;
  Offset relative[ITEMS][LANES];

  template <class Source> DEVICE explicit Gathered(Source source) {
    EACH_ITEM EACH_LANE relative[i][l] = source((i * WARP + threadIdx.x % WARP) * LANES + l);
  }

  DEVICE void copy(T* out, const T* in, index_t base) const {
    T values[ITEMS][LANES];
    EACH_ITEM EACH_LANE values[i][l] = fetch(in + base + relative[i][l]);
    EACH_ITEM store_streaming<LANES, 4>(out + (i * WARP + threadIdx.x % WARP) * LANES, values[i]);
  }
};

// For runs of at most 16 bytes that are each repeated: a 16-byte store is a shuffle of 16 consecutive input bytes.
template <class T, u32 ITEMS> struct Shuffled {
  static constexpr u32 CHUNK = ITEMS * WARP * 16, READS_AHEAD = CHUNK + 48;
  Offset lowest[ITEMS];
  u32 within_half[ITEMS][4] = {}, which_half[ITEMS][4] = {};

  template <class Source> DEVICE explicit Shuffled(Source source) {
    constexpr u32 LANES = 16;
    EACH_ITEM {
      Offset offsets[LANES];
      EACH_LANE offsets[l] = source((i * WARP + threadIdx.x % WARP) * LANES + l);
      lowest[i] = offsets[0];
      EACH_LANE lowest[i] = op::minimum(lowest[i], offsets[l]);
      EACH_LANE {
        const u32 byte = offsets[l] - lowest[i];
        within_half[i][l / 4] |= byte % 8 << l % 4 * 4;
        which_half[i][l / 4] |= (byte / 8 * 4 + l % 4) << l % 4 * 4;
      }
    }
  }

  DEVICE void copy(T* out, const T* in, index_t base) const {
    Window windows[ITEMS];
    EACH_ITEM windows[i] = Window(in, base + lowest[i], true);
    EACH_ITEM {
      const u32* from = windows[i].words;
      u32 words[4];
      UNROLL for (u32 n = 0; n < 4; ++n) {
        const u32 choice = within_half[i][n];
        words[n] = __byte_perm(__byte_perm(from[0], from[1], choice), __byte_perm(from[2], from[3], choice), which_half[i][n]);
      }
      store_streaming<4, 16>((u32*)out + (i * WARP + threadIdx.x % WARP) * 4, words);
    }
  }
};

template <class Pattern, class T, int RANK>
DEVICE void copy_periodic(u32 block, T* out, const T* in, const Layout<RANK>& layout, const Periods& periods) {
  constexpr u32 CHUNK = Pattern::CHUNK;
  const u32 lane = threadIdx.x % WARP;
  const index_t count = periods.count, last_input = periods.last_input, stride = periods.warps.size() * CHUNK;
  index_t slab = (index_t)block * WARPS + threadIdx.x / WARP;
  const index_t place = periods.warps.peel(slab);
  index_t first = slab * stride * (index_t)periods.steps + place * CHUNK;
  if (first >= count) return;
  const index_t end = op::minimum(first + stride * (index_t)periods.steps, count);

  const index_t phase = periods.period.remainder(first), origin = layout.offset(phase);
  const Pattern pattern([&](u32 position) -> Offset { return layout.offset(phase + position) - origin; });

  index_t next = layout.offset(first);
  _Pragma("unroll 1")
  for (; first < end; first += stride) {
    const index_t base = next;
    next = layout.offset(first + stride);
    // A step is too short to hide the wait for its own input.
    if (first + stride < end) prefetch(in + op::minimum<index_t>(next + lane * (CHUNK / WARP), last_input));
    if (periods.stretch.remainder(first) + CHUNK <= periods.stretch.size() && base + Pattern::READS_AHEAD <= last_input) {
      pattern.copy(out + first, in, base);
    } else {
      _Pragma("unroll 4")
      for (index_t at = first + lane; at < op::minimum(first + CHUNK, count); at += WARP) {
        out[at] = fetch(in + layout.offset(at));
      }
    }
  }
}

struct Runs {
  Divisor length;
  i64 count, inputs;  // Like the layout's strides, these are in bytes.
};

// Runs of 16 bytes or more need no pattern: a 16-byte store covers at most two, and is spliced from a window on each.
template <u32 ITEMS, int RANK>
DEVICE void copy_spliced(u32 block, u8* out, const u8* in, const Layout<RANK>& starts, const Runs& runs) {
  constexpr u32 APART = THREADS * 16, WINDOW_REACH = 24;
  const index_t own = (index_t)block * (APART * ITEMS) + threadIdx.x * 16, count = runs.count;
  const index_t last_window = (index_t)runs.inputs - WINDOW_REACH;
  Window first[ITEMS], second[ITEMS];
  index_t kept[ITEMS];
  bool inside[ITEMS];
  EACH_ITEM {
    index_t run = own + i * APART;
    const index_t within = runs.length.peel(run), from = starts.offset(run) + within;
    kept[i] = op::minimum<index_t>(runs.length.size() - within, 16);
    // The second window starts before its run. Before the input, its offset wraps around, and is too large as well.
    const index_t next = kept[i] < 16 ? starts.offset(run + 1) - kept[i] : from;
    inside[i] = own + i * APART + 16 <= count && op::maximum(from, next) <= last_window;
    first[i] = Window(in, from, inside[i]);
    second[i] = Window(in, next, inside[i] && kept[i] < 16);
  }
  EACH_ITEM {
    const index_t at = own + i * APART;
    if (inside[i]) {
      first[i].continue_with(second[i], kept[i]);
      store_streaming<4, 16>((u32*)(out + at), first[i].words);
      continue;
    }
    _Pragma("unroll 1")
    for (index_t byte = at; byte < op::minimum(at + 16, count); ++byte) {
      out[byte] = fetch(in + (starts.offset(runs.length.quotient(byte)) + runs.length.remainder(byte)));
    }
  }
}

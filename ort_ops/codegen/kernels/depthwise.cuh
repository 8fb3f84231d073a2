// A convolution of each channel by itself. A thread has LANES channels of a patch of neighbouring windows, and loads
// each pixel under it once for all of them. The weight is [taps, channels].

struct DepthwiseGrid {
  Divisor vectors;  // Of a pixel.
  i64 threads, lines, line_windows, looped_taps;
};

// The taps of the last UNROLLED axes, one or two, are unrolled. A patch is DOWN by ACROSS, and 1 along a dilated axis.
template <class T, u32 AXES, u32 UNROLLED, u32 LANES, u32 DOWN, u32 ACROSS, u32 TAPS_DOWN, u32 TAPS_ACROSS, u32 STRIDE_DOWN,
          u32 STRIDE_ACROSS>
struct Depthwise {
  index_t column, first_pixel, line_windows, left_down, left_across;
  f32 sums[DOWN * ACROSS][LANES];

  DEVICE Depthwise(u32 block, const DepthwiseGrid& grid, const Sliding<AXES>& sliding) : line_windows(grid.line_windows), sums{} {
    const SlidingAxis &down = sliding.axes[AXES - UNROLLED], &across = sliding.axes[AXES - 1];
    index_t patch = (index_t)block * THREADS + threadIdx.x;
    const bool is_live = patch < (index_t)grid.threads;
    column = grid.vectors.peel(patch);
    const Corner<AXES> corner(patch, sliding, DOWN, ACROSS);
    const index_t x = across.count.peel(patch) * ACROSS, y = UNROLLED > 1 ? down.count.peel(patch) * DOWN : 0;
    first_pixel = (patch * (index_t)grid.lines + y) * line_windows + x;
    left_down = is_live ? (index_t)grid.lines - y : 0, left_across = line_windows - x;
    const index_t channels = across.step, gap_down = DOWN > 1 ? 1 : down.dilation, gap_across = ACROSS > 1 ? 1 : across.dilation;
    const T* weight = pointer<T>(sliding.weight) + column * LANES;
    for (u32 n = 0; n < (AXES > UNROLLED ? (u32)grid.looped_taps : 1); ++n, weight += TAPS_DOWN * TAPS_ACROSS * channels) {
      const Tap<AXES, AXES - UNROLLED> tap(n, sliding);
      const bool is_inside = is_live && tap.is_inside(corner, sliding);
      f32 factors[TAPS_DOWN][TAPS_ACROSS][LANES];
      UNROLL for (u32 line = 0; line < (DOWN - 1) * STRIDE_DOWN + TAPS_DOWN; ++line) {
        if (line < TAPS_DOWN) UNROLL for (u32 t = 0; t < TAPS_ACROSS; ++t) widened(factors[line][t], weight + (line * TAPS_ACROSS + t) * channels, true);
        const bool has_line = is_inside && (UNROLLED == 1 || corner.place[AXES - UNROLLED] + line * gap_down < (index_t)down.size);
        const index_t start = corner.offset + tap.offset + column * LANES + line * gap_down * (index_t)down.step;
        UNROLL for (u32 at = 0; at < (ACROSS - 1) * STRIDE_ACROSS + TAPS_ACROSS; ++at) {
          f32 pixel[LANES];
          widened(pixel, pointer<T>(sliding.image) + (index_t)(start + at * gap_across * channels),
                  has_line && corner.place[AXES - 1] + at * gap_across < (index_t)across.size);
          UNROLL for (u32 i = 0; i < DOWN * ACROSS; ++i) {
            const u32 tap_down = line - i / ACROSS * STRIDE_DOWN, tap_across = at - i % ACROSS * STRIDE_ACROSS;
            if (tap_down < TAPS_DOWN && tap_across < TAPS_ACROSS) EACH_LANE sums[i][l] = fmaf(pixel[l], factors[tap_down][tap_across][l], sums[i][l]);
          }
        }
      }
    }
  }

  static DEVICE void widened(f32* to, const T* from, bool when) {
    T given[LANES];
    load<LANES, LANES * sizeof(T)>(given, from, when);
    EACH_LANE to[l] = op::convert<f32>(given[l]);
  }

  DEVICE index_t pixel(u32 item) const { return first_pixel + item / ACROSS * line_windows + item % ACROSS; }
  DEVICE bool live(u32 item) const { return item / ACROSS < left_down && item % ACROSS < left_across; }
  DEVICE T sum(u32 item, u32 lane) const { return op::convert<T>(sums[item][lane]); }
};

// A convolution of each channel by itself. A thread has LANES channels of ITEMS neighbouring windows, so it loads each
// pixel of a row once for all of them. A block has a few vectors of channels in many rows, which share their pixels
// in its cache. The weight is [taps, channels].

struct DepthwiseGrid {
  Divisor slices, runs;  // The blocks across the vectors of a pixel, and the threads along a row of windows.
  i64 slice_bits, vectors, all_runs, row_length, tap_rows;
};

// TAPS and STRIDE are those of the last axis. If that is dilated, ITEMS is 1.
template <class T, u32 AXES, u32 ITEMS, u32 LANES, u32 TAPS, u32 STRIDE> struct Depthwise {
  index_t column, first_pixel, left;
  f32 sums[ITEMS][LANES];

  DEVICE Depthwise(u32 block, const DepthwiseGrid& grid, const Sliding<AXES>& sliding) : sums{} {
    constexpr u32 BYTES = LANES * sizeof(T);
    const SlidingAxis& last = sliding.axes[AXES - 1];
    const u32 bits = grid.slice_bits;
    index_t run = block;
    column = grid.slices.peel(run) << bits | (threadIdx.x & (1 << bits) - 1);
    const index_t in_row = AXES > 1 ? grid.runs.peel(run) : 0;
    run = (run * THREADS + threadIdx.x >> bits) * (AXES > 1 ? grid.runs.size() : 1) + in_row;
    const bool is_live = run < (index_t)grid.all_runs && column < (index_t)grid.vectors;
    const Corner<AXES> corner(run, sliding, ITEMS);
    const index_t along = grid.runs.peel(run) * ITEMS, channels = last.step, dilation = ITEMS > 1 ? 1 : last.dilation;
    first_pixel = run * (index_t)grid.row_length + along;
    left = is_live ? (index_t)grid.row_length - along : 0;
    const T* image = pointer<T>(sliding.image) + column * LANES;
    const T* weight = pointer<T>(sliding.weight) + column * LANES;
    for (u32 row = 0; row < (u32)grid.tap_rows; ++row, weight += TAPS * channels) {
      const Tap<AXES, AXES - 1> tap(row, sliding);
      const bool is_inside = is_live && tap.is_inside(corner, sliding);
      T given[TAPS][LANES];
      UNROLL for (u32 n = 0; n < TAPS; ++n) load<LANES, BYTES>(given[n], weight + n * channels, is_live);
      UNROLL for (u32 at = 0; at < (ITEMS - 1) * STRIDE + TAPS; ++at) {
        T pixel[LANES];
        load<LANES, BYTES>(pixel, image + (index_t)(corner.offset + tap.offset + at * dilation * channels),
                           is_inside && corner.place[AXES - 1] + at * dilation < (index_t)last.size);
        EACH_ITEM if (at - i * STRIDE < TAPS) {
          EACH_LANE sums[i][l] = fmaf(op::convert<f32>(pixel[l]), op::convert<f32>(given[at - i * STRIDE][l]), sums[i][l]);
        }
      }
    }
  }

  DEVICE index_t pixel(u32 item) const { return first_pixel + item; }
  DEVICE bool live(u32 item) const { return item < left; }
  DEVICE T sum(u32 item, u32 lane) const { return op::convert<T>(sums[item][lane]); }
};

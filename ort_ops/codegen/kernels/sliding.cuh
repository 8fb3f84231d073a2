// Where the windows of a channels-last convolution lie.

struct SlidingAxis {
  Divisor count, taps;  // Windows along the axis, and elements in each.
  i64 size, stride, dilation, before;
  i64 step;  // Elements from one pixel of the image to the next.
};

template <u32 AXES> struct Sliding {
  i64 image, weight, image_step;
  SlidingAxis axes[AXES];
};

// The first tap of a window, which may lie in the padding. Such places wrap around, and are too large to be inside.
template <u32 AXES> struct Corner {
  index_t offset, place[AXES];

  DEVICE Corner() {}
  // Windows are numbered in the order of the output. The last two axes may count patches of `down` by `across`.
  DEVICE Corner(index_t window, const Sliding<AXES>& sliding, u32 down = 1, u32 across = 1) : offset(0) {
    UNROLL for (int n = AXES - 1; n >= 0; --n) {
      const SlidingAxis& axis = sliding.axes[n];
      place[n] = axis.count.peel(window) * (n == AXES - 1 ? across : n == (int)AXES - 2 ? down : 1) * (index_t)axis.stride - (index_t)axis.before;
      offset += place[n] * (index_t)axis.step;
    }
    offset += window * (index_t)sliding.image_step;
  }

  // Puts it where no tap is inside.
  DEVICE void leave() { place[AXES - 1] = (index_t)-1 / 2; }
  DEVICE bool is_in_line(const Sliding<AXES>& sliding) const { return place[AXES - 1] < (index_t)sliding.axes[AXES - 1].size; }
};

// A tap, from its window's corner, along the first COUNT axes.
template <u32 AXES, u32 COUNT = AXES> struct Tap {
  index_t offset, shift[AXES];

  DEVICE Tap(index_t tap, const Sliding<AXES>& sliding) : offset(0) {
    UNROLL for (int n = (int)COUNT - 1; n >= 0; --n) {
      shift[n] = (n ? sliding.axes[n].taps.peel(tap) : tap) * (index_t)sliding.axes[n].dilation;
      offset += shift[n] * (index_t)sliding.axes[n].step;
    }
  }

  DEVICE bool is_inside(const Corner<AXES>& corner, const Sliding<AXES>& sliding) const {
    bool inside = true;
    UNROLL for (int n = 0; n < (int)COUNT; ++n) inside &= corner.place[n] + shift[n] < (index_t)sliding.axes[n].size;
    return inside;
  }
};

// Wide loads and stores, and index arithmetic. The glue defines THREADS, and `index_t`, of 32 bits if all fits.

constexpr u32 WARP = 32, WARPS = THREADS / WARP, WHOLE_WARP = 0xffffffff;

#ifdef __CUDA_ARCH__
extern __shared__ uint4 shared_memory[];
#endif

// Loops over a thread's items `i`, and over the lanes `l` of one item.
#define EACH_ITEM UNROLL for (u32 i = 0; i < ITEMS; ++i)
#define EACH_LANE UNROLL for (u32 l = 0; l < LANES; ++l)

// The promise gives global rather than generic stores. `__cvta_global_to_generic` would too, but hangs NVRTC 13.0.
template <class T> DEVICE T* pointer(i64 address) {
  __builtin_assume(__isGlobal((T*)address));
  return (T*)address;
}

DEVICE void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// A kernel may start while the one before it runs. Until it has called this, it may touch only memory that no launch
// writes, though it may `prefetch` any. Every block must call it, or a later kernel could overtake an earlier one.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Not `__ldg` where launches overlap: ptxas takes that memory never to change, and moves loads ahead of `await_inputs`.
template <class T> DEVICE T fetch(const T* from) {
#if __CUDA_ARCH__ >= 900
  return *from;
#else
  return __ldg(from);
#endif
}

// The next kernel's blocks may start once all of this one's have said so, or have ended.
DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Divides numbers below 2^31, or 2^63, by multiplying. It lies in the kernel's arguments.
struct Divisor {
  i64 value, reciprocal, shift;

  DEVICE index_t size() const { return value; }
  DEVICE index_t quotient(index_t n) const {
    if constexpr (sizeof(index_t) == 4) return __umulhi(2 * n, (u32)reciprocal) >> (u32)shift;
    else return __umul64hi(2 * n, reciprocal) >> (u32)shift;
  }
  DEVICE index_t remainder(index_t n) const { return n - quotient(n) * size(); }
  // Returns the remainder and leaves the quotient in `n`.
  DEVICE index_t peel(index_t& n) const {
    const index_t rest = remainder(n);
    n = quotient(n);
    return rest;
  }
};

// Reorders blocks so that those which repeat the same input run together, while it is still in the L2 cache.
struct Interleaving {
  Divisor group, repeats;
  i64 period, blocks;  // Blocks from this one on do not fill a group, and keep their places.

  DEVICE u32 operator()(u32 block) const {
    if (block >= (u32)blocks) return block;
    index_t within = group.remainder(block);
    const index_t first = block - within, repeat = repeats.peel(within);
    return first + repeat * (index_t)period + within;
  }
};

template <int BYTES> struct Chunk { typedef typename Unsigned<BYTES>::type type; };
template <> struct Chunk<16> { typedef uint4 type; };

template <class T, class Raw> DEVICE T unpack(Raw raw, int position) {
  if constexpr (sizeof(Raw) <= 8) return from_bits<T>((u64)raw >> 8 * sizeof(T) * position);
  else {
    const u32 words[] = {raw.x, raw.y, raw.z, raw.w};
    if constexpr (sizeof(T) == 8) return from_bits<T>(words[2 * position] | (u64)words[2 * position + 1] << 32);
    else return from_bits<T>(words[position * sizeof(T) / 4] >> 8 * (position * sizeof(T) % 4));
  }
}

template <class Raw, class T> DEVICE Raw pack(const T* values) {
  if constexpr (sizeof(Raw) == sizeof(T)) return to_bits(values[0]);
  else if constexpr (sizeof(Raw) == 16) {
    const u64 low = pack<u64>(values), high = pack<u64>(values + 8 / sizeof(T));
    return {(u32)low, (u32)(low >> 32), (u32)high, (u32)(high >> 32)};
  } else if constexpr (sizeof(Raw) == 8) {
    return pack<u32>(values) | (u64)pack<u32>(values + 4 / sizeof(T)) << 32;
  } else {
    u32 word = 0;
    UNROLL for (u32 n = 0; n < sizeof(Raw) / sizeof(T); ++n) word |= (u32)to_bits(values[n]) << 8 * sizeof(T) * n;
    return word;
  }
}

// Loads COUNT consecutive elements, BYTES at a time. Gives zeros, and reads nothing, unless `when` holds.
template <int COUNT, int BYTES, class T> DEVICE void load(T* values, const T* from, bool when) {
  typedef typename Chunk<BYTES>::type Raw;
  constexpr int EACH = BYTES / sizeof(T);
  UNROLL for (int chunk = 0; chunk < COUNT / EACH; ++chunk) {
    Raw raw = {};
    if (when) raw = fetch((const Raw*)from + chunk);
    UNROLL for (int n = 0; n < EACH; ++n) values[chunk * EACH + n] = unpack<T>(raw, n);
  }
}

template <class T> DEVICE T load_one(const T* from, bool when) {
  T value;
  load<1, sizeof(T)>(&value, from, when);
  return value;
}

template <int COUNT, int BYTES, class T> DEVICE void store(T* to, const T* values) {
  typedef typename Chunk<BYTES>::type Raw;
  constexpr int EACH = BYTES / sizeof(T);
  UNROLL for (int chunk = 0; chunk < COUNT / EACH; ++chunk) ((Raw*)to)[chunk] = pack<Raw>(values + chunk * EACH);
}

// For an output that is larger than its input and written once: it should not push that input out of the cache.
template <int COUNT, int BYTES, class T> DEVICE void store_streaming(T* to, const T* values) {
  typedef typename Chunk<BYTES>::type Raw;
  constexpr int EACH = BYTES / sizeof(T);
  UNROLL for (int chunk = 0; chunk < COUNT / EACH; ++chunk) __stcs((Raw*)to + chunk, pack<Raw>(values + chunk * EACH));
}

// The 16 bytes at any offset from an aligned address. It reads up to 7 bytes before them and 8 after.
struct Window {
  u32 words[4];

  DEVICE Window() {}
  DEVICE Window(const u8* in, index_t offset, bool when) {
    u32 raw[6], near[5];
    load<6, 8>(raw, (const u32*)(in + offset / 8 * 8), when);
    UNROLL for (u32 n = 0; n < 5; ++n) near[n] = offset & 4 ? raw[n + 1] : raw[n];
    UNROLL for (u32 n = 0; n < 4; ++n) words[n] = __funnelshift_r(near[n], near[n + 1], 8 * offset);
  }

  // Keeps the first `kept` bytes, and takes the rest from `other`.
  DEVICE void continue_with(const Window& other, u32 kept) {
    UNROLL for (i32 n = 0; n < 4; ++n) {
      const u32 taken = __funnelshift_lc(0, ~0u, op::maximum(8 * (i32)kept - 32 * n, 0));
      words[n] = (words[n] & ~taken) | (other.words[n] & taken);
    }
  }
};

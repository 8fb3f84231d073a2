// Pointwise work: a block takes consecutive output vectors, and each thread several that are a block apart.

template <u32 ITEMS> struct Vectors {
  index_t first, vectors;

  DEVICE Vectors(u32 block, index_t vectors) : first((index_t)block * (THREADS * ITEMS) + threadIdx.x), vectors(vectors) {}
  DEVICE index_t vector(u32 item) const { return first + item * THREADS; }
  DEVICE bool live(u32 item) const { return vector(item) < vectors; }
};

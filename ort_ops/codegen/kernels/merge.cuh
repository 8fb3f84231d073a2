// Joins the results of blocks that each had a share of the keys. A thread has 16 bytes of a row.

template <class T, u32 VALUE_SIZE, u32 WIDTH, u32 GUARD, class Store>
DEVICE void merge(u32 block, const Heads& heads, const Divisor& rows, index_t all_rows, u32 shares, const f32* partials,
                  Store store_chunk) {
  constexpr u32 LANES = 16 / sizeof(T), CHUNKS = (VALUE_SIZE + LANES - 1) / LANES;
  const index_t thread = (index_t)block * THREADS + threadIdx.x, row = thread / CHUNKS;
  const u32 chunk = thread % CHUNKS;
  if (row >= all_rows) return;
  const Merged<WIDTH, LANES> merged(partials + row * shares * PARTIAL<WIDTH>, chunk * LANES, shares, PARTIAL<WIDTH>);
  T values[LANES];
  merged.template finish<T, GUARD>(values, true);
  store_chunk(heads.row(rows.quotient(row), rows.remainder(row)), chunk, values);
}

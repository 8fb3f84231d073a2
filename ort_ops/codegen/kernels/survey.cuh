// Finds out what a mask does to each tile of KEYS keys, once for all heads.
//
// `gate(rows, key, open, shut)` looks at two rows and two keys, and says for each pair whether the mask leaves its
// score as it is, and whether it takes the key away.

// A warp has one strip and one tile.
template <u32 KEYS, class Gate>
DEVICE void survey_mask(u32 block, const Findings& findings, const Divisor& tiles, const Divisor& strips,
                        index_t entries, index_t queries, Gate gate) {
  const u32 lane = threadIdx.x % WARP;
  const index_t entry = (index_t)block * WARPS + threadIdx.x / WARP;
  if (entry >= entries) return;
  index_t outer = entry;
  const index_t tile = tiles.peel(outer), first = strips.peel(outer) * STRIP + lane / 4;
  Row rows[2];
  EACH(r, 2) rows[r] = {outer, 0, 0, least(first + 8 * r, queries - 1), true};
  u32 marks[2] = {};
  bool plain = true;
  _Pragma("unroll 8") for (u32 n = 0; n < KEYS / 8; ++n) {
    bool open[4], shut[4];
    gate(rows, tile * KEYS + 8 * n + lane % 4 * 2, open, shut);
    EACH(e, 4) {
      plain &= open[e] | shut[e];
      if (shut[e]) marks[e / 2] |= 1u << (2 * n + e % 2);
    }
  }
  const Kind kind = !__all_sync(WHOLE_WARP, plain)                                             ? EXACT
                    : __all_sync(WHOLE_WARP, (marks[0] | marks[1]) == 0)                       ? WHOLE
                    : __all_sync(WHOLE_WARP, (marks[0] & marks[1]) == ~0u >> (32 - KEYS / 4)) ? EMPTY
                    : findings.marks                                                           ? MARKED
                                                                                               : EXACT;
  if (lane == 0) pointer<u8>(findings.kinds)[entry] = kind;
  if (kind == MARKED) EACH(r, 2) *findings.marks_of({outer, 0, 0, first + 8 * r}, tile) = marks[r];
}

// Whether this thread's share of a tile has a NaN or an infinity.
template <class T, u32 KEYS, u32 SIZE, class Read>
DEVICE bool is_suspect(Read read, const Row& unit, index_t first, index_t keys) {
  constexpr u32 LANES = 16 / sizeof(T), CHUNKS = (SIZE + LANES - 1) / LANES;
  // Adding 1 to an exponent that is all ones carries into the sign.
  constexpr u32 EXPONENTS = same<T, f16> ? 0x7c007c00 : same<T, bf16> ? 0x7f807f80 : 0x7f800000;
  constexpr u32 ONES = EXPONENTS & ~(EXPONENTS << 1), SIGNS = EXPONENTS + ONES;
  u32 carries = 0;
  _Pragma("unroll 4") for (u32 n = 0; n < (KEYS * CHUNKS + THREADS - 1) / THREADS; ++n) {
    const u32 place = n * THREADS + threadIdx.x;
    const index_t key = first + place / CHUNKS;
    T values[LANES];
    read(values, unit, key, place % CHUNKS, place < KEYS * CHUNKS && key < keys);
    EACH(word, 4) carries |= (pack<u32>(values + word * LANES / 4) & EXPONENTS) + ONES;
  }
  return carries & SIGNS;
}

// A NaN or an infinity reaches the result even from behind a mask, so a tile that holds one must not be skipped.
// A block has one unit and one tile. It reads the tile only if some strip may skip it.
template <class T, u32 KEYS, u32 SIZE, u32 VALUE_SIZE, class Gate, class ReadKeys, class ReadValues>
DEVICE void survey_operands(u32 block, const Findings& findings, const Heads& heads, const Divisor& tiles,
                            index_t strips, Gate gate, ReadKeys read_keys, ReadValues read_values) {
  const index_t tile = tiles.remainder(block);
  const Row unit = heads.row(tiles.quotient(block), 0);
  bool may_skip = false, suspect = false;
  _Pragma("unroll 2") for (index_t strip = threadIdx.x % WARP; strip < strips; strip += WARP) {
    const Row row = {unit.outer, 0, 0, strip * STRIP, true}, rows[] = {row, row};
    bool open[4], shut[4];
    gate(rows, tile * KEYS, open, shut);
    may_skip |= shut[0];
  }
  if (__any_sync(WHOLE_WARP, may_skip))
    suspect = is_suspect<T, KEYS, SIZE>(read_keys, unit, tile * KEYS, heads.keys) |
              is_suspect<T, KEYS, VALUE_SIZE>(read_values, unit, tile * KEYS, heads.keys);
  suspect = __syncthreads_or(suspect);
  if (threadIdx.x == 0) pointer<u8>(findings.suspects)[block] = suspect;
}

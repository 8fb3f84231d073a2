// Where a block of attention works, and what it has in shared memory. The glue defines the constants of `Tiling` and
// the sizes of a head in this namespace.
//
// A block has some rows of one unit. A warp has a strip of them, and KEYS keys of each tile. With few rows, KEY_WARPS
// warps share a strip, and several blocks share a unit's keys.

#ifdef __CUDA_ARCH__
extern __shared__ __align__(1024) u8 panels[];
#else
#define panels ((u8*)shared_memory)
#endif

namespace flash {

constexpr u32 LANES = 16 / sizeof(T), STEPS = (SIZE + MMA_DEPTH<T> - 1) / MMA_DEPTH<T>;
constexpr u32 ROW_WARPS = WARPS / KEY_WARPS, ROWS = ROW_WARPS * STRIP, TILE = KEY_WARPS * KEYS;

// HEIGHT rows of CHUNKS chunks, as the panels of wgmma.cuh. They spare `load_matrices` conflicts too.
template <u32 HEIGHT, u32 CHUNKS> struct Tile {
  static constexpr u32 PANEL = HEIGHT * 128, PANELS = (CHUNKS + 7) / 8, BYTES = PANELS * PANEL;
  u32 start;

  DEVICE u8* at(u32 row, u32 chunk) const {
    return panels + start + chunk / 8 * PANEL + row * 128 + (chunk % 8 ^ row % 8) * 16;
  }

  // Calls `visit(place, row, step, chunk)` for a thread's chunks, which are in row `row + step`.
  template <bool UNROLLED, class Visit> DEVICE void deal(u32 thread, Visit visit) const {
    constexpr u32 SPAN = THREADS / 8, COUNT = (HEIGHT + SPAN - 1) / SPAN * PANELS;
    const u32 row = thread / 8, first = thread % 8;
    const auto one = [&](u32 n) {
      const u32 step = n / PANELS * SPAN, panel = n % PANELS, chunk = 8 * panel + first;
      if ((HEIGHT % SPAN == 0 || row + step < HEIGHT) && (CHUNKS % 8 == 0 || chunk < CHUNKS))
        visit(SPAN % 8 ? at(row + step, chunk) : at(row, first) + panel * PANEL + step * 128, row, step, chunk);
    };
    if constexpr (UNROLLED) EACH(n, COUNT) one(n);
    else ROLLED for (u32 n = 0; n < COUNT; ++n) one(n);
  }
};

// The queries come first, and then STAGES tiles of keys, each with its values.
typedef Tile<ROWS, 2 * STEPS> Queries;
typedef Tile<TILE, 2 * STEPS> Keys;
typedef Tile<TILE, WIDTH / LANES> Values;
DEVICE Keys keys_in(u32 stage) { return {Queries::BYTES + stage * (Keys::BYTES + Values::BYTES)}; }
DEVICE Values values_in(u32 stage) { return {keys_in(stage).start + Keys::BYTES}; }

// Blocks go through the units a section at a time, whose keys stay in the L2 cache. In a section the last rows come
// first, since a causal mask leaves them the most work.
struct Grid {
  Heads heads;
  Divisor shares, section, row_tiles;
  i64 units, tiles, tiles_a_share;
  i64 partials;  // Their address, or in a cluster their place in shared memory.
};

struct Block {
  const Grid& grid;
  index_t unit, first_row;
  u32 share;

  DEVICE Block(const Grid& grid, index_t number) : grid(grid) {
    share = grid.shares.peel(number);
    unit = grid.section.peel(number);
    first_row = (grid.row_tiles.size() - 1 - grid.row_tiles.peel(number)) * ROWS;
    unit += number * grid.section.size();
  }

  DEVICE bool exists() const { return unit < (index_t)grid.units; }
  DEVICE Row row(u32 number) const { return grid.heads.row(unit, first_row + number); }
  DEVICE u32 live_rows() const { return least<index_t>(grid.heads.rows - first_row, ROWS); }
  DEVICE u32 first_tile() const { return share * (u32)grid.tiles_a_share; }
  DEVICE index_t keys() const { return grid.heads.keys; }
};

// A lane has two rows `r` of its warp's strip.
struct Thread : Block {
  const u32 lane = threadIdx.x % WARP, warp = uniform(threadIdx.x / WARP);
  const u32 strip = warp / KEY_WARPS * STRIP, own_keys = warp % KEY_WARPS * KEYS;

  DEVICE Thread(const Grid& grid, u32 block) : Block(grid, block) {}
  DEVICE u32 row_number(u32 r) const { return strip + afresh(lane) / 4 + 8 * r; }
  DEVICE Row own_row(u32 r) const { return row(row_number(r)); }
  DEVICE index_t first_key(u32 tile) const { return (index_t)tile * TILE + own_keys; }
};

}  // namespace flash

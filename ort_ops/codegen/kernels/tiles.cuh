// The tiled transpose. The output is [outer, rows, columns], and a thread owns a small tile of it in registers:
// it loads vectors down the rows and stores vectors along the columns. The threads of a warp form a patch of such
// tiles, so both its loads and its stores fill whole sectors and no shared memory is needed.

struct TileGrid {
  i64 column_bits, row_bits;  // A patch is 2^column_bits tiles wide and 2^row_bits high.
  Divisor column_patches, row_patches;
  i64 outer, row_tiles, column_tiles;
};

struct Tiles {
  index_t outer, row, column;
  bool live;

  DEVICE Tiles(u32 block, const TileGrid& grid) {
    const u32 column_bits = grid.column_bits, row_bits = grid.row_bits;
    const index_t thread = (index_t)block * THREADS + threadIdx.x;
    outer = thread >> (column_bits + row_bits);
    column = grid.column_patches.peel(outer) << column_bits | (thread & ((1 << column_bits) - 1));
    row = grid.row_patches.peel(outer) << row_bits | (thread >> column_bits & ((1 << row_bits) - 1));
    live = outer < (index_t)grid.outer && row < (index_t)grid.row_tiles && column < (index_t)grid.column_tiles;
  }
};

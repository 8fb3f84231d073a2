// Hopper's barriers in shared memory, and its copy engine, which fills panels (see wgmma.cuh) of 64 rows.

constexpr u32 PANEL = 64, PANEL_BYTES = PANEL * 128;

// A matrix of 16-bit elements, in the kernel's arguments. Its address and its rows are aligned to 16 bytes.
struct Matrix { i64 address, rows, columns, stride; };

// What the copy engine knows of a matrix.
struct alignas(128) TensorMap { uint4 opaque[8]; };

#ifdef __CUDA_ARCH__

#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 8
#error "This release of NVRTC writes a wrong stride into a tensor map. Install 12.8 or later."
#endif

// A phase ends once `count` threads have arrived, and all the bytes that they announced.
struct Barrier {
  u64 state;

  DEVICE void start(u32 count) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory"); }
  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  DEVICE void announce(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Waits for the end of a phase of that parity. The one before the first counts as odd.
  DEVICE void await(u32 parity) {
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// Comes between `start` and the barrier after which the copy engine uses them.
DEVICE void show_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Fills in a map in shared memory: boxes of a panel, swizzled by 128 bytes, with zeros beyond the matrix.
DEVICE void describe_matrix(TensorMap* map, const Matrix& matrix) {
  *map = {};
#define FIELD(name, operands) "tensormap.replace.tile." name ".shared::cta.b1024." operands ";"
  asm volatile(FIELD("global_address", "b64 [%0], %1") FIELD("rank", "b32 [%0], 1") FIELD("box_dim", "b32 [%0], 0, 64")
               FIELD("box_dim", "b32 [%0], 1, 64") FIELD("global_dim", "b32 [%0], 0, %2") FIELD("global_dim", "b32 [%0], 1, %3")
               FIELD("global_stride", "b64 [%0], 0, %4") FIELD("element_stride", "b32 [%0], 0, 1")
               FIELD("element_stride", "b32 [%0], 1, 1") FIELD("elemtype", "b32 [%0], 1") FIELD("interleave_layout", "b32 [%0], 0")
               FIELD("swizzle_mode", "b32 [%0], 3") FIELD("fill_mode", "b32 [%0], 0")
               ::"r"(shared_address(map)), "l"(matrix.address), "r"((u32)matrix.columns), "r"((u32)matrix.rows), "l"(2 * matrix.stride)
               : "memory");
}

// The engine reads maps in global memory. The threads that wrote one `publish`, and then the one that copies `adopts` it.
DEVICE void publish_maps() { asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory"); }
DEVICE void adopt_map(const TensorMap* map) { asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory"); }

// Some releases of ptxas let a copy start while the engine still remembers what was at a map's address before.
DEVICE void await_maps() { asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Starts to copy the panel at (row, column), and counts its bytes at `barrier`.
DEVICE void copy_panel(void* to, const TensorMap* map, u32 row, u32 column, Barrier* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier)) : "memory");
}

// True in one lane of a warp that is together.
DEVICE bool elected() {
  u32 is;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is));
  return is;
}

// The opposite of `load_matrices<4>`.
DEVICE void store_matrices(void* row, const u32* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(row)), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}

#else

struct Barrier {
  i64 count : 12, waiting : 12, bytes : 32, phase : 8;

  void start(u32 threads) { count = waiting = threads, bytes = phase = 0; }
  void settle(i32 arrivals, i32 more_bytes) {
    waiting -= arrivals, bytes += more_bytes;
    if (!waiting && !bytes) waiting = count, phase ^= 1;
    emulated_progress();
  }
  void arrive() { settle(1, 0); }
  void announce(u32 more_bytes) { settle(1, more_bytes); }
  void await(u32 parity) {
    while (phase == parity) emulated_yield();
    emulated_progress();
  }
};

void describe_matrix(TensorMap* map, const Matrix& matrix) { *(Matrix*)map = matrix; }

void copy_panel(void* to, const TensorMap* map, u32 row, u32 column, Barrier* barrier) {
  const Matrix& from = *(const Matrix*)map;
  for (u32 r = 0; r < PANEL; ++r) {
    for (u32 c = 0; c < 8; ++c) {
      const bool inside = row + r < from.rows && column + 8 * c < from.columns;
      ((uint4*)to)[8 * r + (c ^ r % 8)] = inside ? *(uint4*)((u16*)from.address + (row + r) * from.stride + column + 8 * c) : uint4{};
    }
  }
  barrier->settle(0, -PANEL_BYTES);
}

void store_matrices(void* row, const u32* from) {
  uint64_t rows[WARP];
  exchange((uint64_t)row, rows);
  for (u32 m = 0; m < 4; ++m) ((u32*)rows[8 * m + threadIdx.x % WARP / 4])[threadIdx.x % 4] = from[m];
  __syncwarp();
}

bool elected() { return __syncwarp(), threadIdx.x % WARP == 0; }
void show_barriers() {}
void publish_maps() {}
void await_maps() {}
void adopt_map(const TensorMap*) {}

#endif

// Shared memory in the first block of a cluster, to which all its blocks send. For sm_90 and later.
//
// It counts the bytes that arrive. A barrier of the cluster would cost each block a fence of all the GPU's memory.

struct Inbox {
  u64* counter;  // The content follows, 16 bytes on. Every block has both at the same place.

  DEVICE f32* content() const { return (f32*)(counter + 2); }

#ifdef __CUDA_ARCH__
  // Every thread of the cluster opens it, and later closes it. The first block then has all the bytes.
  DEVICE void open(bool is_first, u32 bytes) const {
    if (is_first && threadIdx.x == 0)
      asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                   "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(counter)), "r"(bytes) : "memory");
    __syncwarp();
    join_cluster();
  }

  DEVICE void send(f32* to, const f32* four) const {
    asm volatile("{ .reg .b32 to, counter; mapa.shared::cluster.u32 to, %0, 0; mapa.shared::cluster.u32 counter, %1, 0;"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                 "[to], {%2, %3, %4, %5}, [counter]; }"
                 ::"r"(shared_address(to)), "r"(shared_address(counter)),
                   "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
                 : "memory");
  }

  DEVICE void close(bool is_first) const {
    for (u32 full = !is_first; !full;)
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;"
                   "selp.b32 %0, 1, 0, p; }"
                   : "=r"(full) : "r"(shared_address(counter)) : "memory");
  }
#else
  void open(bool is_first, u32 bytes) const { *counter = bytes, sync_cluster(); }
  void send(f32* to, const f32* four) const {
    store<4, 16>((f32*)emulated_in_block(to, 0), four);
    *(u64*)emulated_in_block(counter, 0) -= 16;
  }
  void close(bool is_first) const {
    sync_cluster();
    if (is_first && *counter) sync_cluster();  // It hangs.
  }
#endif
};

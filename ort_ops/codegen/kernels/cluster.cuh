// Blocks that run together, from sm_90: their barriers, and the way to each other's shared memory.

#ifdef __CUDA_ARCH__
DEVICE void join_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"); }
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }
template <class T> DEVICE T* in_block(T* own, u32 rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}
#else
void join_cluster() {}
template <class T> T* in_block(T* own, u32 rank) { return (T*)emulated_in_block(own, rank); }
#endif

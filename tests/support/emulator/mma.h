// The instructions behind kernels/mma.cuh. mma.cpp has the other half.

enum MmaType { FLOAT16, BFLOAT16, TF32 };

void emulated_mma(MmaType type, float* sums, const unsigned* a, unsigned b0, unsigned b1);
void emulated_load_matrices(int count, bool transposed, unsigned* to, const void* row);
void emulated_copy(int bytes, void* to, const void* from, bool when);
void emulated_await_copies(int pending);
void commit_copies();

unsigned shared_address(const void* address);
void emulated_group_mma(MmaType type, int columns, bool transposed, float* sums, const unsigned* a, unsigned long long b, bool adds);
void emulated_group_mma(MmaType type, int columns, bool transposed, float* sums, unsigned long long a, unsigned long long b, bool adds);
void emulated_await_group_mma();
bool __syncthreads_or(bool own);

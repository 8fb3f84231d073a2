// The part of cuBLASLt that products use, which is the same in CUDA 12 and 13. Its matrices are column-major.

#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
  uint64_t data[8];
} Algorithm;

typedef struct {
  Algorithm algorithm;
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
} Suggestion;

enum { LT_FLOAT32 = 0, LT_FLOAT16 = 2, LT_BFLOAT16 = 14 };
enum { LT_COMPUTE_FLOAT32 = 68, LT_COMPUTE_TF32 = 77 };
enum { LT_LAYOUT_BATCH_COUNT = 5, LT_LAYOUT_BATCH_STRIDE = 6 };
enum { LT_TRANSPOSE_A = 3, LT_TRANSPOSE_B = 4, LT_EPILOGUE = 7, LT_BIAS_POINTER = 8 };
enum { LT_PLAIN = 1, LT_BIAS = 4, LT_GELU = 32 };
enum { LT_MOST_WORKSPACE = 1, LT_REDUCTION_SCHEMES = 3, LT_ALIGNMENT_A = 5 };  // B, C and D follow A.
enum { LT_REDUCE_IN_COMPUTE_TYPE = 2 };
enum { LT_INVALID_VALUE = 7, LT_NOT_SUPPORTED = 15 };

// ENTRY(name without "cublasLt", parameters)
#define LT_ENTRIES(ENTRY)                                                                                     \
  ENTRY(Create, (void**))                                                                                     \
  ENTRY(MatmulDescCreate, (void**, int, int))                                                                 \
  ENTRY(MatmulDescSetAttribute, (void*, int, const void*, size_t))                                            \
  ENTRY(MatmulDescDestroy, (void*))                                                                           \
  ENTRY(MatrixLayoutCreate, (void**, int, uint64_t, uint64_t, int64_t))                                       \
  ENTRY(MatrixLayoutSetAttribute, (void*, int, const void*, size_t))                                          \
  ENTRY(MatrixLayoutDestroy, (void*))                                                                         \
  ENTRY(MatmulPreferenceCreate, (void**))                                                                     \
  ENTRY(MatmulPreferenceSetAttribute, (void*, int, const void*, size_t))                                      \
  ENTRY(MatmulPreferenceDestroy, (void*))                                                                     \
  ENTRY(MatmulAlgoGetHeuristic, (void*, void*, void*, void*, void*, void*, void*, int, Suggestion*, int*))    \
  ENTRY(MatmulAlgoCheck, (void*, void*, void*, void*, void*, void*, const Algorithm*, Suggestion*))           \
  ENTRY(Matmul, (void*, void*, const float*, int64_t, void*, int64_t, void*, const float*, int64_t, void*, int64_t, \
                 void*, const Algorithm*, int64_t, size_t, void*))

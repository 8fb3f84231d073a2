// The few entries of ONNX Runtime's C API that the bridge uses. The wheels ship no header, and the table is append-only,
// so each entry is declared by its position. tools/check_ort_api.py compares the positions with the real header.

#pragma once

#include <stddef.h>
#include <stdint.h>

#define ORT_VERSION_NEEDED 18

typedef struct OrtStatus OrtStatus;
typedef struct OrtValue OrtValue;
typedef struct OrtShape OrtShape;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtKernelContext OrtKernelContext;

typedef struct {
  const void* (*GetApi)(uint32_t version);
} OrtApiBase;

typedef struct OrtAllocator {
  uint32_t version;
  void* (*Alloc)(struct OrtAllocator*, size_t);
  void (*Free)(struct OrtAllocator*, void*);
  const void* (*Info)(const struct OrtAllocator*);
} OrtAllocator;

enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };
enum { ORT_REQUIRED = 0, ORT_OPTIONAL = 1, ORT_VARIADIC = 2 };
enum { ORT_MEMORY_HOST_INPUT = -2, ORT_MEMORY_DEFAULT = 0 };

typedef struct OrtCustomOp OrtCustomOp;
struct OrtCustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const OrtCustomOp*);
  const char* (*GetExecutionProviderType)(const OrtCustomOp*);
  int (*GetInputType)(const OrtCustomOp*, size_t);
  size_t (*GetInputTypeCount)(const OrtCustomOp*);
  int (*GetOutputType)(const OrtCustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const OrtCustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const OrtCustomOp*, size_t);
  int (*GetOutputCharacteristic)(const OrtCustomOp*, size_t);
  int (*GetInputMemoryType)(const OrtCustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const OrtCustomOp*);
  int (*GetVariadicInputHomogeneity)(const OrtCustomOp*);
  int (*GetVariadicOutputMinArity)(const OrtCustomOp*);
  int (*GetVariadicOutputHomogeneity)(const OrtCustomOp*);
  OrtStatus* (*CreateKernelV2)(const OrtCustomOp*, const void*, const OrtKernelInfo*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  void* InferOutputShapeFn;
  void* GetStartVersion;
  void* GetEndVersion;
  void* GetMayInplace;
  void* ReleaseMayInplace;
  void* GetAliasMap;
  void* ReleaseAliasMap;
};

// ENTRY(position, result, name, parameters)
#define ORT_ENTRIES(ENTRY)                                                                                        \
  ENTRY(0, OrtStatus*, CreateStatus, (int, const char*))                                                          \
  ENTRY(26, OrtStatus*, CreateCustomOpDomain, (const char*, void**))                                              \
  ENTRY(27, OrtStatus*, CustomOpDomain_Add, (void*, const OrtCustomOp*))                                          \
  ENTRY(28, OrtStatus*, AddCustomOpDomain, (void*, void*))                                                        \
  ENTRY(51, OrtStatus*, GetTensorMutableData, (const OrtValue*, void**))                                          \
  ENTRY(55, OrtStatus*, CastTypeInfoToTensorInfo, (const void*, const OrtShape**))                                \
  ENTRY(60, OrtStatus*, GetTensorElementType, (const OrtShape*, int*))                                            \
  ENTRY(61, OrtStatus*, GetDimensionsCount, (const OrtShape*, size_t*))                                           \
  ENTRY(62, OrtStatus*, GetDimensions, (const OrtShape*, int64_t*, size_t))                                       \
  ENTRY(65, OrtStatus*, GetTensorTypeAndShape, (const OrtValue*, OrtShape**))                                     \
  ENTRY(72, OrtStatus*, MemoryInfoGetId, (const void*, int*))                                                     \
  ENTRY(75, OrtStatus*, AllocatorAlloc, (OrtAllocator*, size_t, void**))                                          \
  ENTRY(78, OrtStatus*, GetAllocatorWithDefaultOptions, (OrtAllocator**))                                         \
  ENTRY(85, OrtStatus*, KernelInfoGetAttribute_float, (const OrtKernelInfo*, const char*, float*))                \
  ENTRY(86, OrtStatus*, KernelInfoGetAttribute_int64, (const OrtKernelInfo*, const char*, int64_t*))              \
  ENTRY(87, OrtStatus*, KernelInfoGetAttribute_string, (const OrtKernelInfo*, const char*, char*, size_t*))       \
  ENTRY(88, OrtStatus*, KernelContext_GetInputCount, (const OrtKernelContext*, size_t*))                          \
  ENTRY(90, OrtStatus*, KernelContext_GetInput, (const OrtKernelContext*, size_t, const OrtValue**))              \
  ENTRY(91, OrtStatus*, KernelContext_GetOutput, (OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)) \
  ENTRY(93, void, ReleaseStatus, (OrtStatus*))                                                                    \
  ENTRY(96, void, ReleaseValue, (OrtValue*))                                                                      \
  ENTRY(98, void, ReleaseTypeInfo, (void*))                                                                       \
  ENTRY(99, void, ReleaseTensorTypeAndShapeInfo, (OrtShape*))                                                     \
  ENTRY(132, void, ReleaseAllocator, (OrtAllocator*))                                                             \
  ENTRY(162, OrtStatus*, KernelInfoGetAttributeArray_float, (const OrtKernelInfo*, const char*, float*, size_t*)) \
  ENTRY(163, OrtStatus*, KernelInfoGetAttributeArray_int64, (const OrtKernelInfo*, const char*, int64_t*, size_t*)) \
  ENTRY(193, OrtStatus*, KernelContext_GetGPUComputeStream, (const OrtKernelContext*, void**))                    \
  ENTRY(230, OrtStatus*, KernelInfo_GetInputCount, (const OrtKernelInfo*, size_t*))                               \
  ENTRY(231, OrtStatus*, KernelInfo_GetOutputCount, (const OrtKernelInfo*, size_t*))                              \
  ENTRY(235, OrtStatus*, KernelInfo_GetOutputTypeInfo, (const OrtKernelInfo*, size_t, void**))                    \
  ENTRY(236, OrtStatus*, KernelInfoGetAttribute_tensor, (const OrtKernelInfo*, const char*, OrtAllocator*, OrtValue**)) \
  ENTRY(244, OrtStatus*, KernelInfo_GetNodeName, (const OrtKernelInfo*, char*, size_t*))                          \
  ENTRY(249, OrtStatus*, KernelInfoGetConstantInput_tensor, (const OrtKernelInfo*, size_t, int*, const OrtValue**)) \
  ENTRY(277, OrtStatus*, KernelContext_GetScratchBuffer, (const OrtKernelContext*, const void*, size_t, void**))  \
  ENTRY(278, OrtStatus*, KernelInfoGetAllocator, (const OrtKernelInfo*, int, OrtAllocator**))

// Only the cache of Python's sessions needs these, so the bridge loads without them.
#define ORT_VERSION_FOR_CONFIG 23
#define ORT_CONFIG_ENTRIES(ENTRY)                                                                      \
  ENTRY(298, void, GetKeyValuePairs, (const void*, const char* const**, const char* const**, size_t*)) \
  ENTRY(300, void, ReleaseKeyValuePairs, (void*))                                                      \
  ENTRY(379, OrtStatus*, GetSessionOptionsConfigEntries, (const void*, void**))

#define ORT_DECLARE(position, result, name, parameters) result(*name) parameters;
typedef struct {
  ORT_ENTRIES(ORT_DECLARE)
} OrtEntries;

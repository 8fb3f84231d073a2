// Lists the config entries of session options, which ONNX Runtime's Python interface cannot.

#include "bridge.h"

const OrtApiBase* ort_base;

EXPORT bool bridge_config_entries(const void* options, void (*visit)(const char* key, const char* value)) {
  void* const* table = ort_base->GetApi(ORT_VERSION_FOR_CONFIG);
  if (!table) return false;
#define ORT_LOCAL(position, result, name, parameters) result(*name) parameters = table[position];
  ORT_CONFIG_ENTRIES(ORT_LOCAL)
  void* pairs;
  if (!ok(GetSessionOptionsConfigEntries(options, &pairs))) return false;
  const char *const *keys, *const *values;
  size_t count;
  GetKeyValuePairs(pairs, &keys, &values, &count);
  for (size_t i = 0; i < count; i++) visit(keys[i], values[i]);
  ReleaseKeyValuePairs(pairs);
  return true;
}

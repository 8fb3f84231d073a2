// Runs a model that `ort-ops compile` wrote, from C++, and prints the start of each output.
//
//   c++ -std=c++17 run_compiled.cpp -I$ORT/include -L$ORT/lib -Wl,-rpath,$ORT/lib -lonnxruntime -o run_compiled
//   ./run_compiled FOLDER cuda input_ids=1,64:ids.bin attention_mask=1,64:mask.bin
//
// Each input is NAME=SHAPE:FILE, and the file holds its raw elements. Give an .onnx file in the place of the folder to
// run that with ONNX Runtime's own kernels.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

Ort::Session load(const Ort::Env& env, std::filesystem::path path, bool on_cuda) {
  Ort::SessionOptions options;
  if (on_cuda) {
    OrtCUDAProviderOptionsV2* cuda;
    Ort::ThrowOnError(Ort::GetApi().CreateCUDAProviderOptions(&cuda));
    options.AppendExecutionProvider_CUDA_V2(*cuda);
    Ort::GetApi().ReleaseCUDAProviderOptions(cuda);
  }
  if (std::filesystem::is_directory(path)) {
    options.RegisterCustomOpsLibrary((path / "libort_ops.so").c_str());  // All that a compiled model needs.
    path /= "model.onnx";
  }
  return Ort::Session(env, path.c_str(), options);
}

struct Input {
  std::string name;
  std::vector<int64_t> shape;
  std::vector<char> bytes;

  explicit Input(const std::string& argument) {
    const size_t equals = argument.find('='), colon = argument.find(':', equals);
    if (colon == std::string::npos) throw std::runtime_error(argument + " is not NAME=SHAPE:FILE");
    name = argument.substr(0, equals);
    std::istringstream sizes(argument.substr(equals + 1, colon - equals - 1));
    for (std::string size; std::getline(sizes, size, ',');) shape.push_back(std::stoll(size));
    bytes.resize(std::filesystem::file_size(argument.substr(colon + 1)));
    std::ifstream(argument.substr(colon + 1), std::ios::binary).read(bytes.data(), bytes.size());
  }
};

ONNXTensorElementDataType type_of(const Ort::Session& session, const std::string& input) {
  for (size_t n = 0; n < session.GetInputCount(); ++n) {
    if (session.GetInputNameAllocated(n, Ort::AllocatorWithDefaultOptions()).get() == input) {
      return session.GetInputTypeInfo(n).GetTensorTypeAndShapeInfo().GetElementType();
    }
  }
  throw std::runtime_error("The model has no input " + input);
}

void print(const char* name, const Ort::Value& output) {
  const auto info = output.GetTensorTypeAndShapeInfo();
  std::cout << name << " [";
  for (const int64_t size : info.GetShape()) std::cout << ' ' << size;
  std::cout << " ]";
  for (size_t n = 0; n < std::min<size_t>(info.GetElementCount(), 8); ++n) {
    switch (info.GetElementType()) {
      case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: std::cout << ' ' << output.GetTensorData<float>()[n]; break;
      case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16: std::cout << ' ' << output.GetTensorData<Ort::Float16_t>()[n].ToFloat(); break;
      case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64: std::cout << ' ' << output.GetTensorData<int64_t>()[n]; break;
      default: break;
    }
  }
  std::cout << std::endl;
}

int main(int count, char** arguments) try {
  const std::string device = count > 2 ? arguments[2] : "";
  if (device != "cuda" && device != "cpu") throw std::runtime_error("Usage: run_compiled FOLDER cuda|cpu NAME=SHAPE:FILE...");
  Ort::Env env;
  Ort::Session session = load(env, arguments[1], device == "cuda");

  std::vector<Input> inputs(arguments + 3, arguments + count);
  std::vector<const char*> input_names, output_names;
  std::vector<Ort::Value> values;
  const auto on_host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  for (Input& input : inputs) {
    input_names.push_back(input.name.c_str());
    values.push_back(Ort::Value::CreateTensor(on_host, input.bytes.data(), input.bytes.size(), input.shape.data(),
                                              input.shape.size(), type_of(session, input.name)));
  }
  std::vector<Ort::AllocatedStringPtr> owned_names;
  for (size_t n = 0; n < session.GetOutputCount(); ++n) {
    owned_names.push_back(session.GetOutputNameAllocated(n, Ort::AllocatorWithDefaultOptions()));
    output_names.push_back(owned_names.back().get());
  }

  const auto outputs = session.Run({}, input_names.data(), values.data(), values.size(), output_names.data(), output_names.size());
  for (size_t n = 0; n < outputs.size(); ++n) print(output_names[n], outputs[n]);
} catch (const std::exception& error) {
  std::cerr << error.what() << std::endl;
  return 1;
}

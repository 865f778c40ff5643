// Runs the network that export.py wrote, with TVM's runtime and no Python.
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <cstdio>
#include <string>
#include <vector>

namespace ffi = tvm::ffi;
using ffi::Tensor;

Tensor Floats(ffi::Shape shape) {
  auto allocate = ffi::Function::GetGlobalRequired("runtime.TVMTensorAllocWithScope");
  return allocate(shape, DLDataType{kDLFloat, 32, 1}, DLDevice{kDLCPU, 0}, nullptr).cast<Tensor>();
}

int main(int argc, char** argv) try {
  if (argc != 7) {
    std::fprintf(stderr, "usage: %s ./model.so model.params X0 X1 X2 X3\n", argv[0]);
    return 2;
  }
  ffi::Module library = ffi::Module::LoadFromFile(argv[1]);
  ffi::Function run = library->GetFunction("main").value();
  auto state = ffi::Function::GetGlobalRequired("runtime.LoadParamsFromFile")(ffi::String(argv[2]))
                   .cast<ffi::Map<ffi::String, Tensor>>();

  Tensor x = Floats({1, 4}), y = Floats({1, 3});
  for (int k = 0; k < 4; ++k) static_cast<float*>(x.data_ptr())[k] = std::stof(argv[3 + k]);

  // The arguments, the state, and then the outputs. This program has no run-time floats.
  std::vector<Tensor> tensors{x};
  for (size_t k = 0; k < state.size(); ++k) tensors.push_back(state["state" + std::to_string(k)]);
  tensors.push_back(y);
  std::vector<ffi::AnyView> arguments(tensors.begin(), tensors.end());
  ffi::Any nothing;
  run.CallPacked(arguments.data(), arguments.size(), &nothing);

  for (int k = 0; k < 3; ++k) std::printf("%.9g\n", static_cast<float*>(y.data_ptr())[k]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// A safetensors file.
#include "checkpoint/safetensors.h"

#include "fuzz/fuzz.h"

using namespace sluice;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view contents = fuzz::as_text(data, size);
  const std::filesystem::path file = fuzz::write_file("model.safetensors", contents);
  checkpoint::Tensors tensors;
  try {
    tensors = checkpoint::open_safetensors(file);
  } catch (const std::runtime_error&) {
    return 0;
  }
  for (const auto& [name, tensor] : tensors) {
    long double bytes = dtype_size(tensor.dtype);
    for (const int64_t extent : tensor.shape) bytes *= extent;
    fuzz::require_inside(file, bytes);
    fuzz::require(
        contents.find({reinterpret_cast<const char*>(tensor.data), tensor.bytes()}) != contents.npos,
        "a tensor holds bytes of its file");
  }
  return 0;
}

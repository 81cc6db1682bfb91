// The start of a GGUF file. One of even length is followed by zeros, which stand in for the weights.
#include "checkpoint/gguf.h"

#include "checkpoint/gguf_tokenizer.h"
#include "fuzz/fuzz.h"
#include "models/model.h"

using namespace sluice;

namespace {

constexpr size_t kWeightBytes = size_t{8} << 20;

template <typename Body>
bool succeeds(const Body& body) {
  try {
    body();
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

void read_everything(const std::filesystem::path& path) {
  const checkpoint::GgufFile file(path);
  for (const auto& [name, tensor] : file.tensors()) {
    long double bytes = 1.0L * tensor.type.block_bytes / tensor.type.block_weights;
    for (const int64_t extent : tensor.shape) bytes *= extent;
    fuzz::require_inside(path, bytes);
  }
  for (const auto& [key, value] : file.metadata()) {
    if (value.is_array())
      fuzz::require((value.is_text() ? value.texts().size() : value.numbers().size()) == value.size(),
                    "an array has its stated size");
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::filesystem::path file = fuzz::write_file("model.gguf", fuzz::as_text(data, size));
  if (size % 2 == 0) std::filesystem::resize_file(file, size + kWeightBytes);
  if (!succeeds([&] { read_everything(file); })) return 0;
  succeeds([&] { checkpoint::read_gguf_text(file); });
  succeeds([&] { models::load(file); });
  return 0;
}

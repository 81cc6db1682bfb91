#include "llm/loading/fingerprint.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <fstream>
#include <future>
#include <set>
#include <stdexcept>
#include <vector>

#include "base/cpu_count.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf.h"
#include "engine/kv_cache/digest.h"
#include "llm/loading/backend_choice.h"

namespace sluice::llm {
namespace {

namespace fs = std::filesystem;
using engine::Digest;
using engine::extend;

// Files are hashed in pieces, so that every core can take part.
constexpr uint64_t kPieceBytes = uint64_t{4} << 20;
constexpr std::array kConfigFiles = {"config.json",           "preprocessor_config.json",
                                     "processor_config.json", "hf_quant_config.json",
                                     "quantize_config.json",  "quant_config.json"};

// Raised when the same request's keys and values change by a rounding, so that older entries are misses.
constexpr int kArithmeticRevision = 2;

}  // namespace

std::vector<fs::path> checkpoint_files(const fs::path& location, bool has_weights, bool has_vision) {
  std::set<fs::path> files;
  if (fs::is_directory(location)) {
    for (const char* name : kConfigFiles) {
      if (fs::exists(location / name)) files.insert(location / name);
    }
    if (!has_weights) return {files.begin(), files.end()};
    for (const auto& [name, tensor] : checkpoint::open_weights(location))
      files.insert(checkpoint::file_of(tensor));
    return {files.begin(), files.end()};
  }
  if (has_vision) {
    for (const fs::directory_entry& entry : fs::directory_iterator(fs::absolute(location).parent_path())) {
      const fs::path& file = entry.path();
      if (file.extension() == ".gguf" && file.filename().string().find("mmproj") != std::string::npos)
        files.insert(file);
    }
  }
  std::vector<fs::path> parts = checkpoint::gguf_parts(location);
  parts.insert(parts.end(), files.begin(), files.end());
  return parts;
}

Digest hash_file(const fs::path& file) {
  const uint64_t size = fs::file_size(file);
  std::vector<Digest> pieces((size + kPieceBytes - 1) / kPieceBytes);
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    std::ifstream in(file, std::ios::binary);
    std::vector<char> bytes;
    for (size_t index = next++; index < pieces.size(); index = next++) {
      bytes.resize(std::min(kPieceBytes, size - index * kPieceBytes));
      if (!in.seekg(static_cast<std::streamoff>(index * kPieceBytes)).read(bytes.data(), std::ssize(bytes)))
        throw std::runtime_error(fmt::format("cannot read {} to its end", file.string()));
      pieces[index] = extend(Digest{}, bytes);
    }
  };
  std::vector<std::future<void>> workers(std::min<size_t>(pieces.size(), usable_cores()));
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, work);
  for (std::future<void>& worker : workers) worker.get();
  return extend(Digest{}, pieces);
}

std::string content_fingerprint(const EngineArgs& args, const fs::path& location, const models::Model& model,
                                const Backend& backend) {
  const bool is_dummy = args.model.load_format == ModelConfig::LoadFormat::kDummy;
  const Precision precision = precision_of(args);
  Digest id = extend(Digest{}, fmt::format("{} {} {} {} {}", backend.kernels(), is_dummy, precision.float32,
                                           precision.quantization_bits, precision.fp8_cache));
  id = extend(id, std::array{kArithmeticRevision});
  id = extend(extend(id, args.model.hf_overrides), args.multimodal.mm_processor_kwargs);
  for (const fs::path& file : checkpoint_files(location, !is_dummy, model.vision != nullptr))
    id = extend(id, hash_file(file));
  for (const Node& node : model.graph.nodes()) {
    const auto* mrope = std::get_if<op::MRope>(&node.op);
    if (const auto* rope = mrope != nullptr ? &mrope->angles : std::get_if<op::RopeCosSin>(&node.op))
      id = extend(extend(id, rope->frequencies), std::array{rope->scale});
  }
  return {reinterpret_cast<const char*>(id.data()), id.size()};
}

}  // namespace sluice::llm

#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <stdexcept>
#include <vector>

#include "checkpoint/mapped_file.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/shard_index.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::array kPickleExtensions = {".bin", ".pt", ".pth", ".ckpt"};

std::vector<fs::path> files_with_extension(const fs::path& folder, std::string_view extension) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    // Copies from macOS carry a "._NAME" of metadata beside each file.
    if (entry.path().filename().string().starts_with("._")) continue;
    std::string found = entry.path().extension();
    std::ranges::transform(found, found.begin(), [](unsigned char c) { return std::tolower(c); });
    if (found == extension) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

std::string read_file(const fs::path& file, bool may_be_pipe) {
  if (may_be_pipe && fs::is_fifo(file)) {
    std::ifstream pipe(file, std::ios::binary);
    return {std::istreambuf_iterator<char>(pipe), {}};
  }
  const MappedFile mapping(file);
  return {reinterpret_cast<const char*>(mapping.bytes().data()), mapping.bytes().size()};
}

[[noreturn]] void throw_no_weights(const fs::path& folder) {
  for (const std::string_view extension : kPickleExtensions) {
    if (files_with_extension(folder, extension).empty()) continue;
    throw std::runtime_error(folder.string() + " has only pickled weights (*" + std::string(extension) +
                             "), which can run code when loaded; convert them to safetensors, for example "
                             "with save_pretrained in transformers");
  }
  throw std::runtime_error(folder.string() +
                           " has no *.safetensors file; give the folder that holds the model's weights");
}

struct WeightFiles {
  std::vector<fs::path> paths;
  std::optional<ShardIndex> index;
};

WeightFiles weight_files(const fs::path& folder) {
  if (!fs::is_directory(folder)) {
    throw std::runtime_error(folder.string() + " is not a folder; give the folder that holds config.json");
  }
  // In the order that transformers looks.
  if (fs::exists(folder / kSingleWeightsFile)) return {{folder / kSingleWeightsFile}};
  WeightFiles files;
  if (fs::exists(folder / kShardIndexFile)) {
    for (const std::string& name : files.index.emplace(folder / kShardIndexFile).files()) {
      if (fs::exists(files.paths.emplace_back(folder / name))) continue;
      throw std::runtime_error(files.paths.back().string() + " is missing, though " +
                               std::string(kShardIndexFile) + " lists it; download the rest of the model");
    }
    return files;
  }
  files.paths = files_with_extension(folder, ".safetensors");
  if (files.paths.empty()) throw_no_weights(folder);
  return files;
}

}  // namespace

std::optional<std::string> read_text(const fs::path& file, bool may_be_pipe) {
  std::error_code error;
  if (!fs::exists(file, error) && !error) return std::nullopt;
  const std::string contents = read_file(file, may_be_pipe);
  std::string_view text = contents;
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw std::runtime_error(file.string() + " is saved as UTF-16; save it as UTF-8");
  }
  if (text.starts_with("version https://git-lfs")) {
    throw std::runtime_error(file.string() + " is a Git LFS pointer; run `git lfs pull` in its folder");
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  return std::string(text);
}

Tensors open_weights(const fs::path& folder) {
  const auto [paths, index] = weight_files(folder);
  Tensors tensors;
  for (const fs::path& file : paths) {
    Tensors shard = open_safetensors(file);
    tensors.merge(shard);  // `shard` keeps only the duplicate names
    for (const auto& [name, tensor] : shard) {
      const std::string listed = index ? index->file_of(name) : "";
      if (listed.empty()) {
        throw std::runtime_error(file.string() + " repeats the tensor " + name +
                                 " of another file; keep one copy of the weights in the folder");
      }
      if (folder / listed == file) tensors[name] = tensor;
    }
  }
  return tensors;
}

bool has_weight_files(const fs::path& folder) {
  const auto has = [&](std::string_view extension) {
    return !files_with_extension(folder, extension).empty();
  };
  return has(".safetensors") || std::ranges::any_of(kPickleExtensions, has);
}

fs::path file_of(const Tensor& tensor) {
  const auto* mapping = dynamic_cast<const MappedFile*>(tensor.storage.get());
  return mapping != nullptr ? mapping->path() : fs::path();
}

std::string fingerprint(const fs::path& folder) {
  std::string text = read_text(folder / "config.json").value_or("");
  for (const fs::path& file : weight_files(folder).paths) {
    text += "\n" + fs::canonical(file).string() + " " + std::to_string(fs::file_size(file)) + " " +
            std::to_string(fs::last_write_time(file).time_since_epoch().count());
  }
  return text;
}

}  // namespace sluice::checkpoint

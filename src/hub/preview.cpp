#include "hub/preview.h"

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <span>

#include "checkpoint/gguf.h"
#include "checkpoint/safetensors.h"
#include "hub/parallel.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

// These requests are small, and a large model has hundreds of shards.
constexpr size_t kParallelRequests = 16;
constexpr size_t kFirstBytes = size_t{64} << 10;
// A GGUF header has no stated length. It holds the vocabulary, which takes up to about 16 MiB.
constexpr size_t kMostGgufHeaderBytes = size_t{256} << 20;

std::string fetch_header(const HubApi& hub, const RemoteFile& file) {
  std::string start;
  const auto extend_to = [&](uint64_t length) {
    length = std::min(length, *file.size);
    if (start.size() < length) hub.fetch_start(file, length, start);
  };
  extend_to(kFirstBytes);
  if (!start.starts_with("GGUF")) {
    extend_to(checkpoint::safetensors_header_bytes(start));
    return start;
  }
  while (start.size() < std::min(*file.size, kMostGgufHeaderBytes) &&
         !checkpoint::holds_gguf_header(std::as_bytes(std::span(start))))
    extend_to(2 * start.size());
  return start;
}

void write_sparse_file(const fs::path& path, const std::string& start, uint64_t size) {
  fs::create_directories(path.parent_path());
  std::ofstream stream(path, std::ios::binary);
  stream << start;
  stream.close();
  if (!stream) throw std::runtime_error("cannot write " + path.string() + "; make room there, or set TMPDIR");
  fs::resize_file(path, size);
}

}  // namespace

Preview::TemporaryFolder::TemporaryFolder() {
  std::string name = fs::temp_directory_path() / "sluice-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), "cannot make " + name);
  path = name;
}

Preview::TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

Preview::Preview(const HubApi& hub, const std::string& commit, const fs::path& snapshot,
                 const std::vector<std::string>& missing) {
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot, absent)) {
    if (!entry.is_regular_file()) continue;
    const fs::path link = folder() / entry.path().lexically_relative(snapshot);
    fs::create_directories(link.parent_path());
    fs::create_symlink(fs::absolute(entry.path()), link);
  }
  std::vector<RemoteFile> files(missing.size());
  for_each_in_parallel(files.size(), kParallelRequests,
                       [&](size_t i) { files[i] = hub.file_metadata(commit, missing[i]); });
  for (const RemoteFile& file : files) missing_bytes_ += file.size.value_or(0);
  try {
    for_each_in_parallel(files.size(), kParallelRequests, [&](size_t i) {
      if (!files[i].size) throw ModelUnavailable("the hub gave no size for " + missing[i]);
      write_sparse_file(folder() / missing[i], fetch_header(hub, files[i]), *files[i].size);
    });
  } catch (const std::runtime_error& error) {
    no_headers_cause_ = error.what();
  }
}

}  // namespace sluice::hub

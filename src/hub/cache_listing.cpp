#include "hub/cache_listing.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <tuple>

#include "checkpoint/gguf.h"
#include "checkpoint/paths.h"
#include "hub/gguf_source.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

// Relative to `folder`. A link whose blob was deleted is no file.
std::vector<fs::path> files_under(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder, error)) {
    if (entry.is_regular_file(error)) files.push_back(entry.path().lexically_relative(folder));
  }
  return files;
}

// The branch or tag that names the commit, or else the commit.
std::string revision_of(const fs::path& repository, const std::string& commit) {
  std::string revision = commit;
  for (const fs::path& ref : files_under(repository / "refs")) {
    std::string target;
    std::ifstream(repository / "refs" / ref) >> target;
    if (target == commit && revision != "main") revision = ref;
  }
  return revision;
}

void add_snapshot(const std::string& id, const fs::path& snapshot, std::vector<CachedModel>& models) {
  std::map<fs::path, uint64_t> sizes;  // by a GGUF model's first part; all other files are under ""
  for (const fs::path& file : files_under(snapshot))
    sizes[is_gguf_model(file) ? checkpoint::gguf_parts(file).front() : ""] += fs::file_size(snapshot / file);
  const std::string revision = revision_of(snapshot.parent_path().parent_path(), snapshot.filename());
  for (const auto& [file, bytes] : sizes) {
    if (!file.empty()) models.push_back({id + "/" + file.string(), revision, snapshot / file, bytes});
    if (file.empty() && fs::exists(snapshot / "config.json"))
      models.push_back({id, revision, snapshot, bytes});
  }
}

}  // namespace

std::vector<CachedModel> list_cache(const fs::path& cache) {
  constexpr std::string_view kPrefix = "models--";
  std::vector<CachedModel> models;
  std::error_code error;
  for (const fs::directory_entry& repository :
       fs::directory_iterator(checkpoint::expand_home(cache), error)) {
    std::string id = repository.path().filename();
    if (!id.starts_with(kPrefix)) continue;
    id.erase(0, kPrefix.size());
    if (const size_t dashes = id.find("--"); dashes != std::string::npos) id.replace(dashes, 2, "/");
    for (const fs::directory_entry& snapshot : fs::directory_iterator(repository.path() / "snapshots", error))
      add_snapshot(id, snapshot.path(), models);
  }
  std::ranges::sort(models, {},
                    [](const CachedModel& model) { return std::tie(model.name, model.revision); });
  return models;
}

}  // namespace sluice::hub

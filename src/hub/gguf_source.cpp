#include "hub/gguf_source.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "checkpoint/gguf.h"
#include "checkpoint/paths.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

bool has_gguf_extension(const std::string& name) { return lower_case(name).ends_with(".gguf"); }

// So that F16 is not found in BF16, nor Q4_K in Q4_K_M.
bool names_quantization(const std::string& path, const std::string& quantization) {
  const std::string name = "-" + lower_case(fs::path(path).filename());
  const std::string word = lower_case(quantization);
  for (size_t at = name.find(word, 1); at != std::string::npos; at = name.find(word, at + 1)) {
    const char after = name[at + word.size()];
    if (std::string_view("-._").find(name[at - 1]) != std::string::npos && (after == '-' || after == '.'))
      return true;
  }
  return false;
}

std::vector<std::string> parts_of(const std::string& path) {
  const std::vector<fs::path> parts = checkpoint::gguf_parts(path);
  return {parts.begin(), parts.end()};
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder))
    names.push_back(entry.path().filename());
  return names;
}

bool is_folder(const std::string& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

bool is_file(const std::string& path) {
  std::error_code error;
  return fs::is_regular_file(path, error);
}

fs::path download(const std::string& repository, const FileChooser& choose, const HubOptions& options) {
  std::vector<std::string> chosen;
  const fs::path folder =
      fetch_files(repository, [&](const auto& listed) { return chosen = choose(listed); }, options);
  return folder.empty() ? folder : folder / chosen.front();
}

// OWNER/NAME/FILE.gguf
fs::path download_named(const std::string& model, const HubOptions& options) {
  const size_t first = model.find('/');
  const size_t second = first == std::string::npos ? first : model.find('/', first + 1);
  const bool is_path = second == std::string::npos || first == 0 || model.starts_with('.') ||
                       model.starts_with('~') || is_folder(fs::path(model).parent_path());
  if (is_path) throw ModelUnavailable("there is no file " + model + "; check the path");
  const std::string repository = model.substr(0, second);
  const std::string file = model.substr(second + 1);
  const auto choose = [&](const std::vector<std::string>& listed) {
    if (std::ranges::count(listed, file) > 0) return parts_of(file);
    throw ModelUnavailable(repository + " has no file " + file + "; check its name");
  };
  return download(repository, choose, options);
}

}  // namespace

bool is_gguf_model(const std::string& path) {
  const std::string name = lower_case(fs::path(path).filename());
  return name.ends_with(".gguf") && name.find("mmproj") == std::string::npos && !name.starts_with("mtp-") &&
         !name.starts_with("imatrix") && !name.ends_with("imatrix.gguf") && !name.starts_with("._");
}

bool is_gguf(const std::string& typed) {
  const std::string model = checkpoint::expand_home(typed);
  if (is_folder(model)) {
    return !is_file(fs::path(model) / "config.json") &&
           std::ranges::any_of(list_folder(model), is_gguf_model);
  }
  const size_t colon = model.rfind(':');
  const bool has_quantization = colon != std::string::npos && model.find('/', colon) == std::string::npos;
  return is_file(model) || has_quantization || has_gguf_extension(model) ||
         lower_case(model).ends_with("-gguf");
}

fs::path locate_gguf(const std::string& typed, const HubOptions& options) {
  const std::string model = checkpoint::expand_home(typed);
  if (is_file(model)) return checkpoint::gguf_parts(model).front();
  const size_t colon = is_folder(model) ? std::string::npos : model.rfind(':');
  const std::string source = model.substr(0, colon);
  const std::string quantization = colon == std::string::npos ? "" : model.substr(colon + 1);
  const auto choose = [&](const std::vector<std::string>& listed) {
    return choose_gguf(listed, quantization, source);
  };
  if (is_folder(source)) return fs::path(source) / choose(list_folder(source)).front();
  if (colon == std::string::npos && has_gguf_extension(model)) return download_named(model, options);
  return download(source, choose, options);
}

std::vector<std::string> choose_gguf(const std::vector<std::string>& listed, const std::string& quantization,
                                     const std::string& source) {
  std::set<std::string> models;
  for (const std::string& path : listed) {
    if (is_gguf_model(path)) models.insert(parts_of(path).front());
  }
  if (models.empty())
    throw ModelUnavailable(source + " has no GGUF file; give a repository or folder that has");
  if (quantization.empty() && models.size() == 1) return parts_of(*models.begin());
  const std::string wanted = quantization.empty() ? "Q4_K_M" : quantization;
  std::vector<std::string> matches;
  std::string names;
  for (const std::string& path : models) {
    if (names_quantization(path, wanted)) matches.push_back(path);
    names += (names.empty() ? "" : ", ") + fs::path(path).filename().string();
  }
  if (matches.empty()) {
    throw ModelUnavailable(source + " has no " + wanted + " file; give " + source + ":QUANT for one of " +
                           names);
  }
  // Of NAME-Q4_K_M and NAME-UD-Q4_K_M, the shorter name wins.
  return parts_of(std::ranges::min(matches, {}, [](const std::string& path) { return path.size(); }));
}

std::string gguf_fingerprint(const fs::path& file) {
  std::string text;
  for (const fs::path& part : checkpoint::gguf_parts(file)) {
    text += fs::canonical(part).string() + " " + std::to_string(fs::file_size(part)) + " " +
            std::to_string(fs::last_write_time(part).time_since_epoch().count()) + "\n";
  }
  return text;
}

}  // namespace sluice::hub

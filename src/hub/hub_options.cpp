#include "hub/hub_options.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "checkpoint/checkpoint.h"
#include "checkpoint/paths.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

// The first of the variables that is set.
std::string env_value(std::initializer_list<const char*> names, const std::string& fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

bool env_flag(std::initializer_list<const char*> names) {
  std::string value = env_value(names);
  std::ranges::transform(value, value.begin(), [](unsigned char c) { return std::tolower(c); });
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

int seconds(const char* name, int fallback) {
  const long value = std::strtol(env_value({name}).c_str(), nullptr, 10);
  return value > 0 ? static_cast<int>(std::min(value, 86'400L)) : fallback;
}

// Replaces $NAME and ${NAME}, and like Python leaves those that are not set.
std::string expand_variables(std::string text) {
  for (size_t at = text.find('$'); at != std::string::npos; at = text.find('$', at)) {
    const size_t brace = text[at + 1] == '{' ? 1 : 0;
    const size_t first = at + 1 + brace;
    size_t end = first;
    while (std::isalnum(static_cast<unsigned char>(text[end])) != 0 || text[end] == '_') ++end;
    const char* value = std::getenv(text.substr(first, end - first).c_str());
    if (value == nullptr || (brace == 1 && text[end] != '}')) {
      at = end;
      continue;
    }
    text.replace(at, end + brace - at, value);
    at += std::string_view(value).size();
  }
  return text;
}

fs::path env_path(std::initializer_list<const char*> names, const std::string& fallback) {
  return expand_variables(checkpoint::expand_home(env_value(names, fallback)));
}

std::string stored_token(const fs::path& home) {
  std::string token = env_value({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path file = env_path({"HF_TOKEN_PATH"}, home / "token");
  if (token.empty() && ::access(file.c_str(), R_OK) == 0) token = checkpoint::read_text(file).value_or("");
  std::erase_if(token, [](unsigned char c) { return std::isspace(c) != 0; });
  return token;
}

}  // namespace

HubOptions HubOptions::from_environment() {
  HubOptions options;
  const fs::path home = env_path({"HF_HOME"}, env_value({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface");
  options.endpoint = env_value({"HF_ENDPOINT"}, options.endpoint);
  options.cache = env_path({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  options.offline = env_flag({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  options.symlinks = !env_flag({"HF_HUB_DISABLE_SYMLINKS"});
  if (!env_flag({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) options.token = stored_token(home);
  options.timeout_seconds = seconds("HF_HUB_DOWNLOAD_TIMEOUT", options.timeout_seconds);
  options.metadata_timeout_seconds = seconds("HF_HUB_ETAG_TIMEOUT", options.timeout_seconds);
  if (!env_flag({"HF_HUB_DISABLE_PROGRESS_BARS"})) options.on_progress = print_progress();
  return options;
}

}  // namespace sluice::hub

#include "checkpoint/shard_index.h"

#include <boost/json/parse.hpp>
#include <stdexcept>

#include "checkpoint/checkpoint.h"
#include "checkpoint/paths.h"
#include "net/http.h"

namespace sluice::checkpoint {

ShardIndex::ShardIndex(const std::filesystem::path& file) {
  namespace json = boost::json;
  const auto damage = [&](const std::string& cause) {
    return std::runtime_error(file.string() + " " + cause + "; delete it and download it again");
  };
  json::error_code error;
  const json::value root = json::parse(read_text(file).value_or(""), error, {},
                                       {.allow_comments = true, .allow_trailing_commas = true});
  const json::value* map = root.is_object() ? root.get_object().if_contains("weight_map") : nullptr;
  if (map == nullptr || !map->is_object() || map->get_object().empty())
    throw damage("is not JSON with a \"weight_map\"");
  for (const json::key_value_pair& entry : map->get_object()) {
    const json::string* name = entry.value().if_string();
    if (name == nullptr || !is_contained_path(*name))
      throw damage("places " + net::excerpt(entry.key()) + " in no file of its folder");
    files_.emplace(entry.key(), *name);
  }
}

std::set<std::string> ShardIndex::files() const {
  std::set<std::string> names;
  for (const auto& [tensor, name] : files_) names.insert(name);
  return names;
}

std::string ShardIndex::file_of(const std::string& tensor) const {
  const auto found = files_.find(tensor);
  return found == files_.end() ? "" : found->second;
}

}  // namespace sluice::checkpoint

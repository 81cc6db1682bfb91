#include "cli/yaml_values.h"

#include <fmt/core.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "cli/values.h"

namespace sluice::cli {
namespace {

namespace json = api::json;

constexpr std::string_view kDigits = "0123456789";
constexpr size_t kNone = std::string_view::npos;

// An alias can make a node hold itself, and aliases of aliases grow exponentially.
class Budget {
 public:
  void spend(int depth) {
    if (depth > 32) throw UsageError("the value nests too deeply");
    if (--nodes_left_ < 0) throw UsageError("the value's aliases make it too large");
  }

 private:
  int nodes_left_ = 100'000;
};

bool is_one_of(std::string_view text, std::string_view choices) {
  return std::ranges::count(words(choices), text) > 0;
}

std::optional<int64_t> read_digits(std::string_view digits, int base) {
  int64_t value = 0;
  const char* const begin = digits.data();
  const auto [end, error] = std::from_chars(begin, begin + digits.size(), value, base);
  if (error != std::errc() || end != begin + digits.size() || digits.starts_with('-')) return std::nullopt;
  return value;
}

// With no sign. 1:30 is in base 60.
std::optional<int64_t> read_integer(std::string_view text) {
  if (text.starts_with("0x")) return read_digits(text.substr(2), 16);
  if (text.starts_with("0b")) return read_digits(text.substr(2), 2);
  if (text.starts_with('0')) return read_digits(text, 8);
  const size_t colon = text.rfind(':');
  if (colon == kNone) return read_digits(text, 10);
  constexpr size_t kMaxBytes = 18;  // so that it cannot overflow
  if (text.size() > kMaxBytes || text.size() - colon > 3) return std::nullopt;
  const std::optional<int64_t> high = read_integer(text.substr(0, colon));
  const std::optional<int64_t> low = read_digits(text.substr(colon + 1), 10);
  if (!high || !low || *low >= 60) return std::nullopt;
  return *high * 60 + *low;
}

// With no sign. PyYAML takes 1e6 for text, as it has no point; anyone who writes it means the number.
std::optional<double> read_float(std::string_view text) {
  if (text.find_first_of(".eE") == kNone) return std::nullopt;
  if (const size_t point = text.find('.'); text.find(':') < point && point != kNone) {
    const std::optional<int64_t> whole = read_integer(text.substr(0, point));
    const std::optional<double> part = read_float("0" + std::string(text.substr(point)));
    return whole && part ? std::optional(static_cast<double>(*whole) + *part) : std::nullopt;
  }
  double value = 0;
  const char* const begin = text.data();
  const auto [end, error] = std::from_chars(begin, begin + text.size(), value);
  return error == std::errc() && end == begin + text.size() ? std::optional(value) : std::nullopt;
}

json::value read_plain(const std::string& text) {
  if (is_one_of(text, "yes Yes YES true True TRUE on On ON")) return true;
  if (is_one_of(text, "no No NO false False FALSE off Off OFF")) return false;
  const bool has_sign = text.starts_with('-') || text.starts_with('+');
  std::string number = text.substr(has_sign ? 1 : 0);
  if (is_one_of(number, ".inf .Inf .INF .nan .NaN .NAN"))
    throw UsageError(fmt::format("{} is not a number that JSON can hold", text));
  if (number.find_first_of(kDigits) != (number.starts_with('.') && !has_sign ? 1 : 0))
    return json::string(text);
  std::erase(number, '_');
  const int sign = text.starts_with('-') ? -1 : 1;
  if (const std::optional<int64_t> integer = read_integer(number)) return sign * *integer;
  if (const std::optional<double> real = read_float(number)) return sign * *real;
  return json::string(text);
}

json::value read_scalar(const YAML::Node& node) {
  const bool is_text = node.Tag() == "!" || node.Tag() == "tag:yaml.org,2002:str";
  return is_text ? json::string(node.Scalar()) : read_plain(node.Scalar());
}

using Entries = std::vector<std::pair<YAML::Node, YAML::Node>>;

void add_entries(const YAML::Node& map, Entries& entries, Budget& budget, int depth) {
  if (!map.IsMap()) throw UsageError("`<<` must be given a map, or a list of maps");
  const auto merges = [](const YAML::Node& key) { return key.Scalar() == "<<" && key.Tag() != "!"; };
  for (const auto& entry : map) {
    budget.spend(depth);
    if (!merges(entry.first)) continue;
    if (!entry.second.IsSequence()) {
      add_entries(entry.second, entries, budget, depth + 1);
      continue;
    }
    // Of several merged maps, the first wins.
    for (size_t index = entry.second.size(); index-- > 0;)
      add_entries(entry.second[index], entries, budget, depth + 1);
  }
  for (const auto& entry : map) {
    if (!merges(entry.first)) entries.emplace_back(entry.first, entry.second);
  }
}

json::value convert(const YAML::Node& node, Budget& budget, int depth) {
  budget.spend(depth);
  if (node.IsScalar()) return read_scalar(node);
  if (node.IsSequence()) {
    json::array items;
    for (const auto& item : node) items.push_back(convert(item, budget, depth + 1));
    return items;
  }
  if (!node.IsMap()) return nullptr;
  Entries entries;
  add_entries(node, entries, budget, depth);
  json::object members;
  for (const auto& [key, value] : entries) members[key.Scalar()] = convert(value, budget, depth + 1);
  return members;
}

}  // namespace

json::value yaml_to_json(const YAML::Node& node) {
  Budget budget;
  return convert(node, budget, 0);
}

Entries yaml_entries(const YAML::Node& map) {
  Budget budget;
  Entries entries;
  add_entries(map, entries, budget, 0);
  return entries;
}

}  // namespace sluice::cli

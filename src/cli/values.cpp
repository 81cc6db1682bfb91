#include "cli/values.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "sluice/error.h"

namespace sluice::cli {
namespace {

namespace json = api::json;

[[noreturn]] void refuse(const Flag& flag, std::string_view need, std::string_view text) {
  throw UsageError(fmt::format("{} must be {}, but is {}", flag.name(), need, api::excerpt(text)));
}

bool read_switch(const Flag& flag, const std::string& text) {
  const std::string word = lower_case(text);
  if (word == "true" || word == "1" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "0" || word == "no" || word == "off") return false;
  refuse(flag, "true or false", text);
}

// As in vLLM, 1k is 1,000 and 1K is 1,024.
long double unit(std::string_view suffix) {
  if (suffix.empty()) return 1;
  if (suffix.substr(1) == "iB") suffix = suffix.substr(0, 1);
  const size_t index =
      suffix.size() == 1 ? std::string_view("kKmMgGtT").find(suffix) : std::string_view::npos;
  const size_t power = index / 2 + 1;
  return index == std::string_view::npos ? NAN : std::pow(index % 2 == 0 ? 1000.0L : 1024.0L, power);
}

// Long double holds every 64-bit integer.
long double read_number(const Flag& flag, const std::string& text) {
  if (flag.type == FlagType::kSize && lower_case(text) == "auto" && flag.values.starts_with("-1")) return -1;
  std::string digits = text;
  std::erase(digits, '_');
  char* end = nullptr;
  long double number = std::strtold(digits.c_str(), &end);
  if (end == digits.c_str()) number = NAN;
  if (flag.type == FlagType::kSize && *end != '\0') {
    number = std::round(number * unit(end));
  } else if (*end != '\0') {
    number = NAN;
  }
  if (!std::isfinite(number) || (flag.type != FlagType::kNumber && number != std::floor(number))) {
    refuse(flag,
           flag.type == FlagType::kSize      ? "a size such as 4096, 32k or 2G"
           : flag.type == FlagType::kInteger ? "an integer"
                                             : "a number",
           text);
  }
  const std::vector<std::string_view> range = words(flag.values);
  const std::string lowest(range.empty() ? "0" : range[0]);
  const std::string highest(range.size() < 2 ? "2147483647" : range[1]);
  if (number < std::stold(lowest)) refuse(flag, "at least " + lowest, text);
  if (number > std::stold(highest)) refuse(flag, "at most " + highest, text);
  return number;
}

json::value read_text(const Flag& flag, const std::string& text) {
  if (flag.values.empty() || flag.support != FlagSupport::kSupported) return json::string(text);
  const std::vector<std::string_view> choices = words(flag.values);
  const std::string choice = lower_case(text);
  if (std::ranges::find(choices, choice) == choices.end())
    refuse(flag, fmt::format("one of {}", fmt::join(choices, ", ")), text);
  return json::string(choice);
}

// vLLM takes some lists as one JSON array.
json::value read_list(const Flag& flag, std::span<const std::string> texts) {
  if (texts.size() == 1 && texts[0].starts_with('[')) {
    json::value parsed = read_loose_json(texts[0]);
    if (parsed.is_array() && std::ranges::all_of(parsed.get_array(), &json::value::is_string)) return parsed;
  }
  if (flag.support == FlagSupport::kSupported && std::ranges::find(texts, "") != texts.end())
    refuse(flag, "text that is not empty", "");
  return json::array(texts.begin(), texts.end());
}

}  // namespace

json::value read_value(const Flag& flag, std::span<const std::string> texts) {
  if (texts.empty() && (flag.type == FlagType::kSwitch || flag.type == FlagType::kOptionalText)) return true;
  if (flag.type == FlagType::kList && (!texts.empty() || flag.support != FlagSupport::kSupported))
    return read_list(flag, texts);
  if (texts.size() != 1)
    throw UsageError(fmt::format("{} needs {} value", flag.name(), texts.empty() ? "a" : "one"));
  const std::string& text = texts[0];
  switch (flag.type) {
    case FlagType::kSwitch:
      return read_switch(flag, text);
    case FlagType::kInteger:
    case FlagType::kSize:
      return static_cast<int64_t>(read_number(flag, text));
    case FlagType::kNumber:
      return static_cast<double>(read_number(flag, text));
    case FlagType::kJson:
      if (json::value parsed = read_loose_json(text); parsed.is_object()) return parsed;
      refuse(flag, "a JSON object", text);
    default:
      return read_text(flag, text);
  }
}

json::value read_loose_json(const std::string& text) {
  try {
    return api::parse_json(text, "the value");
  } catch (const RequestError&) {
    if (text == "True" || text == "False") return text == "True";
    return json::string(text);
  }
}

std::string lower_case(std::string_view text) {
  std::string lowered(text);
  for (char& letter : lowered) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lowered;
}

}  // namespace sluice::cli

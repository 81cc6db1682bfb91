#include "chat/dialects/dialect_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>

#include "chat/read_file.h"
#include "chat/white_space.h"
#include "sluice/error.h"

namespace sluice::chat {
namespace {

constexpr const char* kBuiltIn =
#include "dialects.inc"
    ;

using Formats = std::map<std::string, ToolCallFormat>;

[[noreturn]] void refuse(const YAML::Node& node, const std::string& why) {
  throw YAML::Exception(node.Mark(), why);
}

void require(bool holds, const YAML::Node& node, const std::string& why) {
  if (!holds) refuse(node, why);
}

// Hands out a map's values by key, and refuses a key that nothing asked for.
class Keys {
 public:
  explicit Keys(const YAML::Node& map) : map_(map) {
    require(map.IsMap(), map, "expected `key: value` pairs here");
  }

  YAML::Node operator[](const char* key) {
    asked_.emplace_back(key);
    return map_[key];
  }

  void refuse_others() const {
    for (const auto& entry : map_) {
      if (std::ranges::count(asked_, entry.first.Scalar()) > 0) continue;
      std::string known;
      for (const std::string_view key : asked_) known.append(known.empty() ? "" : ", ").append(key);
      refuse(entry.first, "unknown key `" + entry.first.Scalar() + "`; the keys here are " + known);
    }
  }

 private:
  const YAML::Node map_;
  std::vector<std::string_view> asked_;
};

// A single item stands for a list of one.
std::vector<YAML::Node> items_of(const YAML::Node& node) {
  if (!node.IsDefined() || node.IsNull()) return {};
  return node.IsSequence() ? std::vector<YAML::Node>(node.begin(), node.end()) : std::vector{node};
}

// Each `read` leaves its target as it is if the key is absent.
class Reader {
 public:
  Reader(Formats formats, bool is_built_in) : formats_(std::move(formats)), is_built_in_(is_built_in) {}

  std::vector<Dialect> read_document(const YAML::Node& root) {
    Keys keys(root);
    if (const YAML::Node named = keys["formats"]) {
      require(named.IsMap(), named, "expected `name: format` pairs here");
      for (const auto& entry : named)
        formats_.insert_or_assign(entry.first.Scalar(), read_format(entry.second));
    }
    const std::vector<YAML::Node> listed = items_of(keys["dialects"]);
    keys.refuse_others();
    require(!listed.empty(), root, "there is no list of `dialects`");
    std::vector<Dialect> all;
    all.reserve(listed.size());
    for (const YAML::Node& node : listed) all.push_back(read_dialect(node));
    return all;
  }

  const Formats& formats() const { return formats_; }

 private:
  template <typename Text>
  void read(const YAML::Node& node, Text& text) {
    if (!node) return;
    require(node.IsScalar(), node, "expected text here; put a marker in quotes");
    text = strings_->emplace_back(node.Scalar());
  }

  template <typename Text>
  void read(const YAML::Node& node, std::vector<Text>& list) {
    for (const YAML::Node& item : items_of(node)) {
      read(item, list.emplace_back());
      require(!list.back().empty() && (!item.IsScalar() || !trim(item.Scalar()).empty()), item,
              "this must not be empty");
    }
  }

  static void read(const YAML::Node& node, bool& on) {
    if (node) require(YAML::convert<bool>::decode(node, on), node, "expected true or false here");
  }

  // `names` are in the order of the enumerators.
  template <typename Enum>
  static void read(const YAML::Node& node, Enum& choice, std::initializer_list<std::string_view> names) {
    if (!node) return;
    std::string known;
    for (const std::string_view name : names) known.append(known.empty() ? "" : ", ").append(name);
    const auto* found = std::ranges::find(names, node.Scalar());
    require(found != names.end(), node, "`" + node.Scalar() + "` is not one of " + known);
    choice = static_cast<Enum>(found - names.begin());
  }

  ToolCallFormat named_format(const YAML::Node& name) const {
    const auto found = formats_.find(name.Scalar());
    require(found != formats_.end(), name, "there is no format named `" + name.Scalar() + "`");
    return found->second;
  }

  void read_tags(Keys keys, Tags& tags) {
    read(keys["key_open"], tags.key_open);
    read(keys["key_close"], tags.key_close);
    read(keys["json_key_close"], tags.json_key_close);
    read(keys["value_close"], tags.value_close);
    read(keys["end"], tags.end);
    read(keys["trims_line_feeds"], tags.trims_line_feeds);
    read(keys["closer_may_be_data"], tags.closer_may_be_data);
    read(keys["python_literals"], tags.python_literals);
    read(keys["cdata"], tags.cdata);
    keys.refuse_others();
  }

  ToolCallFormat read_format(const YAML::Node& node) {
    if (node.IsScalar()) return named_format(node);
    Keys keys(node);
    const YAML::Node like = keys["like"];
    ToolCallFormat format = like ? named_format(like) : ToolCallFormat();
    read(keys["syntax"], format.syntax, {"json_object", "named_json", "tagged", "gemma", "python"});
    read(keys["section_open"], format.section_open);
    read(keys["open"], format.open);
    read(keys["name_close"], format.name_close);
    read(keys["close"], format.close);
    read(keys["separator"], format.separator);
    read(keys["section_close"], format.section_close);
    if (const YAML::Node tags = keys["tags"]) read_tags(Keys(tags), format.tags);
    read(keys["arguments_key"], format.arguments_key);
    read(keys["quote"], format.quote);
    read(keys["confidence"], format.confidence, {"unambiguous", "ambiguous", "near_miss"});
    read(keys["place"], format.place, {"anywhere", "line_start", "answer_start"});
    keys.refuse_others();
    return format;
  }

  ToolCallFormat read_complete_format(const YAML::Node& node) {
    const ToolCallFormat format = read_format(node);
    const bool starts_with_name =
        format.syntax == ArgumentSyntax::kGemma && format.confidence == Confidence::kNearMiss;
    require(!format.trigger().empty() || starts_with_name, node,
            "this format needs `open` or `section_open`");
    const Tags& tags = format.tags;
    for (const std::string_view tag : {tags.key_open, tags.key_close, tags.value_close, tags.end}) {
      require(format.syntax != ArgumentSyntax::kTagged || !trim(tag).empty(), node,
              "a tagged format needs the tags key_open, key_close, value_close and end");
    }
    require(format.syntax != ArgumentSyntax::kTagged || trim(tags.value_close).starts_with('<'), node,
            "the tag value_close must start with <");
    require(format.quote.size() > 1 && format.quote.starts_with('<'), node,
            "`quote` must be a marker that starts with <");
    return format;
  }

  void read_reasoning(const YAML::Node& node, ReasoningMarkers& markers) {
    Keys keys(node);
    read(keys["open"], markers.open);
    read(keys["close"], markers.close);
    read(keys["label"], markers.label);
    read(keys["before_close"], markers.before_close);
    read(keys["after_close"], markers.after_close);
    keys.refuse_others();
    require(!markers.open.empty() && !markers.close.empty(), node, "reasoning needs `open` and `close`");
    // The parser looks for a marker at its first visible character.
    for (auto* list : {&markers.open, &markers.close}) {
      for (std::string& marker : *list) marker = std::string(trim(marker));
    }
  }

  void read_recipients(const YAML::Node& node, Recipients& recipients) {
    Keys keys(node);
    for (const auto& [key, text] :
         {std::pair{"open", &recipients.open}, std::pair{"close", &recipients.close},
          std::pair{"user", &recipients.user}, std::pair{"next_message", &recipients.next_message}}) {
      read(keys[key], *text);
      require(!trim(*text).empty(), node, std::string("recipients needs `") + key + "`");
    }
    keys.refuse_others();
  }

  Dialect read_dialect(const YAML::Node& node) {
    Keys keys(node);
    Dialect dialect{.strings = strings_};
    read(keys["name"], dialect.name);
    read(keys["aliases"], dialect.aliases);
    read(keys["reasoning_parsers"], dialect.reasoning_parsers);
    read(keys["model_types"], dialect.model_types);
    read(keys["template_markers"], dialect.template_markers);
    if (const YAML::Node reasoning = keys["reasoning"]) read_reasoning(reasoning, dialect.reasoning);
    if (const YAML::Node recipients = keys["recipients"]) read_recipients(recipients, dialect.recipients);
    for (const YAML::Node& format : items_of(keys["call_formats"]))
      dialect.call_formats.push_back(read_complete_format(format));
    read(keys["stops"], dialect.stops);
    read(keys["ignored_tokens"], dialect.ignored_tokens);
    read(keys["answer_open"], dialect.answer_open);
    read(keys["answer_close"], dialect.answer_close);
    read(keys["ids"], dialect.ids, {"random", "nine_letters", "in_name"});
    read(keys["calls_end_reasoning"], dialect.calls_end_reasoning);
    read(keys["one_call"], dialect.one_call);
    keys.refuse_others();
    require(!dialect.name.empty(), node, "a dialect needs a `name`");
    if (is_built_in_) return dialect;

    require(!dialect.is_harmony() && dialect.name != "none", node, "the names harmony and none are reserved");
    if (!dialect.reasoning.open.empty()) dialect.reasoning_parsers.push_back(dialect.name);
    if (dialect.call_formats.empty()) dialect.call_formats.push_back(formats_.at("hermes"));
    require(dialect.call_formats[0].confidence != Confidence::kNearMiss, node,
            "the first call format cannot be a near miss");
    return dialect;
  }

  Formats formats_;
  bool is_built_in_;
  std::shared_ptr<std::deque<std::string>> strings_ = std::make_shared<std::deque<std::string>>();
};

struct BuiltIn {
  Reader reader{{}, true};
  std::vector<Dialect> dialects = reader.read_document(YAML::Load(kBuiltIn));
};

const BuiltIn& built_in() {
  static const BuiltIn all;
  return all;
}

std::vector<Dialect> read_dialect_file(const std::filesystem::path& file) {
  if (file.extension() == ".py") throw ConfigError(file.string() + ": " + std::string(kNoPythonPlugins));
  std::string text = read_file(file);
  if (trim(text).empty()) throw ConfigError("the dialect file " + file.string() + " is missing or empty");
  // yaml-cpp does not take a lone carriage return for the end of a line.
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  try {
    return Reader(built_in().reader.formats(), false).read_document(YAML::Load(text));
  } catch (const YAML::Exception& error) {
    throw ConfigError(file.string() + ", line " + std::to_string(error.mark.line + 1) + ": " + error.msg);
  }
}

}  // namespace

std::span<const Dialect> dialects() { return built_in().dialects; }

std::vector<Dialect> read_dialect_files(std::span<const std::filesystem::path> files) {
  std::vector<Dialect> all;
  for (const std::filesystem::path& file : files)
    std::ranges::move(read_dialect_file(file), std::back_inserter(all));
  return all;
}

}  // namespace sluice::chat
